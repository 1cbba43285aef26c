"""Matching a LoRA's changes to a model's layers, and adding them to a plan."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..base.errors import Message, PathLike, WeightpressError
from ..base.text import counted, some
from ..containers import open_container
from ..containers.base import Container
from ..model.computed import plain_after
from ..model.plan import Plan
from ..model.weights import Weight
from . import peft
from .keys import Change, is_lora, read_changes
from .names import Modules, for_text_encoder
from .patched import Patch, Patched

_OTHER_MODEL = "Check that the LoRA was made for this model."
_IN_THE_GRAPH = "In ComfyUI, Load LoRA and then WeightpressFromModel bake the part that fits."


Patches = Mapping[str, Sequence[Patch]]
"""What a LoRA adds to each weight."""


@dataclass(frozen=True)
class Lora:
    """An opened LoRA file, and the strength to merge it with."""

    container: Container
    changes: Sequence[Change]
    strength: float
    config: peft.AdapterConfig | None

    @property
    def paths(self) -> tuple[Path, ...]:
        return *self.container.paths, *([self.config.path] if self.config else [])

    def patches_for(self, plan: Plan) -> Patches:
        """Match each change to the plan's weights. Raises an error if any change does not fit."""
        changes = self.config.applied(self.changes, plan.weights) if self.config else self.changes
        modules = Modules(plan.weights, self.container.path)
        _check_matched(changes, modules, self.container.path, plan.container.path)
        patches = defaultdict(list)
        for change in changes:
            for name, patch in _patches(change, modules, plan.weights, self.strength):
                if name in plan.unscaled:
                    raise WeightpressError.of(plan.unscaled[name])
                patches[name].append(patch)
        return patches

    def merged_into(self, plan: Plan, patches: Patches) -> Plan:
        weights = dict(plan.weights)
        source = plan.container
        if self.strength:
            weights |= {name: _patched(weights[name], patches[name]) for name in patches}
        loras = *source.loras, *self.container.files
        container = replace(source, loras=loras, variant=source.variant or "lora")
        notes = [flaw.message for flaw in self.container.flaws]
        if not self.config:
            notes += _peft_alpha(self.container, self.changes)
        return replace(plan, container=container, weights=weights).with_notes(notes)


def open_lora(path: PathLike, strength: float) -> Lora:
    if not math.isfinite(strength):
        raise WeightpressError(f"the strength is {strength}.", "Give a number such as 0.8.", path)
    container = open_container(path)
    return Lora(container, read_changes(container), strength, peft.config_of(container))


def refuse_lora(plan: Plan) -> None:
    """Raise an error if the file that was given as a model is really a LoRA."""
    if is_lora(plan.weights):
        raise WeightpressError(
            "it is a LoRA, not a model.",
            "Give the model that it was made for, and merge the LoRA into that with --lora, or in "
            "ComfyUI with Load LoRA and WeightpressFromModel.",
            plan.container.path,
        )


def _check_matched(changes: Sequence[Change], modules: Modules, lora: Path, model: Path) -> None:
    names = dict.fromkeys(change.module for change in changes)
    unmatched = [name for name in names if not modules.find(name)]
    if not unmatched:
        return
    cause = f"{len(unmatched)} of its {counted(len(names), 'layer')} match nothing in {model.name}"
    if len(unmatched) < len(names) and all(map(for_text_encoder, unmatched)):
        cause += ", being for a text encoder that is not in that file"
        raise WeightpressError(f"{cause}: {some(unmatched)}.", _IN_THE_GRAPH, lora)
    remedy = _OTHER_MODEL
    if len(unmatched) < len(names):
        remedy += f" {_IN_THE_GRAPH}"
    raise WeightpressError(f"{cause}: {some(unmatched)}.", remedy, lora)


def _patches(
    change: Change, modules: Modules, weights: Mapping[str, Weight], strength: float
) -> list[tuple[str, Patch]]:
    def misfit(cause: str) -> WeightpressError:
        return WeightpressError(cause, _OTHER_MODEL, change.matrix.path, change.key)

    pieces = modules.find(change.module)
    patches = []
    for piece in pieces:
        name = piece.bias if change.bias else piece.weight
        if name not in weights or not weights[name].floating or 0 in weights[name].shape:
            raise misfit(f"it changes {name}, but the model has no such floating-point tensor.")
        shape = weights[name].shape or (1,)
        wanted = sum(len(piece.rows) for piece in pieces), math.prod(shape[1:])
        if change.matrix.shape != wanted or piece.rows.stop > shape[0]:
            sizes = f"{list(change.matrix.shape)}, but its place in {name} is {list(wanted)}"
            raise misfit(f"it makes a change of {sizes}.")
        factor = strength * change.factor
        patches.append((name, Patch(change.matrix, factor, piece.rows, piece.first)))
    return patches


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
