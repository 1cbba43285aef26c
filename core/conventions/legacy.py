"""ComfyUI's earlier convention: ``L.scale_weight``, and a marker tensor ``scaled_fp8``.

A marker with two elements turns FP8 matmul off. The weight's dtype says which FP8 type it is.
musubi-tuner uses the same names without a marker, and has scales per row or per 64 columns.
"""

from __future__ import annotations

import math

from ..architectures.prefixes import loader_prefix
from ..base.errors import Message
from ..disk.tensors import BytesTensor, scalar
from ..formats import FORMATS
from ..formats.base import Format
from ..hardware.matmul import full_precision, matmul_notes
from ..loaders.releases import Release, needed_for_legacy
from ..weights.weights import Inputs, Stored, Weight
from .claims import TensorClaims
from .comfy import HEADER_KEY
from .scales import claim_scaled
from .writer import Convention, Entry, Layers

MARKER = "scaled_fp8"


def read(claims: TensorClaims) -> None:
    markers = {
        prefix: math.prod(claims.tensors.pop(name).shape)
        for prefix, name in claims.ending(MARKER)
        if prefix == "" or prefix.endswith(".")
    }
    full_precision_prefixes = tuple(prefix for prefix, count in markers.items() if count == 2)
    # With declarations in the header, ComfyUI looks for no marker.
    marked_prefixes = () if HEADER_KEY in claims.container.members[0].metadata else tuple(markers)
    for layer, scale_name in claims.ending(".scale_weight"):
        with claims.attempt():
            native = False if layer.startswith(full_precision_prefixes) else None
            inputs = Inputs(claims.take_input_scale(f"{layer}.scale_input"), native)
            name = layer if layer in claims.stored else f"{layer}.weight"
            if name in claims.layers and _repeats_scale(claims, name, scale_name):
                continue
            claim_scaled(claims, name, scale_name, inputs)
            if name in claims.layers and not layer.startswith(marked_prefixes):
                claims.quirks["unmarked"].append(name)
            elif name in claims.layers and claims.stored[name].dtype != "F8_E4M3":
                claims.quirks["legacy_not_e4m3"].append(name)


def _repeats_scale(claims: TensorClaims, name: str, scale_name: str) -> bool:
    """Drop this scale and return True if the layer already has the same one as ``weight_scale``.

    A file that is meant for both old and new releases holds each scale under both names.
    """
    declared = claims.layers[name].tensors.get("weight_scale")
    legacy = claims.numbers(scale_name, claims.tensors[scale_name])
    if declared is None or legacy.tobytes() != declared.whole(claims.reader):
        return False
    del claims.tensors[scale_name]
    return True


class Legacy(Convention):
    """Writes the only form that old and new releases both read.

    It has E4M3 weights, one float32 scale per layer, and no declarations in the header.
    """

    name = "legacy"
    what_it_holds = "E4M3 with a scale per layer"

    def holds(self, format: Format) -> bool:
        return format == FORMATS["fp8"]

    def entry(self, name: str, layer: Weight) -> Entry:
        stem = name.removesuffix(".weight")
        scale = layer.inputs.scale
        extras = {f"{stem}.scale_input": scalar(scale)} if scale else {}
        return Entry(name, layer, {"weight": name, "weight_scale": f"{stem}.scale_weight"}, extras)

    def markers(self, layers: Layers) -> list[Entry]:
        """Return a marker for each model in the file, of size 2 if a layer needs full precision."""
        sizes: dict[str, int] = {}
        for name, layer in layers.items():
            marker = loader_prefix(name) + MARKER
            sizes[marker] = 2 if full_precision(layer) else sizes.get(marker, 0)
        tensors = {
            name: BytesTensor("F8_E4M3", (size,), bytes(size)) for name, size in sizes.items()
        }
        return [Entry(name, Stored.plain(name, t), {"weight": name}) for name, t in tensors.items()]

    def needed_release(self, layers: Layers) -> Release | None:
        return needed_for_legacy(layers)

    def notes(self, layers: Layers) -> list[Message]:
        cause = (
            "ComfyUI 0.3.64 and older cast the linear layers that were kept to FP8 as they load."
        )
        notes = [*matmul_notes(layers), Message(cause, is_note=True)] if layers else []
        if len({full_precision(layer) for layer in layers.values()}) > 1:
            cause = (
                "The legacy convention has one switch for FP8 matmul, so it is off in all layers."
            )
            notes.append(Message(cause, "The default {convention} has one for each layer."))
        return notes
