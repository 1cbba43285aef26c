"""When ComfyUI multiplies a layer in its own format, and when in full precision."""

from __future__ import annotations

from collections.abc import Mapping

from ..base.errors import Message
from ..base.text import counted
from ..model.weights import Weight


def would_clip(layer: Weight) -> bool:
    """Whether the native matmul would clip this layer's inputs because it has no input scale.

    This can happen only in FP8. For an NVFP4 layer, ComfyUI measures the inputs at run time.
    """
    return bool(layer.format.input_range) and not layer.format.packed and not layer.inputs.scale


def full_precision(layer: Weight) -> bool:
    """Whether the layer is declared to multiply in full precision."""
    native = layer.inputs.native_matmul
    return would_clip(layer) if native is None else not native


def matmul_notes(layers: Mapping[str, Weight]) -> list[Message]:
    """What the user should know about FP8 layers that have no input scale."""
    uncalibrated = [layer for layer in layers.values() if would_clip(layer)]
    safe = sum(map(full_precision, uncalibrated))
    notes = []
    if safe:
        cause = (
            f"With no input scale, {counted(safe, 'FP8 layer')} will multiply in full precision so "
            "that large inputs do not clip. This saves memory but not time."
        )
        remedy = (
            "Input scales from {calibration} or {apply_amax}, or {fp8_matmul}, bring the speed."
        )
        notes.append(Message(cause, remedy, advice=True))
    if fast := len(uncalibrated) - safe:
        cause = f"FP8 matmul is on for {counted(fast, 'layer')} with no input scale"
        remedy = "If results look wrong, leave {fp8_matmul} off."
        notes.append(Message(f"{cause}: inputs beyond the FP8 range will clip.", remedy))
    return notes
