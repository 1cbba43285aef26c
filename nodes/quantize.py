"""The nodes that quantize: to any format, to FP8, and with an amax artefact."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..core.analysis.format_table import table_lines, table_or_none
from ..core.base.errors import WeightpressError
from ..core.base.text import printable
from ..core.checkpoint import Checkpoint
from ..core.formats import FORMATS
from ..core.hardware.gpu_names import as_gpu
from ..core.hardware.gpus import is_fast_on
from ..core.planning.amax import apply_amax, parse_config
from ..core.planning.options import RECOMMENDED, ConvertOptions, QuantizeOptions
from ..core.planning.recipes import Recipe, parse_recipe
from ..core.planning.request import quantize
from .base import (
    CHECKPOINT,
    CHECKPOINT_INPUT,
    InputTypes,
    Node,
    choice,
    graph_errors,
    text,
    with_panel,
)
from .comfy import folders, this_comfyui
from .inputs import NONE, folded, inputs_for, keywords, other_inputs

_AMAX_FORMATS = "auto", "fp8", "fp8-e5m2", "nvfp4"
_SHRINKING = "convert", "shrink", "compress", "smaller", "vram", "out of memory"
_DOCUMENTS = "from models/weightpress or output/weightpress"


class WeightpressQuantize(Node):
    DESCRIPTION = (
        "Quantizes to any format that ComfyUI runs, or to GGUF. The layers are chosen by the "
        "model's architecture, by another quantized model's example, or by a recipe."
    )
    SEARCH_ALIASES = ("int8", "nvfp4", "mxfp8", "w4a8", "fp8", "gguf", *_SHRINKING)
    RETURN_TYPES = (CHECKPOINT, "STRING")
    RETURN_NAMES = ("checkpoint", "choices")
    OUTPUT_TOOLTIPS = (*Node.OUTPUT_TOOLTIPS, "Each format's size, and whether your GPU runs it.")

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        required = {
            "checkpoint": CHECKPOINT_INPUT,
            **inputs_for(QuantizeOptions, "format", "effort"),
        }
        recipes = [NONE, *folders.documents(".yaml", ".yml", ".json")]
        # Saved workflows store the widgets' values by position, so this order must not change.
        optional = {
            **inputs_for(QuantizeOptions, "keep", "like", "like_input_scales"),
            "recipe": choice(recipes, f"Patterns and their formats, {_DOCUMENTS}."),
            "recipe_text": text("A recipe, pasted so that it travels with the workflow.", True),
            **inputs_for(QuantizeOptions, "fp8_matmul", "target", "calibration", "size", "bits"),
            **inputs_for(QuantizeOptions, "gpu", "preset", "base_dtype"),
        }
        optional |= other_inputs(QuantizeOptions, required | optional)
        required["format"][1]["default"] = RECOMMENDED
        for name in ("gpu", "ram"):
            optional[name][1]["tooltip"] += " Empty is this machine's."
        if gpu := this_comfyui.gpu():
            native = [n for n, f in FORMATS.items() if is_fast_on(f, gpu)]
            required["format"][1]["tooltip"] += (
                f" Native on your {gpu.name}: {', '.join(native) or 'none'}."
            )
        return folded({"required": required, "optional": optional}, "format", "size", "gpu")

    @classmethod
    def IS_CHANGED(cls, recipe: str | None = NONE, **_: object) -> str | float:
        return folders.document_stamp(recipe, unset=NONE)

    def run(self, checkpoint: Checkpoint, **values: Any) -> dict[str, Any]:
        with graph_errors():
            options = quantize_options(**values)
            result = quantize(checkpoint, **options)
        comfyui = this_comfyui.asked_quickly(checkpoint.opened.container)
        table = table_or_none(checkpoint, options, comfyui)
        lines = table_lines(table) if table else []
        asked = [FORMATS[options["format"]]] if options.get("format") in FORMATS else []
        lines += [note.text("graph") for note in comfyui.notes_on(asked, result.is_gguf)]
        shown = "\n".join(map(printable, lines))
        ui = with_panel(table, shown)["ui"] if table else {"text": [shown]}
        return {"ui": ui, "result": (result, shown)}


def quantize_options(recipe: str = NONE, recipe_text: str = "", **values: Any) -> dict[str, Any]:
    """The keywords for ``quantize`` that the node's inputs stand for."""
    options = keywords(QuantizeOptions, values)
    gpu = as_gpu(options.get("gpu")) or this_comfyui.gpu()
    return options | {"gpu": gpu, "recipe": _recipe(recipe, recipe_text)}


