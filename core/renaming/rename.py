"""Renaming and fusing a model's tensors by its table."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..base.errors import WeightpressError
from ..weights.joined import flattened, stacked
from ..weights.weights import Weight
from .encoders import Encoder, encoder_of
from .scheme import Scheme, numbered
from .schemes import scheme_of

KEEP_THE_NAMES = "To keep the names for a reader other than ComfyUI, set {target_any}."


class Renamed(NamedTuple):
    weights: dict[str, Weight]
    sources: dict[str, list[str]]
    """For each new name, the old names of the tensors that it was made from."""
    unused: Sequence[str] = ()
    """The tensors that were left out, because ComfyUI's model has no place for them."""


def library_of(names: Collection[str]) -> str | None:
    """The library whose names these tensors have, if ComfyUI needs others."""
    if scheme_of(names):
        return "diffusers"
    return "transformers" if encoder_of(names) else None


def to_comfy_names(weights: Mapping[str, Weight]) -> Renamed | None:
    """Rename the weights for ComfyUI. Return None if they need no renaming or fit no table."""
    with suppress(WeightpressError):
        return renamed(weights)
    return None


def renamed(weights: Mapping[str, Weight]) -> Renamed | None:
    """Like ``to_comfy_names``, but a tensor that does not fit the model's table is an error."""
    if scheme := scheme_of(weights):
        return _by_scheme(weights, scheme)
    if encoder := encoder_of(weights):
        return _by_prefixes(weights, encoder)
    return None


def _by_scheme(weights: Mapping[str, Weight], scheme: Scheme) -> Renamed:
    modules = {name.removesuffix(".weight") for name in weights}
    result = Renamed({}, {})
    for name, weight in weights.items():
        module, ending = re.split(r"(?=\.(?:weight|bias)$)|$", name, maxsplit=1)
        owner = scheme.in_comfyui(module)
        if owner is None and not scheme.others_alike:
            raise _unaccounted(weight, name, scheme.name)
        parts = [part + ending for part in scheme.in_diffusers(owner)] if owner else [name]
        if owner and ending == ".weight" and re.fullmatch(scheme.scale_norms, owner):
            ending = ".scale"
        new_name = (owner or module) + ending
        if result.sources.setdefault(new_name, parts) != parts:
            raise _unaccounted(weight, name, scheme.name)
        if new_name in result.weights:
            continue
        if missing := [part for part in parts if part not in weights]:
            cause = f"it has diffusers names, but {missing[0]}, to fuse it with, is missing."
            remedy = f"Check that this is the whole model. {KEEP_THE_NAMES}"
            raise WeightpressError(cause, remedy, weight.path, name)
        weight = _fused([weights[part] for part in parts], scheme.swaps_halves(module, modules))
        is_flat = numbered(new_name)[0] == scheme.flattened
        result.weights[new_name] = flattened(weight) if is_flat else weight
    return result


def _fused(parts: Sequence[Weight], swapped: bool) -> Weight:
    first = parts[0]
    if len(parts) == 1 and not swapped:
        return first
    for part in parts:
        if not (part.shape and part.nbytes and part.floating) or part.shape[1:] != first.shape[1:]:
            cause = f"it is {part.format.name} {list(part.shape)}, which does not fit its layer."
            raise WeightpressError(cause, KEEP_THE_NAMES, part.path, part.name)
    if swapped:
        rows = range(first.shape[0])
        return stacked([(first, rows[len(rows) // 2 :]), (first, rows[: len(rows) // 2])])
    return stacked([(part, range(part.shape[0])) for part in parts])


def _by_prefixes(weights: Mapping[str, Weight], encoder: Encoder) -> Renamed:
    sources: dict[str, list[str]] = {}
    unused = []
    for name, weight in weights.items():
        if (old := encoder.prefix_of(name)) is None:
            raise _unaccounted(weight, name, encoder.name)
        if (new := encoder.prefixes[old.re.pattern]) is None:
            unused.append(name)
        elif sources.setdefault(new + name[old.end() :], [name]) != [name]:
            raise _unaccounted(weight, name, encoder.name)
    return Renamed({new: weights[old] for new, (old,) in sources.items()}, sources, unused)


def _unaccounted(weight: Weight, name: str, architecture: str) -> WeightpressError:
    cause = (
        f"the model is laid out like {architecture}, but ComfyUI's {architecture} has no place for "
        "this tensor. It may be a variant that ComfyUI needs in its makers' own layout."
    )
    return WeightpressError(cause, KEEP_THE_NAMES, weight.path, name)
