"""ComfyUI's earlier convention: ``L.scale_weight``, and a marker tensor ``scaled_fp8``.

A marker of two elements turns FP8 matmul off. The weight's own dtype says which FP8 it is.
"""

from __future__ import annotations

import math

from ..weights import Inputs
from .evidence import Evidence
from .scales import claim_scaled

MARKER = "scaled_fp8"


def read(found: Evidence) -> None:
    markers = {
        prefix: math.prod(found.tensors.pop(name).shape)
        for prefix, name in found.ending(MARKER)
        if prefix == "" or prefix.endswith(".")
    }
    full_precision = tuple(prefix for prefix, count in markers.items() if count == 2)
    for layer, scale_name in found.ending(".scale_weight"):
        with found.attempt():
            native = False if layer.startswith(full_precision) else None
            inputs = Inputs(found.take_input_scale(f"{layer}.scale_input"), native)
            name = layer if layer in found.stored else f"{layer}.weight"
            claim_scaled(found, name, scale_name, inputs)