def _recipe(name: str, pasted: str) -> Recipe | Path | None:
    if name != NONE and pasted.strip():
        raise WeightpressError("Both recipe and recipe_text are set.", "Clear one.")
    if name != NONE:
        return folders.find_document(name)
    return parse_recipe(pasted, "recipe_text") if pasted.strip() else None


class QuantizeFP8Scaled(Node):
    DESCRIPTION = (
        "Halves a model: FP8 with a scale per layer. This saves memory but not time, because "
        "layers multiply in full precision so that large inputs do not clip. Input scales "
        "(from a calibration or an amax artefact) or fp8_matmul bring the speed."
    )
    SEARCH_ALIASES = _SHRINKING

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        formats = choice(["fp8", "fp8-e5m2"], "fp8 is E4M3, which has half the error of E5M2.")
        names = (
            "keep",
            "fp8_matmul",
            "target",
            "preset",
            "base_dtype",
            "calibration",
            "tables",
            "bundled_encoder",
            "exact_inputs",
        )
        required = {"checkpoint": CHECKPOINT_INPUT, "format": formats}
        optional = inputs_for(QuantizeOptions, *names)
        return folded({"required": required, "optional": optional}, "format", "keep")

    def run(self, checkpoint: Checkpoint, **values: Any) -> tuple[Checkpoint]:
        with graph_errors():
            return (quantize(checkpoint, **keywords(QuantizeOptions, values)),)


class ApplyAmaxArtefact(Node):
    DESCRIPTION = (
        "Quantizes to FP8 or NVFP4 with the weight and input ranges of a calibration artefact. "
        "Its input scales let ComfyUI use fast matmul without clipping. Needs no GPU."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        configs = [NONE, *folders.documents(".yaml", ".yml")]
        formats = choice(_AMAX_FORMATS, "For all layers. auto is what the config says, or fp8.")
        types: InputTypes = {
            "required": {
                "checkpoint": CHECKPOINT_INPUT,
                "artefact": choice(folders.documents(".json"), f"The amax JSON, {_DOCUMENTS}."),
            },
            "optional": {
                "config": choice(
                    configs, f"Formats and disabled layers, {_DOCUMENTS}. none is FP8."
                ),
                "config_text": text(
                    "The config's YAML, pasted so that it travels with the workflow.", True
                ),
                **other_inputs(ConvertOptions, ()),
                "format": formats,
            },
        }
        return folded(types, "artefact", "format")

    @classmethod
    def IS_CHANGED(
        cls, artefact: str | None = None, config: str | None = NONE, **_: object
    ) -> str | float:
        return folders.document_stamp(artefact, config, unset=NONE)

    def run(
        self,
        checkpoint: Checkpoint,
        artefact: str,
        config: str = NONE,
        config_text: str = "",
        format: str = "auto",
        **values: Any,
    ) -> tuple[Checkpoint]:
        with graph_errors():
            if config != NONE and config_text.strip():
                raise WeightpressError("Both config and config_text are set.", "Clear one.")
            if format != "auto" and (config != NONE or config_text.strip()):
                raise WeightpressError("Both format and a config are set.", "Set format to auto.")
            pasted = parse_config(config_text if format == "auto" else format, "config_text")
            chosen = pasted if config == NONE else folders.find_document(config)
            path = folders.find_document(artefact)
            return (apply_amax(checkpoint, path, chosen, **keywords(ConvertOptions, values)),)
