"""When ComfyUI multiplies a layer in its own format, and when in full precision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ..base.errors import Message
from ..base.text import counted
from ..formats import FORMATS
from ..formats.base import Matmul
from ..formats.input_rounding import InputRounding
from ..formats.scaled import PER_ROW, Scaled
from ..formats.w4a4 import W4a4
from ..formats.w4a8 import Grouped
from ..weights.weights import Weight
from .gpus import Gpu, is_fast_on, runs_natively

W = TypeVar("W", bound=Weight)


def would_clip(layer: Weight) -> bool:
    """Whether the native matmul would clip this layer's inputs because it has no input scale.

    This can happen only in FP8. For an NVFP4 layer, ComfyUI measures the inputs at run time.
    """
    return bool(layer.format.input_range) and not layer.format.packed and not layer.inputs.scale


def full_precision(layer: Weight) -> bool:
    """Whether the layer is declared to multiply in full precision."""
    native = layer.inputs.native_matmul
    return would_clip(layer) if native is None else not native


def input_rounding(layer: Weight, gpu: Gpu | None = None) -> InputRounding | None:
    """How ComfyUI rounds the layer's input on this GPU, or None if it does not.

    With no GPU given, each format is taken to run natively.
    """
    format = layer.format
    # ComfyUI rounds an E5M2 layer's input wherever it would an E4M3 layer's, and gains no speed.
    multiplied = FORMATS["fp8"] if format.id == "fp8-e5m2" else format
    matmul = multiplied.support.matmul if multiplied.support else None
    if matmul is None:
        return None
    # The integer formats round their inputs on any GPU, and ignore the full-precision flag.
    if isinstance(format, W4a4) and format.input_bits == 4 and not (gpu and gpu.int4_as_int8):
        return InputRounding(format)
    if isinstance(format, (W4a4, Grouped, Scaled)) and matmul is not Matmul.FP8:
        return InputRounding(Scaled("I8", PER_ROW, format.rotation))
    if full_precision(layer) or (gpu and not runs_natively(multiplied, gpu)):
        return None
    scale = 1.0 if would_clip(layer) else layer.inputs.scale
    amax = scale * format.input_range if scale and format.input_range else None
    return InputRounding(FORMATS[format.id], amax)


class Speed(NamedTuple):
    is_fast: bool = False
    """Whether it is faster than 16 bits."""
    ratio: float | None = None
    """How many times as fast it was measured to be, if it was."""


def speed_of(layer: Weight, gpu: Gpu | None) -> Speed:
    """The speed of a layer's matmul. One whose inputs stay exact gains none."""
    if gpu is None or input_rounding(layer) is None:
        return Speed()
    return Speed(is_fast_on(layer.format, gpu), dict(gpu.speeds).get(layer.format.id))


def has_exact_inputs(layer: Weight) -> bool:
    """Whether the layer is declared as ``with_exact_inputs`` would declare it."""
    if isinstance(layer.format, W4a4):
        return layer.format.input_bits == 8
    return layer.inputs.native_matmul is False


def with_exact_inputs(layer: W) -> W:
    """The layer, declared so that its input is rounded as little as its format allows.

    Returns the same object if that changes nothing.
    """
    rounding = input_rounding(layer)
    if rounding is None or rounding.format.id.startswith("int8"):
        return layer
    if isinstance(layer.format, W4a4):
        return replace(layer, format=replace(layer.format, linear_dtype="int8"))
    return replace(layer, inputs=replace(layer.inputs, native_matmul=False))


def matmul_notes(layers: Mapping[str, Weight]) -> list[Message]:
    """What the user should know about FP8 layers that have no input scale."""
    uncalibrated = [layer for layer in layers.values() if would_clip(layer)]
    safe = sum(map(full_precision, uncalibrated))
    notes = []
    if safe:
        cause = "Uncalibrated FP8 saves memory but not time."
        remedy = "For speed, see {fp8_matmul}."
        notes.append(Message(cause, remedy, is_note=True))
    if fast := len(uncalibrated) - safe:
        cause = f"FP8 matmul is on for {counted(fast, 'layer')} with no input scale"
        remedy = "If results look wrong, leave {fp8_matmul} off."
        notes.append(Message(f"{cause}: inputs beyond the FP8 range will clip.", remedy))
    return notes
