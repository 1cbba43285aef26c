"""The node for every format."""

from __future__ import annotations

from typing import Any

from ..core.advice import choice_lines, format_choices, with_gpu_warning
from ..core.checkpoint import Checkpoint
from ..core.formats import FORMATS
from ..core.messages import WeightpressError, printable
from ..core.plan import EFFORTS
from ..core.quantize import quantize
from ..core.recipes import parse_recipe, read_recipe
from ..core.support import support_of
from . import folders, host
from .base import CHECKPOINT, CHECKPOINT_INPUT, InputTypes, Node, choice, graph_errors, switch, text
from .convert import KEEP, LOADER_INPUTS, NONE, patterns

_AUTO = "auto"


class WeightpressQuantize(Node):
    DESCRIPTION = (
        "Quantizes to any format that ComfyUI runs. The layers are chosen by the model's "
        "architecture, by another quantized model's example, or by a recipe."
    )
    RETURN_TYPES = (CHECKPOINT, "STRING")
    RETURN_NAMES = ("checkpoint", "choices")
    OUTPUT_TOOLTIPS = (*Node.OUTPUT_TOOLTIPS, "Each format's size, and whether your GPU runs it.")

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        recipes = [NONE, *folders.documents(".yaml", ".yml", ".json")]
        return {
            "required": {
                "checkpoint": CHECKPOINT_INPUT,
                "format": choice([_AUTO, *FORMATS], _format_tooltip()),
                "effort": choice(
                    EFFORTS, "best searches for the least error; auto does so below 8 bits."
                ),
            },
            "optional": {
                "keep": KEEP,
                "like": (CHECKPOINT, {"tooltip": "A quantized model whose layer plan to take."}),
                "like_input_scales": switch("Take its input scales too, for fast matmul."),
                "recipe": choice(recipes, "From models/weightpress or output/weightpress."),
                "recipe_text": text("A recipe, pasted so that it travels with the workflow.", True),
                **LOADER_INPUTS,
            },
        }

    @classmethod
    def IS_CHANGED(cls, recipe: str | None = NONE, **_: object) -> str | float:
        if not isinstance(recipe, str):
            return float("nan")
        return folders.stamp([] if recipe == NONE else [folders.find_document(recipe)])

    def run(
        self,
        checkpoint: Checkpoint,
        format: str = _AUTO,
        effort: str = _AUTO,
        keep: str = "",
        recipe: str = NONE,
        recipe_text: str = "",
        **options: Any,
    ) -> dict[str, Any]:
        with graph_errors():
            if recipe != NONE and recipe_text.strip():
                raise WeightpressError("Both recipe and recipe_text are set.", "Clear one.")
            chosen = parse_recipe(recipe_text, "recipe_text") if recipe_text.strip() else None
            result = quantize(
                checkpoint,
                None if format == _AUTO else format,
                effort=None if effort == _AUTO else effort,
                keep=patterns(keep),
                recipe=chosen if recipe == NONE else read_recipe(folders.find_document(recipe)),
                **options,
            )
        gpu = host.gpu()
        lines = choice_lines(format_choices(checkpoint, gpu), gpu and gpu.name)
        lines += [note.text("graph") for note in host.unloadable(result)]
        shown = "\n".join(map(printable, lines))
        return {"ui": {"text": [shown]}, "result": (with_gpu_warning(result, gpu), shown)}


def _format_tooltip() -> str:
    tooltip = "auto is what the like model or the recipe says, or else fp8."
    if (gpu := host.gpu()) is None:
        return tooltip
    native = [
        name
        for name, format in FORMATS.items()
        if (needs := support_of([format])) and gpu.capability >= needs.capability
    ]
    return f"{tooltip} Native on your {gpu.name}: {', '.join(native) or 'none'}."
