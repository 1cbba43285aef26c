"""The steps that choose no format for each layer: convert and dequantize."""

from __future__ import annotations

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
from .options import ConvertOptions, DequantizeOptions


@keywords_from(ConvertOptions)
def convert(checkpoint: Checkpoint, **keywords: Any) -> Checkpoint:
    """Keep every value unchanged, to save the model in another convention, container or layout."""
    return checkpoint.then(_Convert(ConvertOptions(**keywords)))


@keywords_from(DequantizeOptions)
def dequantize(checkpoint: Checkpoint, dtype: str = "bf16", **keywords: Any) -> Checkpoint:
    """Decode every quantized or FP8 tensor to ``dtype``. The others stay as they are.

    A weight whose scale is missing raises an error. With ``keep_unscaled``, it stays in FP8.
    """
    result = checkpoint.then(_Dequantize(DequantizeOptions(dtype=dtype, **keywords)))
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
            notes.append(Message(cause))
        return replace(plan, weights=weights, reasons=reasons, unscaled={}).with_notes(notes)


def _is_or_was_quantized(weight: Weight) -> bool:
    """True if the weight is quantized or plain FP8, or was before a LoRA was merged."""
    holds_codes = weight.format.quantized or weight.layout["weight"].dtype in FP8_VALUES
    return holds_codes or isinstance(weight.format, Decoded)
