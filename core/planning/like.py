"""Quantizing a model like an example: another file of the same architecture.

Only the example's formats and input scales are read, and none of its weights.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..architectures.families import family_of
from ..architectures.prefixes import align
from ..base.dtypes import FP8_VALUES
from ..base.errors import Message, PathLike, WeightpressError
from ..base.text import counted, some
from ..checkpoint import Checkpoint
from ..containers import open_container
from ..conventions import read_layers
from ..formats import FORMATS
from ..formats.base import is_bank
from ..formats.ggml import Ggml
from ..formats.mixes import LADDER
from ..hardware.matmul import has_exact_inputs, would_clip
from ..loaders.profile import LoaderProfile
from ..opening import checkpoint_of
from ..renaming.rename import to_comfy_names
from ..weights.plan import Plan
from ..weights.weights import Weight
from .choices import Choice, skipped_layers_warning, why_not_quantizable


def format_name(weight: Weight) -> str | None:
    """The name of the writable format that is most like this weight's format.

    If there is none, it is the name of the weight's own format, or None for an unquantized weight.
    """
    dtype = weight.layout["weight"].dtype
    if weight.format.id in FORMATS:
        return weight.format.id
    if isinstance(weight.format, Ggml):  # The digit in Q4_1 or IQ4_XS is the bits in a code.
        bits = next(int(digit) for digit in weight.format.type_name if digit.isdecimal())
        return min(LADDER, key=lambda name: abs(FORMATS[name].bits - bits))
    if dtype in FP8_VALUES:
        return "fp8-e5m2" if "E5M2" in dtype else "fp8"
    return weight.format.name if weight.format.quantized else None


class LikeMatch(NamedTuple):
    choices: Mapping[str, Choice]
    """The choice for each layer of the model that is quantized or plain FP8 in the example."""
    scaled: Collection[str]
    """The layers in ``choices`` that have a scale in the example, unlike plain FP8 layers."""
    notes: list[Message]


def match_example(plan: Plan, example: Plan, override: str | None, input_scales: bool) -> LikeMatch:
    """Match the example's quantized layers to the model's layers, and make a choice for each.

    ``override`` is a format to use in place of the example's formats. ``input_scales`` says whether
    to take the example's input scales too.
    """
    path = example.container.path
    theirs = _under_our_names(example, plan)
    layers = {}
    for name, weight in theirs.items():
        if (len(weight.shape) == 2 or is_bank(weight.shape)) and (format := format_name(weight)):
            layers[name] = format
    if not layers:
        remedy = "Give a quantized model in {like}."
        raise WeightpressError("it has no quantized layer.", remedy, path)
    ours = align(theirs, plan.weights)
    fitting = [n for n in layers if n in ours and plan.weights[ours[n]].shape == theirs[n].shape]
    _check_alike(plan, example, theirs, len(fitting) / len(layers))
    choices = {}
    for name in fitting:
        weight = theirs[name]
        format = override or layers[name]
        if format not in FORMATS:
            cause = f"it is {format}, which ComfyUI's stock loaders do not have."
            raise WeightpressError(cause, "Choose a format for its layers.", path, name)
        scale = weight.inputs.scale if input_scales else None
        amax = scale * (weight.format.input_range or 0) if scale else None
        # FP8 with no input scale is exact only to avoid clipping, which some formats never do.
        may_clip = bool(FORMATS[format].input_range)
        full_precision = has_exact_inputs(weight) and (may_clip or not would_clip(weight))
        choices[ours[name]] = Choice(format, input_amax=amax, full_precision=full_precision)
    scaled = {ours[name] for name in fitting if theirs[name].format.quantized}
    calibrated = any(theirs[name].inputs.scale for name in fitting)
    notes = _notes(sorted(layers.keys() - fitting), calibrated, input_scales)
    replaced = {
        f"{theirs[name].format.name} by {layers[name]}"
        for name in fitting
        if isinstance(theirs[name].format, Ggml) and theirs[name].format.id != layers[name]
    }
    if replaced and not override:
        cause = (
            f"The like model has types that are not written. Replaced: {some(sorted(replaced))}."
        )
        notes.append(Message(cause, is_note=True))
    return LikeMatch(choices, scaled, notes)


def choices_like(
    plan: Plan, match: LikeMatch, profile: LoaderProfile
) -> tuple[dict[str, Choice], list[Message]]:
    """A choice for every tensor of the plan, and warnings where the example cannot be followed."""
    choices = dict.fromkeys(plan.weights, Choice(None, "not quantized in the like model"))
    dropped = {}
    for name, choice in match.choices.items():
        reason = why_not_quantizable(name, profile, named=name in match.scaled)
        choices[name] = Choice(None, reason) if reason else choice
        if reason and name in match.scaled:
            dropped[name] = reason
    return choices, [*match.notes, *skipped_layers_warning("the like model", dropped)]


def open_example(path: PathLike) -> Checkpoint:
    """Open an example. Its weights are never decoded, so any NVFP4 layout that fits will do."""
    container = open_container(path, "comfy")
    claims = read_layers(container)
    if claims.problems:
        claims = read_layers(replace(container, source_layout="modelopt"))
    return checkpoint_of(claims)


def _under_our_names(example: Plan, ours: Plan) -> Mapping[str, Weight]:
    """The example's weights, renamed if it has diffusers names and the model does not."""
    renamed = None if to_comfy_names(ours.weights) else to_comfy_names(example.weights)
    if renamed is None:
        return example.weights
    return {  # A fused layer takes the format of its first part.
        name: replace(example.weights[parts[0]], shape=renamed.weights[name].shape)
        for name, parts in renamed.sources.items()
    }


def _check_alike(ours: Plan, example: Plan, theirs: Mapping[str, Weight], share: float) -> None:
    """Raise an error if the example is of another architecture or size than the model.

    ``share`` is the fraction of the example's quantized layers that match a layer of the model.
    """
    families = [family_of(weights) for weights in (theirs, ours.weights)]
    if share <= 0.5 or (all(families) and families[0] != families[1]):
        its, our = (family.name if family else "unknown" for family in families)
        cause = (
            f"it is another architecture or size ({its}) than {ours.container.path.name} ({our}): "
            f"{share:.0%} of its quantized layers have a counterpart."
        )
        remedy = "Give a quantized form of the same base model in {like}."
        raise WeightpressError(cause, remedy, example.container.path)


def _notes(unmatched: list[str], calibrated: bool, wanted: bool) -> list[Message]:
    notes = []
    if unmatched:
        count = counted(len(unmatched), "quantized layer")
        notes.append(Message(f"{count} of the like model have no counterpart: {some(unmatched)}."))
    if wanted and not calibrated:
        notes.append(Message("The like model has no input scales to take."))
    if calibrated and not wanted:
        remedy = "For fast matmul on a close fine-tune, take them with {like_input_scales}."
        notes.append(Message("The like model has input scales.", remedy, is_note=True))
    return notes
