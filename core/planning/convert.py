"""The steps that choose no format for each layer: convert, cast and dequantize."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..base.dtypes import FP8_VALUES
from ..base.errors import Message, WeightpressError
from ..base.options import keywords_from
from ..checkpoint import Checkpoint, Step, StepContext
from ..loaders.checks import nearest_format, requantize_command
from ..output.destination import Destination
from ..output.layout import CONVERTED
from ..weights.computed import Decoded
from ..weights.encoded import unquantized
from ..weights.plan import Plan, RequestedFormat
from ..weights.weights import Weight
from .choices import unused_fp8_matmul
from .drop_unused import without_unused
from .options import CastOptions, ConvertOptions, DequantizeOptions
from .prune_modulation import PruneModulation, pruned_tensors


@keywords_from(CastOptions)
def convert(checkpoint: Checkpoint, **keywords: Any) -> Checkpoint:
    """Save the model in another convention, container or layout.

    No value changes, unless ``dtype`` casts the tensors that are not quantized. ``drop_unused``
    leaves out EMA copies and the state of a trainer. ``prune_modulation`` writes MiniMax H3 in its
    pruned form.
    """
    options = CastOptions(**keywords)
    result = without_unused(checkpoint, options.drop_unused).then(_Convert(options))
    result = cast(result, options.dtype) if options.dtype else result
    return result.then(PruneModulation()) if options.prune_modulation else result


def cast(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """Cast what is not quantized. The output is named after the dtype only if nothing is."""
    is_quantized = any(format.quantized for format in checkpoint.opened.formats)
    return checkpoint.then(_Cast(dtype, is_goal=not (checkpoint.goal or is_quantized)))


def cast_step(target: str | None) -> Step[None]:
    """The step to FP16, for a caller that adds it itself."""
    step = _Cast("fp16", is_goal=True)
    step.target = target
    return step


def bytes_saved_in_16_bits(weights: Iterable[Weight]) -> int:
    wide = (weight for weight in weights if weight.format.id in ("fp32", "f64"))
    return sum(w.nbytes - 2 * math.prod(w.shape) for w in wide if not _is_frequencies(w.name))


@keywords_from(DequantizeOptions)
def dequantize(checkpoint: Checkpoint, dtype: str = "bf16", **keywords: Any) -> Checkpoint:
    """Decode every quantized or FP8 tensor to ``dtype``. The others stay as they are.

    A weight whose scale is missing raises an error. With ``keep_unscaled``, it stays in FP8.
    """
    options = DequantizeOptions(dtype=dtype, **keywords)
    result = without_unused(checkpoint, options.drop_unused).then(_Dequantize(options))
    if "deepseek" in checkpoint.conventions:
        return result.with_metadata({**checkpoint.metadata, CONVERTED: f"fp8_to_{dtype}"})
    return result


def conversion_step(target: str | None) -> Step[None]:
    return _Convert(ConvertOptions(target=target or "comfy"))


def dequantize_step() -> Step[None]:
    return _Dequantize(DequantizeOptions())


class _Convert(Step[None]):
    changes_values = False

    def __init__(self, options: ConvertOptions) -> None:
        self._fp8_matmul = options.fp8_matmul
        self.target = options.target

    def match(self, plan: Plan) -> None:
        pass

    def renamed(self, plan: Plan, destination: Destination) -> Plan:
        # A folder has the config of the library whose names it has.
        return plan if destination.folder else _renamed_unchanged(plan, destination)

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        if not self._fp8_matmul:
            return plan
        weights = dict(plan.weights)
        for name, weight in plan.weights.items():
            if weight.format.input_range:
                weights[name] = replace(weight, inputs=replace(weight.inputs, native_matmul=True))
        return replace(plan, weights=weights).with_notes(unused_fp8_matmul(weights))


def _renamed_unchanged(plan: Plan, destination: Destination) -> Plan:
    """The plan under the loader's names. Quantized layers cannot be fused without a change."""
    renamed = destination.renamed(plan)
    for name, weight in renamed.weights.items():
        parts = [plan.weights.get(old) for old in renamed.old_names.get(name, ())]
        if isinstance(weight.format, Decoded) and any(p and p.format.quantized for p in parts):
            cause = "it has diffusers names, and ComfyUI needs it fused, which changes its scales."
            remedy = "Put it through {quantize} or {dequantize}, or set {target_any}."
            source, format = plan.container.path, nearest_format(plan.weights) or "fp8"
            command = requantize_command(source, destination.convention.name, format)
            raise WeightpressError.of(Message(cause, remedy, source, weight.name, command))
    return renamed


class _Cast(Step[None]):
    def __init__(self, dtype: str, is_goal: bool) -> None:
        self._dtype = dtype
        self.goal = RequestedFormat(dtype) if is_goal else None

    def match(self, plan: Plan) -> None:
        pass

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        weights, reasons = dict(plan.weights), dict(plan.reasons)
        pruned = set(pruned_tensors(plan.weights))
        for name, weight in plan.weights.items():
            if name in pruned:
                reasons[name] = "pruned modulation stays as it is"
            elif _is_frequencies(name):
                reasons[name] = "rotary frequencies need their precision"
            elif not holds_codes(weight):
                weights[name] = unquantized(weight, self._dtype)
        cause = f"No tensor is cast: each is {self._dtype} already, quantized, or an integer."
        notes = [Message(cause, is_note=True)] if weights == plan.weights else []
        return replace(plan, weights=weights, reasons=reasons).with_notes(notes)


def _is_frequencies(name: str) -> bool:
    return name.endswith("inv_freq")


def holds_codes(weight: Weight) -> bool:
    return weight.format.quantized or weight.layout["weight"].dtype in FP8_VALUES


class _Dequantize(Step[None]):
    def __init__(self, options: DequantizeOptions) -> None:
        self._options = options
        self.goal = RequestedFormat(options.dtype)

    def match(self, plan: Plan) -> None:
        pass

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        if not self._options.keep_unscaled:
            plan.check_scales()
        weights = dict(plan.weights)
        reasons = {}
        notes = []
        for name, weight in plan.weights.items():
            if name in plan.unscaled:
                reasons[name] = "its scale is missing"
                cause = "its scale is missing, so it stays FP8."
                notes.append(Message(cause, "", weight.path, name))
            elif _is_or_was_quantized(weight):
                weights[name] = unquantized(weight, self._options.dtype)
            else:
                reasons[name] = "not quantized"
        if len(reasons) == len(weights):
            cause = "Nothing in this checkpoint can be dequantized: it is only copied."
            notes.append(Message(cause, "To cast what is not quantized, use {cast}."))
        return replace(plan, weights=weights, reasons=reasons, unscaled={}).with_notes(notes)


def _is_or_was_quantized(weight: Weight) -> bool:
    """True if the weight is quantized or plain FP8, or was before a LoRA was merged."""
    return holds_codes(weight) or isinstance(weight.format, Decoded)
