"""GGUF's convention: the file's header gives each tensor's type."""

from __future__ import annotations

import numpy as np

from ..containers.gguf import GgmlTensor
from ..formats.ggml import Ggml
from ..model.weights import Inputs
from .claims import TensorClaims


def read(claims: TensorClaims) -> None:
    for name, tensor in claims.stored.copy().items():
        if isinstance(tensor, GgmlTensor):
            with claims.attempt():
                del claims.tensors[name]
                _check_decodable(claims, name, tensor)
                format = Ggml(tensor.type_name, tensor.block_values, tensor.block_bytes)
                claims.claim(name, tensor.true_shape, format, {"weight": tensor}, Inputs())


def _check_decodable(claims: TensorClaims, name: str, tensor: GgmlTensor) -> None:
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.type_name]
    try:
        gguf.dequantize(np.zeros((1, tensor.block_bytes), np.uint8), kind)
    except NotImplementedError:
        cause = f"it is {kind.name}, which the gguf package cannot decode."
        raise claims.error(name, cause, "Update that package.") from None
