"""The nodes that plan a conversion."""

from __future__ import annotations

from ..core.artefact import apply_amax, parse_config
from ..core.calibration.statistics import Calibration
from ..core.checkpoint import Checkpoint
from ..core.dtypes import COMPUTE
from ..core.families import PRESETS
from ..core.messages import WeightpressError
from ..core.plan import TARGETS, dequantize
from ..core.quantize import quantize
from . import folders
from .base import (
    CALIBRATION,
    CHECKPOINT_INPUT,
    InputTypes,
    Node,
    choice,
    graph_errors,
    switch,
    text,
)

NONE, _UNCHANGED = "none", "unchanged"
KEEP = text(
    "Layers to leave unquantized: one pattern a line, or separated by commas. A pattern matches "
    "any name that contains it, and * stands for any text.",
    multiline=True,
)
LOADER_INPUTS = {
    "fp8_matmul": switch(
        "Use FP8 matmul (RTX 40 and newer) on layers with no input scale. Faster, but inputs "
        "beyond the FP8 range clip, which ruins some models. Off saves memory but not time."
    ),
    "target": choice(
        TARGETS, "comfy refuses models that ComfyUI's loaders would misread. any writes them."
    ),
}
LAYER_INPUTS = {
    "preset": choice([NONE, *PRESETS], "Choose the layers by a published list, not by the rule."),
    "base_dtype": choice([_UNCHANGED, *COMPUTE], "Cast the tensors that are not quantized."),
}

CALIBRATION_INPUT = {
    "calibration": (
        CALIBRATION,
        {"tooltip": "Gives input scales for fast matmul, and rounding with less error."},
    )
}


def patterns(keep: str) -> list[str]:
    return [pattern.strip() for pattern in keep.replace(",", "\n").splitlines() if pattern.strip()]


class DequantizeToBF16(Node):
    DESCRIPTION = "Decodes every quantized layer. Other tensors stay as they are."

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {
            "required": {
                "checkpoint": CHECKPOINT_INPUT,
                "dtype": choice(COMPUTE, "What the quantized layers become."),
            },
            "optional": {
                "keep_unscaled": switch("Leave a weight whose scale is missing in FP8, and warn."),
            },
        }

    def run(
        self, checkpoint: Checkpoint, dtype: str = "bf16", keep_unscaled: bool = False
    ) -> tuple[Checkpoint]:
        with graph_errors():
            return (dequantize(checkpoint, dtype, keep_unscaled=keep_unscaled),)


class QuantizeFP8Scaled(Node):
    DESCRIPTION = (
        "Halves a model: FP8 with a scale per layer. This saves memory but not time, because "
        "layers multiply in full precision so that large inputs do not clip. Input scales "
        "(from a calibration or an amax artefact) or fp8_matmul bring the speed."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        formats = choice(["fp8", "fp8-e5m2"], "fp8 is E4M3, which has half the error of E5M2.")
        return {
            "required": {"checkpoint": CHECKPOINT_INPUT, "format": formats},
            "optional": {"keep": KEEP, **LOADER_INPUTS, **LAYER_INPUTS, **CALIBRATION_INPUT},
        }

    def run(
        self,
        checkpoint: Checkpoint,
        format: str = "fp8",
        keep: str = "",
        fp8_matmul: bool = False,
        target: str = "comfy",
        preset: str = NONE,
        base_dtype: str = _UNCHANGED,
        calibration: Calibration | None = None,
    ) -> tuple[Checkpoint]:
        with graph_errors():
            result = quantize(
                checkpoint,
                format,
                keep=patterns(keep),
                preset=None if preset == NONE else preset,
                base_dtype=None if base_dtype == _UNCHANGED else base_dtype,
                fp8_matmul=fp8_matmul,
                target=target,
                calibration=calibration,
            )
        return (result,)


class ApplyAmaxArtefact(Node):
    DESCRIPTION = (
        "Quantizes to FP8 or NVFP4 with the weight and input ranges of a calibration artefact. "
        "Its input scales let ComfyUI use fast matmul without clipping. Needs no GPU."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        where = "from models/weightpress or output/weightpress"
        configs = [NONE, *folders.documents(".yaml", ".yml")]
        return {
            "required": {
                "checkpoint": CHECKPOINT_INPUT,
                "artefact": choice(folders.documents(".json"), f"The amax JSON, {where}."),
            },
            "optional": {
                "config": choice(configs, f"Formats and disabled layers, {where}. none is FP8."),
                "config_text": text(
                    "The config's YAML, pasted so that it travels with the workflow.", True
                ),
                **LOADER_INPUTS,
            },
        }

    @classmethod
    def IS_CHANGED(
        cls, artefact: str | None = None, config: str | None = NONE, **_: object
    ) -> str | float:
        if not isinstance(artefact, str) or not isinstance(config, str):
            return float("nan")
        names = [artefact] if config == NONE else [artefact, config]
        return folders.stamp(map(folders.find_document, names))

    def run(
        self,
        checkpoint: Checkpoint,
        artefact: str,
        config: str = NONE,
        config_text: str = "",
        fp8_matmul: bool = False,
        target: str = "comfy",
    ) -> tuple[Checkpoint]:
        with graph_errors():
            if config != NONE and config_text.strip():
                raise WeightpressError("Both config and config_text are set.", "Clear one.")
            pasted = parse_config(config_text, "config_text")
            chosen = pasted if config == NONE else folders.find_document(config)
            path = folders.find_document(artefact)
            return (apply_amax(checkpoint, path, chosen, fp8_matmul=fp8_matmul, target=target),)
