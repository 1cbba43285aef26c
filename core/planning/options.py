"""The options of each step. The Python keywords, CLI flags and node inputs are made from these."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..base.dtypes import COMPUTE
from ..base.errors import PathLike, WeightpressError
from ..base.options import Kind, Options, option, same_as
from ..calibration.statistics import Calibration
from ..checkpoint import Checkpoint
from ..formats import FORMATS
from ..formats.mixes import MIXES
from ..hardware.gpus import Gpu
from ..hardware.machine import parse_ram
from ..weights.workers import Progress
from .choices import EFFORTS
from .recipes import Recipe
from .select_layers import PRESETS

RECOMMENDED = "recommended"
TARGETS = ("comfy", "any")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(Options):
    fp8_matmul: bool = option(
        False,
        Kind.SWITCH,
        "Use FP8 matmul (RTX 40 and newer) on layers with no input scale. It is faster, but inputs "
        "beyond the FP8 range clip, which ruins some models. Without it, FP8 saves only memory.",
    )
    target: str = option(
        "comfy",
        Kind.CHOICE,
        "comfy refuses models that ComfyUI's loaders would misread. any writes them, and renames "
        "nothing.",
        choices=TARGETS,
    )
    drop_unused: bool = option(
        False,
        Kind.SWITCH,
        "Leave out what no loader reads: EMA copies of the weights, and the state of a trainer.",
    )


@dataclass(frozen=True, kw_only=True)
class CastOptions(ConvertOptions):
    """The options of ``convert``. ``apply_amax`` has only those of the base class."""

    dtype: str | None = option(
        None,
        Kind.CHOICE,
        "Cast the floating-point tensors that are not quantized. An overflow is an error.",
        choices=COMPUTE,
        unset="unchanged",
    )
    prune_modulation: bool = option(
        False,
        Kind.SWITCH,
        "Write MiniMax H3 in its pruned form, which is 39% smaller and samples alike. LoRAs that "
        "change its modulation must be merged first.",
    )


@dataclass(frozen=True, kw_only=True)
class DequantizeOptions(Options):
    dtype: str = option("bf16", Kind.CHOICE, "What the quantized layers become.", choices=COMPUTE)
    keep_unscaled: bool = option(
        False, Kind.SWITCH, "Leave a weight whose scale is missing in FP8, with a warning."
    )
    drop_unused: bool = same_as(ConvertOptions, "drop_unused")


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Options):
    format: str | None = option(
        None,
        Kind.CHOICE,
        "recommended is the best for your PC. With none, it is what the like model or the recipe "
        "says, or else fp8. With a size, it is mixed with wider formats and with 16 bits. The "
        "names that start with q are GGUF's.",
        choices=ChainMap[str, Any]({RECOMMENDED: None}, MIXES, FORMATS),
        unset="auto",
    )
    effort: str | None = option(
        None,
        Kind.CHOICE,
        "best searches for the least error. auto is best below 8 bits, or with a calibration.",
        choices=EFFORTS,
        unset="auto",
    )
    keep: str | Iterable[str] = option(
        (),
        Kind.PATTERNS,
        "Leave layers unquantized. A pattern matches any name that contains it, and * stands for "
        "any text.",
    )
    preset: str | None = option(
        None,
        Kind.CHOICE,
        "Choose the layers by a published list, in place of the rule for the model's family.",
        choices=PRESETS,
        exclusive_group="layers",
    )
    like: Checkpoint | PathLike | None = option(
        None, Kind.FILE, "A quantized model whose layer plan to take.", exclusive_group="layers"
    )
    like_input_scales: bool = option(
        False, Kind.SWITCH, "Take the like model's input scales too, for fast matmul."
    )
    recipe: Recipe | PathLike | None = option(
        None, Kind.FILE, "Patterns and their formats, in YAML or JSON.", exclusive_group="layers"
    )
    base_dtype: str | None = option(
        None,
        Kind.CHOICE,
        "Cast the floating-point tensors that are not quantized.",
        choices=COMPUTE,
        unset="unchanged",
    )
    fp8_matmul: bool = same_as(ConvertOptions, "fp8_matmul")
    target: str = same_as(ConvertOptions, "target")
    calibration: Calibration | PathLike | None = option(
        None,
        Kind.FILE,
        "Statistics from Calibrate. They give input scales for fast matmul, and less error.",
    )
    size: str | int | None = option(
        None,
        Kind.SIZE,
        "Pick each layer's format so that the output fits a size, such as 11GB.",
        exclusive_group="formats",
    )
    bits: float | None = option(
        None,
        Kind.NUMBER,
        "In place of a size: the mean number of bits of a quantized weight, such as 6.25.",
        exclusive_group="formats",
    )
    gpu: Gpu | str | None = option(
        None,
        Kind.TEXT,
        "The GPU that the file is for, such as RTX 3060 or RX 7600 8GB. A size is fitted with the "
        "formats that it runs natively, and other formats give a warning.",
    )
    tables: bool = option(
        False,
        Kind.SWITCH,
        "Also quantize the embedding tables and lm_head, to 8 bits. In an all-in-one file, this "
        "includes the bundled text encoder.",
    )
    bundled_encoder: bool = option(
        False, Kind.SWITCH, "In an all-in-one file, also quantize the text encoder, if it can be."
    )
    exact_inputs: float | None = option(
        None,
        Kind.SHARE,
        "The share of the multiply-adds, from 0 to 1, whose inputs the GPU does not round. It goes "
        "to the layers that gain most. This lowers the error of fp8, mxfp8, nvfp4 and w4a4, and "
        "costs speed but no memory.",
    )
    for_loras: bool = option(
        False,
        Kind.SWITCH,
        "LoRAs will be loaded on the result. Load LoRA rounds each layer again, so this prefers "
        "the formats that suffer least from that, and keeps modulation at 8 bits.",
    )
    ram: str | int | None = option(
        None, Kind.TEXT, "The main memory of the PC that the file is for, such as 32GB."
    )
    drop_unused: bool = same_as(ConvertOptions, "drop_unused")
    prune_modulation: bool = same_as(CastOptions, "prune_modulation")
    backend: str = "auto"
    """The backend that reads the sample of the weights for a size budget or a calibration."""
    progress: Progress | None = None
    """Called while a size budget reads that sample."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ram is not None:
            parse_ram(self.ram)
        if self.like_input_scales and self.like is None:
            raise WeightpressError("No model gives the input scales.", "Name one in {like}.")
        if self.like is not None and (self.size is not None or self.bits is not None):
            raise WeightpressError("Only one of size, bits and like can choose the formats.")
        if self.bits is not None and not 0 < self.bits < math.inf:
            raise WeightpressError(f"{self.bits} is not a number of bits.", "Write it like 6.25.")
        if self.exact_inputs is not None and not 0 <= self.exact_inputs <= 1:
            remedy = "Give {exact_inputs} a number from 0 to 1, such as 0.25 for a quarter."
            raise WeightpressError(f"{self.exact_inputs} is not a share.", remedy)
