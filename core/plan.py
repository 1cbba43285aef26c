"""Deciding each layer's format. Each step gives a new checkpoint and reads no weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from . import architectures
from .checkpoint import CONVERTED, Checkpoint
from .computed import Decoded
from .dtypes import COMPUTE, FP8_VALUES
from .formats import FORMATS
from .formats.base import Format
from .formats.compensation import Guide
from .formats.scaled import Scaled, scale_for
from .hazards import misread_layers
from .messages import Message, WeightpressError, check_choice, counted, some
from .weights import Encoded, Inputs, Weight, unquantized

if TYPE_CHECKING:
    from .calibration.statistics import LayerStatistics

TARGETS = ("comfy", "any")
EFFORTS = ("auto", "fast", "best")


@dataclass(frozen=True)
class Choice:
    """What to do with one tensor. With no format it is kept."""

    format: str | None = None
    reason: str = ""
    amax: float | None = None
    input_amax: float | None = None
    full_precision: bool = False
    statistics: LayerStatistics | None = None
    as_stored: bool = False
    """A layer that is kept is decoded, unless this is set."""


@dataclass(frozen=True)
class Settings:
    fp8_matmul: bool = False
    target: str = "comfy"
    effort: str = "fast"
    base_dtype: str | None = None
    backend: str = "auto"
    """For the plans that have to read weights."""

    def __post_init__(self) -> None:
        check_choice("target", self.target, TARGETS)
        check_choice("effort", self.effort, EFFORTS)
        check_choice("base dtype", self.base_dtype or "bf16", COMPUTE)


def convert(
    checkpoint: Checkpoint, *, fp8_matmul: bool = False, target: str = "comfy"
) -> Checkpoint:
    """The same numbers, to save in another convention or container."""
    check_choice("target", target, TARGETS)
    weights = {
        name: replace(weight, inputs=replace(weight.inputs, native_matmul=True))
        for name, weight in checkpoint.weights.items()
        if fp8_matmul and weight.format.input_range
    }
    notes = (*checkpoint.notes, *_unused_fp8_matmul(checkpoint.weights, fp8_matmul))
    return replace(
        checkpoint, weights={**checkpoint.weights, **weights}, target=target, notes=notes
    )


def dequantize(
    checkpoint: Checkpoint, dtype: str = "bf16", *, keep_unscaled: bool = False
) -> Checkpoint:
    """Decode every quantized or FP8 tensor to ``dtype``; the others stay as they are.

    A weight whose scale is missing is an error, or with ``keep_unscaled`` stays in FP8.
    """
    check_choice("dtype", dtype, COMPUTE)
    if not keep_unscaled:
        checkpoint.check_scales()
    weights, reasons, notes = dict(checkpoint.weights), {}, list(checkpoint.notes)
    for name, weight in weights.items():
        if name in checkpoint.unscaled:
            reasons[name] = "its scale is missing"
            notes.append(Message("its scale is missing, so it stays FP8.", "", weight.path, name))
        elif _holds_codes(weight):
            weights[name] = unquantized(weight, dtype)
        else:
            reasons[name] = "not quantized"
    if len(reasons) == len(weights):
        notes.append(Message("Nothing in this checkpoint can be dequantized: it is only copied."))
    stamp = {CONVERTED: f"fp8_to_{dtype}"} if "deepseek" in checkpoint.conventions else {}
    return replace(
        checkpoint,
        weights=weights,
        metadata={**checkpoint.metadata, **stamp},
        label=dtype,
        reasons=reasons,
        notes=tuple(notes),
        unscaled={},
        size_limit=None,
    )


def _holds_codes(weight: Weight) -> bool:
    """Or did, before a LoRA was merged."""
    coded = weight.format.quantized or weight.layout["weight"].dtype in FP8_VALUES
    return coded or isinstance(weight.format, Decoded)


def apply_choices(
    checkpoint: Checkpoint, choices: Mapping[str, Choice], how: Settings
) -> Checkpoint:
    """Carry out a choice for every tensor, as far as the formats and the loader allow."""
    checkpoint.check_scales()
    weights, reasons, used = dict(checkpoint.weights), {}, Counter[str]()
    for name, weight in weights.items():
        choice = fitted(name, weight, choices[name], how.target)
        if choice.reason:
            reasons[name] = choice.reason
        weights[name] = chosen_weight(weight, choice, how)
        if choice.format:
            used[choices[name].format or choice.format] += weight.matrix[0] * weight.matrix[1]
    if not used:
        raise _nothing_to_quantize(checkpoint, reasons)
    if how.target == "comfy" and (misread := misread_layers(weights)):
        raise WeightpressError(
            f"this model {misread[0].cause}, so the result would load as noise.",
            "Use it unquantized or in ComfyUI's own layout; for another reader, set {target_any}.",
            checkpoint.container.path,
            misread[1][0],
        )
    commonest, stamp = used.most_common(1)[0][0], checkpoint.metadata.get(CONVERTED, "")
    stale = CONVERTED if stamp.startswith("fp8_to_") else None
    return replace(
        checkpoint,
        weights=weights,
        metadata={key: value for key, value in checkpoint.metadata.items() if key != stale},
        target=how.target,
        base_dtype=how.base_dtype,
        label=label_of(commonest),
        reasons=reasons,
        size_limit=None,
        notes=(*_requantized(checkpoint), *_unused_fp8_matmul(weights, how.fp8_matmul)),
    )


def not_carried_out(source: str, reasons: Mapping[str, str]) -> list[Message]:
    """A warning about the layers that ``source`` asks for, but that cannot be quantized."""
    if not reasons:
        return []
    examples = some(f"{name} ({reason})" for name, reason in reasons.items())
    return [Message(f"Not quantized, although {source} asks for it: {examples}.")]


def label_of(format: str) -> str:
    return format.replace("-", "_") + "_scaled" * format.startswith("fp8")


def chosen_weight(weight: Weight, choice: Choice, how: Settings) -> Weight:
    if choice.format is None:
        return weight if choice.as_stored else unquantized(weight, how.base_dtype)
    format = FORMATS[choice.format].for_width(weight.matrix[1])
    statistics = choice.statistics
    return Encoded(
        name=weight.name,
        shape=weight.shape,
        format=format,
        inputs=_inputs(weight, format, choice, how.fp8_matmul),
        source=weight,
        amax=choice.amax,
        best=format.best_by_default if how.effort == "auto" else how.effort == "best",
        guide=Guide(statistics.input.moments, how.effort != "fast") if statistics else None,
    )


def _unused_fp8_matmul(weights: Mapping[str, Weight], fp8_matmul: bool) -> list[Message]:
    if not fp8_matmul or any(weight.format.input_range for weight in weights.values()):
        return []
    return [Message("No layer is FP8, so FP8 matmul changes nothing.", "Leave {fp8_matmul} off.")]


def _requantized(checkpoint: Checkpoint) -> tuple[Message, ...]:
    formats = sorted({w.format.name for w in checkpoint.weights.values() if w.format.quantized})
    cause = f"The source ({some(formats)}) is decoded and quantized again, which adds to its error."
    return (*checkpoint.notes, Message(cause, advice=True)) if formats else checkpoint.notes


def fitted(name: str, weight: Weight, choice: Choice, target: str) -> Choice:
    """The choice, in the next wider format for as long as the layer cannot take it."""
    while choice.format and (obstacle := _obstacle(name, weight, choice.format, target)):
        choice = replace(choice, format=FORMATS[choice.format].fallback, reason=obstacle)
    return choice


def _obstacle(name: str, weight: Weight, format_name: str, target: str) -> str | None:
    format = FORMATS[format_name]
    if weight.matrix[1] % format.column_multiple:
        return f"{format_name} needs a multiple of {format.column_multiple} columns"
    if target != "comfy":
        return None
    if obstacle := architectures.why_no_gpu_kernel(name, weight.matrix, format):
        return f"{format_name} {obstacle}"
    if format.packed and architectures.detector_reads(name):
        return f"ComfyUI detects the model by its width, which {format_name} would change"
    if not isinstance(format, Scaled) and architectures.is_table(name):
        return f"ComfyUI loads no embedding in {format_name}"
    return None


def _inputs(source: Weight, format: Format, choice: Choice, fp8_matmul: bool) -> Inputs:
    """Input scales of a quantized source describe the model, not the format: they carry over."""
    if not format.input_range:
        return Inputs()
    native = True if fp8_matmul else False if choice.full_precision else None
    if choice.input_amax:
        return Inputs(float(scale_for(choice.input_amax, format.input_range)), native)
    if source.inputs.scale and source.format.input_range:
        scale = source.inputs.scale * source.format.input_range / format.input_range
        return Inputs(scale, source.inputs.native_matmul if native is None else native)
    return Inputs(None, native)


def _nothing_to_quantize(checkpoint: Checkpoint, reasons: Mapping[str, str]) -> WeightpressError:
    examples: dict[str, list[str]] = {}
    for name in sorted(reasons, key=lambda name: -checkpoint.weights[name].nbytes):
        examples.setdefault(reasons[name], []).append(name)
    why = "; ".join(
        f"{reason}: {counted(len(names), 'tensor')}, such as {names[0]}"
        for reason, names in list(examples.items())[:4]
    )
    return WeightpressError(
        f"no layer would be quantized ({why or 'it holds no tensors'}).",
        "Check that this is the whole model, and that no pattern leaves out every layer.",
        checkpoint.container.path,
    )
