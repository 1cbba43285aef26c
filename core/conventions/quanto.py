"""optimum-quanto: ``L.weight._data`` in FP8 or INT8, and ``L.weight._scale`` per row."""

from __future__ import annotations

from ..weights.weights import Inputs
from .claims import TensorClaims, describe
from .scales import claim_scaled


def read(claims: TensorClaims) -> None:
    for name, data_name in claims.ending("._data"):
        if not name.endswith(".weight"):
            continue
        with claims.attempt():
            layer = name.removesuffix(".weight")
            scale_name = f"{name}._scale"
            claims.tensors[name] = claims.tensors.pop(data_name)
            scale = claims.tensors.get(scale_name)
            if scale and any(side != 1 for side in scale.shape[1:]):
                raise claims.error(scale_name, f"it is {describe(scale)}, not one scale per row.")
            for activations in ("input_scale", "output_scale"):
                claims.tensors.pop(f"{layer}.{activations}", None)
            claim_scaled(claims, name, scale_name, Inputs())
