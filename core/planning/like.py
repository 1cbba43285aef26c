"""Giving a model the layer plan of another file of its architecture. No weight of that is read."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..base.dtypes import FP8_VALUES
from ..base.errors import Message, PathLike, WeightpressError
from ..base.text import counted, some
from ..checkpoint import Checkpoint, checkpoint_of
from ..comfyui.diffusers_names import to_comfy_names
from ..comfyui.families import family_of
from ..comfyui.loader import Loader
from ..comfyui.prefixes import align
from ..containers import open_container
from ..conventions import read_layers
from ..formats import FORMATS
from ..model.plan import Plan
from ..model.weights import Weight
from .choices import Choice, not_carried_out, why_unfit


def format_name(weight: Weight) -> str | None:
    """The format that we write that is most like this weight's; None if it is not quantized."""
    dtype = weight.layout["weight"].dtype
    if weight.format.id in FORMATS:
        return weight.format.id
    if dtype in FP8_VALUES:
        return "fp8-e5m2" if "E5M2" in dtype else "fp8"
    return weight.format.name if weight.format.quantized else None


class LikeMatch(NamedTuple):
    choices: Mapping[str, Choice]
    """The example's choice for each of our layers that it has in FP8 or quantized."""
    scaled: Collection[str]
    """Those of the layers that have a scale there, and are not only cast to FP8."""
    notes: list[Message]


def match_example(plan: Plan, example: Plan, override: str | None, input_scales: bool) -> LikeMatch:
    """``override`` is a format that stands in for those of the example's layers."""
    path, theirs = example.container.path, _under_our_names(example, plan)
    layers = {n: name for n, w in theirs.items() if len(w.shape) == 2 and (name := format_name(w))}
    if not layers:
        remedy = "Give a quantized model in {like}."
        raise WeightpressError("it has no quantized layer.", remedy, path)
    ours = align(theirs, plan.weights)
    fitting = [n for n in layers if n in ours and plan.weights[ours[n]].shape == theirs[n].shape]
    _check_alike(plan, example, theirs, len(fitting) / len(layers))
    choices = {}
    for name in fitting:
        weight, format = theirs[name], override or layers[name]
        if format not in FORMATS:
            cause = f"it is {format}, which ComfyUI's stock loaders do not have."
            raise WeightpressError(cause, "Choose a format for its layers.", path, name)
        scale = weight.inputs.scale if input_scales else None
        amax = scale * (weight.format.input_range or 0) if scale else None
        full_precision = weight.inputs.native_matmul is False
        choices[ours[name]] = Choice(format, input_amax=amax, full_precision=full_precision)
    scaled = {ours[name] for name in fitting if theirs[name].format.quantized}
    calibrated = any(theirs[name].inputs.scale for name in fitting)
    notes = _notes(sorted(layers.keys() - fitting), calibrated, input_scales)
    return LikeMatch(choices, scaled, notes)


def choices_like(
    plan: Plan, match: LikeMatch, loader: Loader
) -> tuple[dict[str, Choice], list[Message]]:
    choices = dict.fromkeys(plan.weights, Choice(None, "not quantized in the like model"))
    dropped = {}
    for name, choice in match.choices.items():
        reason = why_unfit(name, plan.weights[name], loader, named=name in match.scaled)
        choices[name] = Choice(None, reason) if reason else choice
        if reason and name in match.scaled:
            dropped[name] = reason
    return choices, [*match.notes, *not_carried_out("the like model", dropped)]


def open_example(path: PathLike) -> Checkpoint:
    """No values are read from an example, so any layout of NVFP4 that fits its shapes will do."""
    container = open_container(path, "comfy")
    claims = read_layers(container)
    if claims.problems:
        claims = read_layers(replace(container, source_layout="modelopt"))
    return checkpoint_of(claims)


def _under_our_names(example: Plan, ours: Plan) -> Mapping[str, Weight]:
    renamed = None if to_comfy_names(ours.weights) else to_comfy_names(example.weights)
    if renamed is None:
        return example.weights
    return {  # A fused layer takes the format of its first part.
        name: replace(example.weights[parts[0]], shape=renamed.weights[name].shape)
        for name, parts in renamed.sources.items()
    }


def _check_alike(ours: Plan, example: Plan, theirs: Mapping[str, Weight], share: float) -> None:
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
        notes.append(Message("The like model has input scales.", remedy, advice=True))
    return notes
