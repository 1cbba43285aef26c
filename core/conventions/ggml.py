"""GGUF declares each tensor's type in the container itself."""

from __future__ import annotations

import numpy as np

from ..containers.ggufs import GgmlTensor
from ..weights import Inputs
from .evidence import Evidence


def read(found: Evidence) -> None:
    for name, tensor in found.stored.copy().items():
        if isinstance(tensor, GgmlTensor):
            with found.attempt():
                del found.tensors[name]
                _check_decodable(found, name, tensor)
                found.claim(name, tensor.true_shape, tensor.format, {"weight": tensor}, Inputs())


def _check_decodable(found: Evidence, name: str, tensor: GgmlTensor) -> None:
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.format.type_name]
    try:
        gguf.dequantize(np.zeros((1, tensor.format.block_bytes), np.uint8), kind)
    except NotImplementedError:
        cause = f"it is {kind.name}, which the gguf package cannot decode."
        raise found.error(name, cause, "Update that package.") from None
