"""The node for every format."""

from __future__ import annotations

from typing import Any

from ..core.advice import choice_lines, format_choices
from ..core.checkpoint import Checkpoint
from ..core.formats import FORMATS
from ..core.gpus import named_gpu
from ..core.messages import WeightpressError, printable
from ..core.plan import EFFORTS
from ..core.quantize import quantize
from ..core.recipes import parse_recipe, read_recipe
from ..core.support import runs_natively
from . import folders, host
from .base import (
    CHECKPOINT,
    CHECKPOINT_INPUT,
    InputTypes,
    Node,
    choice,
    graph_errors,
    progress_bar,
    switch,
    text,
)
from .convert import CALIBRATION_INPUT, KEEP, LOADER_INPUTS, NONE, patterns

_AUTO = "auto"
_BITS = "In place of a size: the mean bits of a quantized weight, such as 6.25. 0 is off."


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
                    EFFORTS,
                    "best seeks the least error. auto is best below 8 bits, or if calibrated.",
                ),
            },
            "optional": {
                "keep": KEEP,
                "like": (CHECKPOINT, {"tooltip": "A quantized model whose layer plan to take."}),
                "like_input_scales": switch("Take its input scales too, for fast matmul."),
                "recipe": choice(recipes, "From models/weightpress or output/weightpress."),
                "recipe_text": text("A recipe, pasted so that it travels with the workflow.", True),
                **LOADER_INPUTS,
                **CALIBRATION_INPUT,
                "size": text("Such as 11GB: picks each layer's format, for the least error."),
                "bits": (
                    "FLOAT",
                    {"default": 0.0, "min": 0, "max": 32, "step": 0.05, "tooltip": _BITS},
                ),
                "gpu": text("The GPU that the file is for, such as RTX 3060. Empty: this one."),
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
        size: str = "",
        bits: float = 0.0,
        gpu: str = "",
        **options: Any,
    ) -> dict[str, Any]:
        with graph_errors():
            if recipe != NONE and recipe_text.strip():
                raise WeightpressError("Both recipe and recipe_text are set.", "Clear one.")
            chosen = parse_recipe(recipe_text, "recipe_text") if recipe_text.strip() else None
            card = named_gpu(gpu) if gpu.strip() else host.gpu()
            result = quantize(
                checkpoint,
                None if format == _AUTO else format,
                effort=None if effort == _AUTO else effort,
                keep=patterns(keep),
                recipe=chosen if recipe == NONE else read_recipe(folders.find_document(recipe)),
                size=size.strip() or None,
                bits=bits or None,
                gpu=card,
                progress=progress_bar(),
                **options,
            )
        lines = choice_lines(format_choices(checkpoint, card), card and card.name)
        lines += [note.text("graph") for note in host.unloadable(result)]
        shown = "\n".join(map(printable, lines))
        return {"ui": {"text": [shown]}, "result": (result, shown)}


def _format_tooltip() -> str:
    tooltip = "auto is what the like model or the recipe says, or else fp8."
    tooltip += " With a size, this is the narrowest format to use."
    if (gpu := host.gpu()) is None:
        return tooltip
    native = [name for name, format in FORMATS.items() if runs_natively(format, gpu)]
    return f"{tooltip} Native on your {gpu.name}: {', '.join(native) or 'none'}."
