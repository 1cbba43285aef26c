"""The names that other libraries use for a model's layers, and for parts of its fused layers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..renaming.minimax import H3
from ..renaming.scheme import Scheme, numbered
from ..renaming.schemes import SCHEMES, scheme_of
from ..renaming.unet import unet_scheme
from ..weights.weights import Weight


class Piece(NamedTuple):
    """A range of a layer's output channels, with the names of the layer's weight and bias."""

    weight: str
    bias: str
    rows: range
    first: int = 0
    """The row of a LoRA's change that is added to the first of these channels."""


Place = tuple[Piece, ...]
"""All the channels that one module name of a LoRA refers to."""
Pieces = Mapping[str, Piece]
Aliases = Iterator[tuple[str, Place]]

_WHOLE = {
    r"transformer\.resblocks\.(\d+)\.attn\.out_proj": r"encoder.layers.\1.self_attn.out_proj",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_fc": r"encoder.layers.\1.mlp.fc1",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_proj": r"encoder.layers.\1.mlp.fc2",
    r"transformer\.resblocks\.(\d+)\.ln_(\d)": r"encoder.layers.\1.layer_norm\2",
}
"""transformers' names for the layers of OpenCLIP."""
_EQUAL_PARTS = {
    r"transformer\.resblocks\.(\d+)\.attn\.in_proj": [
        rf"encoder.layers.\1.self_attn.{letter}_proj" for letter in "qkv"
    ],
    r"(.*\.img_mlp)\.gate_up": [r"\1.gate_layer", r"\1.proj"],
    r"(.*\.proj)\.qkv": [rf"\1.{letter}" for letter in "qkv"],
    r"(.*)\.qkv": [rf"\1.{letter}_proj" for letter in "qkv"],
}
"""Fused layers that LoRAs address by their parts, which all have the same height."""


def aliases(layers: Pieces, weights: Mapping[str, Weight]) -> Aliases:
    """Yield other names for these layers, each with the channels that it refers to.

    The keys of ``layers`` are the names in the file, without the prefix and without ``.weight``.
    """
    for name, layer in layers.items():
        for pattern, other in _WHOLE.items():
            if match := re.fullmatch(pattern, name):
                yield match.expand(other), (layer,)
        width = _width(weights[layer.weight])
        if re.fullmatch(r"single_blocks\.\d+\.linear1", name):
            yield f"{name}_qkv", (layer._replace(rows=layer.rows[: 3 * width]),)
        for pattern, parts in _EQUAL_PARTS.items():
            if match := re.fullmatch(pattern, name):
                yield from _split(layer, list(map(match.expand, parts)), len(layer.rows) // 3)
    if scheme := scheme_of({*layers, *(f"{name}.weight" for name in layers)}):
        yield from _comfy_names(layers, scheme)
    else:
        yield from _diffusers_names(layers, weights)


def _width(weight: Weight) -> int:
    return weight.shape[-1] if weight.shape else 0


def _diffusers_names(layers: Pieces, weights: Mapping[str, Weight]) -> Aliases:
    """Yield diffusers' names for the layers of a model that has ComfyUI's names."""
    # H3's blocks have the names of PixArt's, but another order of rows.
    others = [scheme for scheme in (*SCHEMES, unet_scheme(layers)) if scheme and scheme is not H3]
    for scheme in [H3] if "video_patch_proj" in layers else others:
        parts_of = {name: parts for name in layers if (parts := scheme.in_diffusers(name))}
        if not any(numbered(name)[1] and parts != [name] for name, parts in parts_of.items()):
            continue
        modules = {part for parts in parts_of.values() for part in parts}
        for name, parts in parts_of.items():
            layer = layers[name]
            if scheme.swaps_halves(parts[0], modules):
                yield parts[0], _halves(layer)
            else:
                query_rows = len(layer.rows) // 3 if scheme is H3 else _width(weights[layer.weight])
                yield from _split(layer, parts, query_rows)


def _comfy_names(layers: Pieces, scheme: Scheme) -> Aliases:
    """ComfyUI's names for a model that has those of diffusers."""
    for owner in set(filter(None, map(scheme.in_comfyui, layers))):
        names = scheme.in_diffusers(owner)
        if all(name in layers for name in names):
            parts = [layers[name] for name in names]
            is_swapped = scheme.swaps_halves(names[0], layers)
            yield owner, _halves(parts[0]) if is_swapped else _stacked(parts)
            if len(parts) == 4:
                yield f"{owner}_qkv", _stacked(parts[:3])


def _halves(layer: Piece) -> Place:
    half = len(layer.rows) // 2
    return layer._replace(rows=layer.rows[half:]), layer._replace(rows=range(half), first=half)


def _stacked(parts: Sequence[Piece]) -> Place:
    starts = accumulate((len(part.rows) for part in parts), initial=0)
    return tuple(part._replace(first=start) for part, start in zip(parts, starts, strict=False))


def _split(layer: Piece, names: Sequence[str], query_rows: int) -> Aliases:
    """Divide a fused layer's rows among one name, two halves, q k v, or q k v and an MLP.

    k and v share the rows that q leaves, or have as many rows as q if an MLP follows them.
    """
    height = len(layer.rows)
    cuts = {
        1: [],
        2: [height // 2],
        3: [query_rows, (query_rows + height) // 2],
        4: [query_rows, 2 * query_rows, 3 * query_rows],
    }[len(names)]
    for name, (start, stop) in zip(names, pairwise([0, *cuts, height]), strict=True):
        yield name, (layer._replace(rows=layer.rows[start:stop]),)
