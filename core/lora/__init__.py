"""Merging a LoRA into a checkpoint: lazily, a run of rows at a time, in float32."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..checkpoint import Checkpoint
from ..computed import plain_after
from ..containers import open_container
from ..containers.base import Container
from ..messages import Message, PathLike, WeightpressError, counted, some
from ..weights import Weight
from . import peft
from .keys import Change, is_lora, read_changes
from .names import Modules, for_text_encoder
from .patched import Patch, Patched

__all__ = ["apply_lora", "refuse_lora"]

_OTHER_MODEL = "Check that the LoRA was made for this model."
_IN_THE_GRAPH = "In ComfyUI, Load LoRA and then WeightpressFromModel bake the part that fits."


def apply_lora(checkpoint: Checkpoint, path: PathLike, strength: float = 1.0) -> Checkpoint:
    """Add a LoRA, LoHa, LoKr or difference tensors. No weights are read.

    The sum stays in float32 through further LoRAs and into ``quantize``. Saved as it is, a
    tensor keeps its dtype, and one that was quantized becomes BF16. Every key must match.
    """
    if not math.isfinite(strength):
        raise WeightpressError(f"the strength is {strength}.", "Give a number such as 0.8.", path)
    refuse_lora(checkpoint)
    lora, source = open_container(path), checkpoint.container
    changes, modules = read_changes(lora), Modules(checkpoint.weights, lora.path)
    if config := peft.config_file(lora):
        changes = peft.as_peft_applies(changes, config, checkpoint.weights)
    _check_matched(changes, modules, lora.path, source.path)
    patches = defaultdict(list)
    for change in changes:
        for name, patch in _patches(change, modules, checkpoint.weights, strength):
            if name in checkpoint.unscaled:
                raise WeightpressError.of(checkpoint.unscaled[name])
            patches[name].append(patch)
    patched = {name: _patched(checkpoint.weights[name], found) for name, found in patches.items()}
    return replace(
        checkpoint.also_reading(*lora.paths, config),
        container=replace(
            source, loras=(*source.loras, *lora.files), variant=source.variant or "lora"
        ),
        weights={**checkpoint.weights, **(patched if strength else {})},
        notes=(
            *checkpoint.notes,
            *(flaw.message for flaw in lora.flaws),
            *([] if config else _peft_alpha(lora, changes)),
        ),
    )


def refuse_lora(checkpoint: Checkpoint) -> None:
    """Raise if what was given as a model is a LoRA."""
    if is_lora(checkpoint.weights):
        raise WeightpressError(
            "it is a LoRA, not a model.",
            "Give the model that it was made for, and merge the LoRA into that with --lora, or in "
            "ComfyUI with Load LoRA and WeightpressFromModel.",
            checkpoint.container.path,
        )


def _check_matched(changes: Sequence[Change], modules: Modules, lora: Path, model: Path) -> None:
    names = dict.fromkeys(change.module for change in changes)
    lost = [name for name in names if not modules.find(name)]
    if not lost:
        return
    cause = f"{len(lost)} of its {counted(len(names), 'layer')} match nothing in {model.name}"
    if len(lost) < len(names) and all(map(for_text_encoder, lost)):
        cause += ", being for a text encoder that is not in that file"
        raise WeightpressError(f"{cause}: {some(lost)}.", _IN_THE_GRAPH, lora)
    remedy = _OTHER_MODEL + f" {_IN_THE_GRAPH}" * (len(lost) < len(names))
    raise WeightpressError(f"{cause}: {some(lost)}.", remedy, lora)


def _patches(
    change: Change, modules: Modules, weights: Mapping[str, Weight], strength: float
) -> list[tuple[str, Patch]]:
    def misfit(cause: str) -> WeightpressError:
        return WeightpressError(cause, _OTHER_MODEL, change.matrix.path, change.key)

    pieces, patches = modules.find(change.module), []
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
    """PEFT keeps alpha in the metadata, where ComfyUI does not look."""
    with suppress(KeyError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        config = json.loads(lora.members[0].metadata["lora_adapter_metadata"])
        key = next((key for key in config if key.endswith("lora_alpha")), "lora_alpha")
        factor = config[key] / config[key.removesuffix("lora_alpha") + "r"]
        if factor != 1 and all(change.factor == 1 for change in changes):
            cause = f"its metadata has alpha / rank = {factor:g}, which is ignored, as in ComfyUI."
            remedy = "To get what diffusers would, multiply the strength by that."
            return [Message(cause, remedy, lora.path)]
    return []
