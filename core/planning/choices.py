"""Applying a choice of format to each tensor, within the limits of the destination."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..base.errors import Message, WeightpressError
from ..base.text import counted, some
from ..calibration.mark import with_mark
from ..calibration.statistics import LayerStatistics
from ..calibration.timesteps import TimestepInput
from ..checkpoint import Checkpoint, StepContext
from ..conventions.writer import Convention
from ..formats import FORMATS
from ..formats.base import Format
from ..formats.gptq import Gptq
from ..formats.scaled import scale_for
from ..hardware.matmul import with_exact_inputs
from ..loaders.checks import refuse_misread_model
from ..loaders.profile import NOT_LINEAR, LoaderProfile
from ..output.layout import CONVERTED
from ..weights.encoded import Encoded, unquantized
from ..weights.plan import Plan
from ..weights.weights import Inputs, Weight

EFFORTS = ("auto", "fast", "best")


@dataclass(frozen=True)
class Choice:
    """What to do with one tensor. If ``format`` is None, the tensor is not quantized."""

    format: str | None = None
    reason: str = ""
    amax: float | None = None
    """The weight's amax, if an amax artefact gives it."""
    input_amax: float | None = None
    full_precision: bool = False
    statistics: LayerStatistics | None = None
    as_stored: bool = False
    """With no format, whether a quantized layer stays as it is stored instead of being decoded."""
    timestep: TimestepInput | None = None
    """The layer's input, if only the timestep drives it. It is used in place of ``statistics``."""
    needs_8_bit_inputs: bool = False
    """Whether the layer gets exact inputs in a format that would round them to 4 bits."""


class EncodeSettings(NamedTuple):
    """The settings that apply to every layer in a step."""

    effort: str
    fp8_matmul: bool
    base_dtype: str | None = None


def apply_choices(
    plan: Plan, choices: Mapping[str, Choice], encoding: EncodeSettings, context: StepContext
) -> Plan:
    """Return the plan with each tensor's choice applied. Raises if nothing would be quantized."""
    plan.check_scales()
    weights, reasons = {}, {}
    for name, weight in plan.weights.items():
        choice = with_fallback(name, choices[name], context.profile)
        if choice.reason:
            reasons[name] = choice.reason
        weights[name] = chosen_weight(weight, choice, encoding, context.destination.convention)
    refuse_misread_model(replace(plan, weights=weights), context.profile)
    if not any(w.format.quantized and w is not plan.weights[n] for n, w in weights.items()):
        raise _nothing_to_quantize(plan, reasons)
    notes = _requantizing_notes(plan)
    if encoding.fp8_matmul:
        notes += unused_fp8_matmul(weights)
    notes += _unused_calibration(weights, choices)
    return replace(plan, weights=weights, reasons=reasons).with_notes(notes)


def without_old_marks(checkpoint: Checkpoint) -> Checkpoint:
    """Remove the metadata that quantizing makes untrue: of a cast from FP8, or of a calibration."""
    metadata = with_mark(checkpoint.metadata, 0, ())
    if metadata.get(CONVERTED, "").startswith("fp8_to_"):
        del metadata[CONVERTED]
    return checkpoint.with_metadata(metadata)


def why_not_quantizable(name: str, profile: LoaderProfile, named: bool) -> str | None:
    """Why a tensor that the user asked for cannot be quantized, or None if it can.

    ``named`` is true if the user gave its whole name, and false if a pattern matched it.
    """
    role = profile.roles[name]
    if role == "other":
        return NOT_LINEAR
    if not named and role == "table":
        return "an embedding or position table"
    return profile.why_unscaled(name, named)


def with_fallback(name: str, choice: Choice, profile: LoaderProfile) -> Choice:
    """The choice, with its format replaced by wider fallbacks until the layer can use it.

    If no fallback works, the result has no format.
    """
    while choice.format:
        format = FORMATS[choice.format]
        obstacle: str | None
        if profile.weights[name].matrix[1] % format.column_multiple:
            obstacle = f"{format.id} needs a multiple of {format.column_multiple} columns"
        else:
            obstacle = profile.why_not_in(format, name)
        if not obstacle:
            break
        choice = replace(choice, format=profile.substitute(format, name), reason=obstacle)
    return choice


