"""Matching a LoRA's changes to a model's layers, and adding them to a plan."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..base.dtypes import Shape
from ..base.errors import Message, PathLike, WeightpressError
from ..base.text import counted, some
from ..containers import open_container
from ..containers.base import Container
from ..weights.computed import plain_after
from ..weights.plan import Plan
from ..weights.weights import Weight
from . import peft
from .aliases import Place
from .changes import Change, MisfitError
from .keys import is_lora, read_changes
from .names import Modules, for_text_encoder
from .of_weight import Channels
from .partial import left_out_note
from .patched import Patch, Patched, Widened

_OTHER_MODEL = "Check that the LoRA was made for this model."
_PARTIAL = "To merge the part that fits, as ComfyUI does, set {lora_partial}."


class Matched(NamedTuple):
    weights: Mapping[str, Weight]
    """The weights that the LoRA changes, with those changes."""
    merged: Sequence[Change]
    left: Sequence[Change]


@dataclass(frozen=True)
class Lora:
    """An opened LoRA file, and how to merge it."""

    container: Container
    changes: Sequence[Change]
    unknown: Sequence[str]
    """The tensors of no known kind, which a partial merge leaves out."""
    strength: float
    partial: bool
    config: peft.AdapterConfig | None

    @property
    def paths(self) -> tuple[Path, ...]:
        return *self.container.paths, *([self.config.path] if self.config else [])

    def matched_to(self, plan: Plan) -> Matched:
        """A change that does not fit the plan is an error, unless the merge is partial."""
        changes = self.config.applied(self.changes, plan.weights) if self.config else self.changes
        modules = Modules(plan.weights, self.container.path)
        if not self.partial:
            _check_pruning(changes, modules, plan)
        _check_matched(changes, modules, self, plan.container.path)
        bases: dict[str, Weight] = {}
        patches = defaultdict(list)
        merged, misfits = [], []
        for change in changes:
            try:
                placed = _patches(change, modules.find(change.module), plan.weights, self.strength)
            except MisfitError as error:
                misfits.append((change, f"{error}."))
                continue
            merged.append(change)
            for name, base, patch in placed:
                if name in plan.unscaled:
                    raise WeightpressError.of(plan.unscaled[name])
                bases[name] = base
                patches[name].append(patch)
        if misfits and not (self.partial and merged):
            (change, cause), remedy = misfits[0], f"{_OTHER_MODEL} {_PARTIAL if merged else ''}"
            raise WeightpressError(cause, remedy.strip(), change.path, change.key)
        weights = {name: _patched(bases[name], patches[name]) for name in patches}
        return Matched(weights, merged, [change for change, _ in misfits])

    def merged_into(self, plan: Plan, matched: Matched) -> Plan:
        weights = {**plan.weights, **(matched.weights if self.strength else {})}
        source, path = plan.container, self.container.path
        files = *source.merged, *self.container.files
        container = replace(source, merged=files, variant=source.variant or "lora")
        notes = [finding.message for finding in self.container.findings]
        if not self.config:
            notes += _peft_alpha(self.container, self.changes)
        if matched.left or self.unknown:
            notes.append(left_out_note(matched.merged, matched.left, self.unknown, path))
        if any(c.rescale and c.rotation and len(c.rotation.shape) == 3 for c in matched.merged):
            notes.append(
                Message("its OFT has rescale tensors, which are ignored, as in ComfyUI.", file=path)
            )
        return replace(plan, container=container, weights=weights).with_notes(notes)


def open_lora(path: PathLike, strength: float, partial: bool) -> Lora:
    if not math.isfinite(strength):
        raise WeightpressError(f"the strength is {strength}.", "Give a number such as 0.8.", path)
    container = open_container(path)
    changes, unknown = read_changes(container, partial)
    return Lora(container, changes, unknown, strength, partial, peft.config_of(container))


def refuse_lora(plan: Plan) -> None:
    """Raise an error if the file that was given as a model is really a LoRA."""
    if is_lora(plan.weights):
        raise WeightpressError(
            "it is a LoRA, not a model.",
            "Give the model that it was made for, and merge the LoRA into that with --lora, or in "
            "ComfyUI with Load LoRA and Model to Checkpoint.",
            plan.container.path,
        )


def _check_pruning(changes: Sequence[Change], modules: Modules, plan: Plan) -> None:
    """Raise an error if a LoRA of the full MiniMax H3 changes what a pruned one has replaced."""
    if not any(name.endswith("adaln_t_table") for name in plan.weights):
        return

    def needs_full_model(change: Change) -> bool:
        if not (place := modules.find(change.module)):
            return "time_embedder" in change.module
        if "adaln_proj" not in place[0].weight:
            return False
        try:
            _patches(change, place, plan.weights, 1.0)
        except MisfitError:
            return True
        return False

    if change := next(filter(needs_full_model, changes), None):
        cause = (
            f"it changes the modulation of the full MiniMax H3, but {plan.container.path.name} is "
            "pruned, so it has a table and narrow layers in its place."
        )
        remedy = "Merge the LoRA into the full model, and set {prune_modulation} there. " + _PARTIAL
        raise WeightpressError(cause, remedy, change.path, change.key)


def _check_matched(changes: Sequence[Change], modules: Modules, lora: Lora, model: Path) -> None:
    names = dict.fromkeys(change.module for change in changes)
    unmatched = [name for name in names if not modules.find(name)]
    some_match = len(unmatched) < len(names)
    if not unmatched or (lora.partial and some_match):
        return
    cause = f"{len(unmatched)} of its {counted(len(names), 'layer')} match nothing in {model.name}"
    remedy = f"{_OTHER_MODEL} {_PARTIAL}" if some_match else _OTHER_MODEL
    if some_match and all(map(for_text_encoder, unmatched)):
        cause, remedy = f"{cause}, being for a text encoder that is not in that file", _PARTIAL
    raise WeightpressError(f"{cause}: {some(unmatched)}.", remedy, lora.container.path)


def _patches(
    change: Change, pieces: Place, weights: Mapping[str, Weight], strength: float
) -> list[tuple[str, Weight, Patch]]:
    """Yield the name, the weight and the patch of each tensor that the change applies to."""
    if not pieces:
        raise MisfitError("it matches nothing")
    names = [piece.bias if change.bias else piece.weight for piece in pieces]
    for name in names:
        if name not in weights or not weights[name].floating or 0 in weights[name].shape:
            raise MisfitError(f"it changes {name}, but the model has no such floating-point tensor")
    bases = [_widened(weights[name], change.widened) for name in names]
    first = bases[0].shape or (1,)
    shape = sum(len(piece.rows) for piece in pieces), math.prod(first[1:])
    channels = [(base, piece.rows) for base, piece in zip(bases, pieces, strict=True)]
    try:
        if any(w.shape[1:] != first[1:] or r.stop > (w.shape or (1,))[0] for w, r in channels):
            raise MisfitError("it spans tensors of other shapes")
        before = Channels(shape, bases[0].path, channels)
        matrix, factor = change.on(before, math.prod(first[1:2]), strength)
    except MisfitError as error:
        raise MisfitError(f"{error}, but its place in {names[0]} is {list(shape)}") from None
    return [
        (name, base, Patch(matrix, factor, piece.rows, piece.first))
        for name, base, piece in zip(names, bases, pieces, strict=True)
    ]


def _widened(weight: Weight, shape: Shape | None) -> Weight:
    old = weight.shape
    if shape is None or shape == old:
        return weight
    if len(shape) != len(old) or (shape[:1], shape[2:]) != (old[:1], old[2:]) or shape < old:
        raise MisfitError(f"it widens {weight.name} from {list(old)} to {list(shape)}")
    format = plain_after(weight.format)
    return Widened(name=weight.name, shape=shape, format=format, source=weight, patches=())


def _patched(weight: Weight, patches: Sequence[Patch]) -> Patched:
    return Patched(
        name=weight.name,
        shape=weight.shape,
        format=plain_after(weight.format),
        inputs=weight.inputs,
        source=weight,
        patches=tuple(patches),
    )


def _peft_alpha(lora: Container, changes: Sequence[Change]) -> list[Message]:
    """A warning if PEFT's metadata has an alpha that is ignored here, as it is in ComfyUI."""
    with suppress(KeyError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        config = json.loads(lora.members[0].metadata["lora_adapter_metadata"])
        key = next((key for key in config if key.endswith("lora_alpha")), "lora_alpha")
        factor = config[key] / config[key.removesuffix("lora_alpha") + "r"]
        if factor != 1 and all(change.factor == 1 for change in changes):
            cause = f"its metadata has alpha / rank = {factor:g}, which is ignored, as in ComfyUI."
            remedy = "To get what diffusers would, multiply the strength by that."
            return [Message(cause, remedy, lora.path)]
    return []
