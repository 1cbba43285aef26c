"""ComfyUI's earlier convention: ``L.scale_weight``, and a marker tensor ``scaled_fp8``.

A marker of two elements turns FP8 matmul off. The weight's own dtype says which FP8 it is.
musubi-tuner uses the same names, with no marker, for scales per row or per 64 columns.
"""

from __future__ import annotations

import math

from .. import architectures
from ..formats import FORMATS
from ..loader import full_precision
from ..messages import Message
from ..tensors import BytesTensor, scalar
from ..weights import Encoded, Inputs, Stored, Weight, unquantized
from .comfy import HEADER_KEY
from .evidence import Evidence
from .scales import claim_scaled
from .writer import Entry, Writer, matmul_notes

MARKER = "scaled_fp8"


def read(found: Evidence) -> None:
    markers = {
        prefix: math.prod(found.tensors.pop(name).shape)
        for prefix, name in found.ending(MARKER)
        if prefix == "" or prefix.endswith(".")
    }
    slow = tuple(prefix for prefix, count in markers.items() if count == 2)
    # With declarations in the header, ComfyUI looks for no marker.
    marked = () if HEADER_KEY in found.container.members[0].metadata else tuple(markers)
    for layer, scale_name in found.ending(".scale_weight"):
        with found.attempt():
            native = False if layer.startswith(slow) else None
            inputs = Inputs(found.take_input_scale(f"{layer}.scale_input"), native)
            name = layer if layer in found.stored else f"{layer}.weight"
            if name in found.layers and _repeats_scale(found, name, scale_name):
                continue
            claim_scaled(found, name, scale_name, inputs)
            if name in found.layers and not layer.startswith(marked):
                found.oddities["unmarked"].append(name)
            elif name in found.layers and found.stored[name].dtype != "F8_E4M3":
                found.oddities["legacy_not_e4m3"].append(name)


def _repeats_scale(found: Evidence, name: str, scale_name: str) -> bool:
    """A file for old and new releases alike holds each scale under both names."""
    declared = found.layers[name].tensors.get("weight_scale")
    ours = found.numbers(scale_name, found.tensors[scale_name])
    if declared is None or ours.tobytes() != declared.whole(found.reader):
        return False
    del found.tensors[scale_name]
    return True


class LegacyWriter(Writer):
    """The one form that old and new releases read alike: E4M3, float32 scalars, no header."""

    name = "legacy"

    def adapted(self, name: str, weight: Weight) -> Weight:
        at_risk = (
            self.target == "comfy" and weight.format.quantized and architectures.is_table(name)
        )
        if not (at_risk and isinstance(weight, Encoded)):
            return weight
        self.reasons[name] = "old releases ignore an embedding's scale"
        return unquantized(weight.source, self.base_dtype)

    def entries(self) -> list[Entry]:
        slow: dict[str, bool] = {}
        for name, layer in self.layers.items():
            prefix = architectures.loader_prefix(name)
            slow[prefix] = slow.get(prefix, False) or full_precision(layer)
        markers = {
            prefix + MARKER: BytesTensor("F8_E4M3", (2 * off,), bytes(2 * off))
            for prefix, off in slow.items()
        }
        marking = [
            Entry(n, Stored.plain(n, marker), {"weight": n}) for n, marker in markers.items()
        ]
        return super().entries() + marking

    def entry(self, name: str, layer: Weight) -> Entry:
        if layer.format != FORMATS["fp8"]:
            raise self.cannot_hold(name, f"{layer.format.name}: only E4M3 with a scale per layer")
        stem, scale = name.removesuffix(".weight"), layer.inputs.scale
        extras = {f"{stem}.scale_input": scalar(scale)} if scale else {}
        return Entry(name, layer, {"weight": name, "weight_scale": f"{stem}.scale_weight"}, extras)

    def notes(self) -> list[Message]:
        cause = (
            "ComfyUI 0.3.64 and older cast the linear layers that were kept to FP8 as they load."
        )
        return [*matmul_notes(self.layers), Message(cause, advice=True)] if self.layers else []