def chosen_weight(
    weight: Weight, choice: Choice, encoding: EncodeSettings, convention: Convention
) -> Weight:
    """The weight that results from a choice. No values are read or encoded yet."""
    if choice.format is None:
        return weight if choice.as_stored else unquantized(weight, encoding.base_dtype)
    format = convention.variant(FORMATS[choice.format].for_width(weight.matrix[1]))
    effort = encoding.effort
    known_input = choice.timestep or (choice.statistics.input if choice.statistics else None)
    known_input = known_input if format.can_use_calibration else None
    layer = Encoded(
        name=weight.name,
        shape=weight.shape,
        format=format,
        inputs=_inputs(weight, format, choice, encoding.fp8_matmul),
        source=weight,
        amax=choice.amax,
        best=format.best_by_default if effort == "auto" else effort == "best",
        gptq=Gptq(known_input, compensate=effort != "fast") if known_input else None,
    )
    is_spared = choice.needs_8_bit_inputs and format.input_bits < 8
    is_exact = choice.full_precision and not format.input_range
    return with_exact_inputs(layer) if is_spared or is_exact else layer


def _inputs(source: Weight, format: Format, choice: Choice, fp8_matmul: bool) -> Inputs:
    """The input scale and the matmul setting of a layer in its new format.

    If the choice has no input amax, a quantized source's input scale is converted to the new
    format. It describes the model's activations, so it is still valid.
    """
    if not format.input_range:
        return Inputs()
    native = None
    if fp8_matmul:
        native = True
    elif choice.full_precision or not (format.support and format.support.matmul):
        native = False  # With no native matmul, rounding the input would only add error.
    if choice.input_amax:
        return Inputs(float(scale_for(choice.input_amax, format.input_range)), native)
    if source.inputs.scale and source.format.input_range:
        scale = source.inputs.scale * source.format.input_range / format.input_range
        return Inputs(scale, source.inputs.native_matmul if native is None else native)
    return Inputs(None, native)


def skipped_layers_warning(source: str, reasons: Mapping[str, str]) -> list[Message]:
    """A warning about the layers that ``source`` asks for, but that cannot be quantized."""
    if not reasons:
        return []
    examples = some(f"{name} ({reason})" for name, reason in reasons.items())
    return [Message(f"Not quantized, although {source} asks for it: {examples}.")]


def unused_fp8_matmul(weights: Mapping[str, Weight]) -> list[Message]:
    """A warning for a user who asked for FP8 matmul, if no layer can use it."""
    if any(weight.format.input_range for weight in weights.values()):
        return []
    return [Message("No layer is FP8, so FP8 matmul changes nothing.", "Leave {fp8_matmul} off.")]


def _unused_calibration(
    weights: Mapping[str, Weight], choices: Mapping[str, Choice]
) -> list[Message]:
    formats = {
        weight.format.name
        for name, weight in weights.items()
        if choices[name].statistics and not weight.format.can_use_calibration
    }
    if not formats:
        return []
    return [
        Message(
            f"A calibration cannot guide the rounding of {some(sorted(formats))}, so those weights "
            "are rounded to the nearest value.",
            "The default {convention} can use it.",
        )
    ]


def _requantizing_notes(plan: Plan) -> list[Message]:
    formats = sorted({w.format.name for w in plan.weights.values() if w.format.quantized})
    cause = f"The source ({some(formats)}) is decoded and quantized again, which adds to its error."
    return [Message(cause, is_note=True)] if formats else []


def _nothing_to_quantize(plan: Plan, reasons: Mapping[str, str]) -> WeightpressError:
    examples: dict[str, list[str]] = {}
    for name in sorted(reasons, key=lambda name: -plan.weights[name].nbytes):
        examples.setdefault(reasons[name], []).append(name)
    why = "; ".join(
        f"{reason}: {counted(len(names), 'tensor')}, such as {names[0]}"
        for reason, names in list(examples.items())[:4]
    )
    return WeightpressError(
        f"no layer would be quantized ({why or 'it holds no tensors'}).",
        "Check that this is the whole model, and that no pattern leaves out every layer.",
        plan.container.path,
    )
