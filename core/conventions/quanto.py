"""optimum-quanto: ``L.weight._data`` in FP8 or INT8, and ``L.weight._scale`` per row."""

from __future__ import annotations

from ..weights import Inputs
from .evidence import Evidence, describe
from .scales import claim_scaled


def read(found: Evidence) -> None:
    for name, data_name in found.ending("._data"):
        if not name.endswith(".weight"):
            continue
        with found.attempt():
            layer, scale_name = name.removesuffix(".weight"), f"{name}._scale"
            found.tensors[name] = found.tensors.pop(data_name)
            scale = found.tensors.get(scale_name)
            if scale and scale.shape and set(scale.shape[1:]) - {1}:
                raise found.error(scale_name, f"it is {describe(scale)}, not one scale per row.")
            for activations in ("input_scale", "output_scale"):
                found.tensors.pop(f"{layer}.{activations}", None)
            claim_scaled(found, name, scale_name, Inputs())
