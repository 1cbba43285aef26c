"""Deciding each layer's format. Each step gives a new checkpoint and reads no weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from . import architectures
from .checkpoint import CONVERTED, Checkpoint
from .dtypes import COMPUTE, FP8_VALUES
from .families import PRESETS
from .formats import FALLBACKS, FORMATS
from .formats.base import Format
from .formats.scaled import scale_for
from .messages import Message, WeightpressError, check_choice, counted, some
from .patterns import contains, nearest
from .weights import Encoded, Inputs, Weight, unquantized

TARGETS = ("comfy", "any")
_LABELS = {"fp8": "fp8_scaled", "fp8-e5m2": "fp8_e5m2_scaled"}


@dataclass(frozen=True)
class Choice:
    """What to do with one tensor. With no format it is kept."""

    format: str | None = None
    reason: str = ""
    amax: float | None = None
    input_amax: float | None = None


def quantize(
    checkpoint: Checkpoint,
    format: str = "fp8",
    *,
    keep: str | Iterable[str] = (),
    preset: str | None = None,
    base_dtype: str | None = None,
    fp8_matmul: bool = False,
    target: str = "comfy",
) -> Checkpoint:
    """Quantize the large linear layers of the model's repeated blocks.

    ``keep`` leaves out the layers whose names contain a pattern, ``preset`` chooses the layers by
    a published list instead, and ``base_dtype`` casts the other floating-point tensors.
    ``fp8_matmul`` lets ComfyUI use
    FP8 matmul on layers with no input scale, which clips large inputs. ``target="any"`` allows
    models that ComfyUI's loaders would misread.
    """
    check_choice("format", format, FORMATS)
    check_choice("preset", preset or "all", PRESETS)
    choices = {}
    for name, weight in checkpoint.weights.items():
        if preset:
            reason = _why_kept_by(preset, name, weight, target)
        else:
            reason = architectures.why_kept(name, weight)
        choices[name] = Choice(None, reason) if reason else Choice(format)
    for pattern in [keep] if isinstance(keep, str) else keep:
        matches = [name for name in choices if contains(name, pattern)]
        if not matches:
            cause = f"the keep pattern '{pattern}' matches no tensor. {nearest(pattern, choices)}"
            raise WeightpressError(cause, "Correct it in {keep}.", checkpoint.container.path)
        kept = Choice(None, f"matches '{pattern}'")
        choices |= {name: kept for name in matches if choices[name].format}
    return apply_choices(checkpoint, choices, fp8_matmul, target, base_dtype)


def _why_kept_by(preset: str, name: str, weight: Weight, target: str) -> str | None:
    if not architectures.is_matrix(weight):
        return "not a matrix"
    if word := next((word for word in PRESETS[preset] if word in name), None):
        return f"the preset keeps '{word}'"
    return architectures.why_unloadable(name, weight) if target == "comfy" else None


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
    return replace(checkpoint, weights={**checkpoint.weights, **weights}, target=target)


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
        elif weight.format.quantized or weight.layout["weight"].dtype in FP8_VALUES:
            weights[name] = unquantized(weight, dtype)
        else:
            reasons[name] = "not quantized"
    if len(reasons) == len(weights):
        notes.append(Message("Nothing in this checkpoint can be dequantized: it is only copied."))
    stamp = {CONVERTED: f"fp8_to_{dtype}"} if "deepseek" in checkpoint.conventions else {}
    checkpoint = replace(checkpoint, metadata={**checkpoint.metadata, **stamp}, unscaled={})
    return replace(checkpoint, weights=weights, label=dtype, reasons=reasons, notes=tuple(notes))


def apply_choices(
    checkpoint: Checkpoint,
    choices: Mapping[str, Choice],
    fp8_matmul: bool,
    target: str,
    base_dtype: str | None = None,
) -> Checkpoint:
    """Carry out a choice for every tensor, as far as the formats and the loader allow."""
    check_choice("target", target, TARGETS)
    check_choice("base dtype", base_dtype or "bf16", COMPUTE)
    checkpoint.check_scales()
    weights, reasons, used = dict(checkpoint.weights), {}, Counter[str]()
    for name, weight in weights.items():
        choice = _fitted(name, weight, choices[name], target)
        if choice.reason:
            reasons[name] = choice.reason
        if choice.format:
            format = FORMATS[choice.format]
            inputs = _inputs(weight, format, choice.input_amax, fp8_matmul)
            weights[name] = Encoded(
                name=weight.name,
                shape=weight.shape,
                format=format,
                inputs=inputs,
                source=weight,
                amax=choice.amax,
            )
            used[choice.format] += 1
        else:
            weights[name] = unquantized(weight, base_dtype)
    if not used:
        raise _nothing_to_quantize(checkpoint, reasons)
    if target == "comfy" and (misread := architectures.misread_layers(weights)):
        raise WeightpressError(
            f"this model {misread[0].cause}, so the result would load as noise.",
            "Use it unquantized or in ComfyUI's own layout; for another reader, set {target_any}.",
            checkpoint.container.path,
            misread[1][0],
        )
    commonest = used.most_common(1)[0][0]
    label = _LABELS.get(commonest, commonest.replace("-", "_"))
    metadata = {
        key: value
        for key, value in checkpoint.metadata.items()
        if key != CONVERTED or not value.startswith("fp8_to_")
    }
    checkpoint = replace(
        checkpoint, metadata=metadata, target=target, notes=_requantized(checkpoint)
    )
    return replace(checkpoint, weights=weights, label=label, reasons=reasons, base_dtype=base_dtype)


def _requantized(checkpoint: Checkpoint) -> tuple[Message, ...]:
    formats = sorted({w.format.name for w in checkpoint.weights.values() if w.format.quantized})
    cause = f"The source ({some(formats)}) is decoded and quantized again, which adds to its error."
    return (*checkpoint.notes, Message(cause, advice=True)) if formats else checkpoint.notes


def _fitted(name: str, weight: Weight, choice: Choice, target: str) -> Choice:
    """The choice, in the next wider format for as long as the layer cannot take it."""
    while choice.format and (obstacle := _obstacle(name, weight, choice.format, target)):
        choice = replace(choice, format=FALLBACKS[choice.format], reason=obstacle)
    return choice


def _obstacle(name: str, weight: Weight, format_name: str, target: str) -> str | None:
    format = FORMATS[format_name]
    rows, columns = format.multiples
    if weight.matrix[1] % columns:
        return f"{format_name} needs a multiple of {columns} columns"
    if target != "comfy":
        return None
    if weight.matrix[0] % rows:
        return f"{format_name} needs a multiple of {rows} rows"
    if format.packed and architectures.detector_reads(name):
        return f"ComfyUI detects the model by its width, which {format_name} would change"
    if format.packed and architectures.is_table(name):
        return f"ComfyUI loads no embedding in {format_name}"
    return None


def _inputs(source: Weight, format: Format, amax: float | None, fp8_matmul: bool) -> Inputs:
    """Input scales of a quantized source describe the model, not the format: they carry over."""
    if not format.input_range:
        return Inputs()
    native = True if fp8_matmul else None
    if amax:
        return Inputs(float(scale_for(amax, format.input_range)), native)
    if source.inputs.scale and source.format.input_range:
        scale = source.inputs.scale * source.format.input_range / format.input_range
        return Inputs(scale, native or source.inputs.native_matmul)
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
