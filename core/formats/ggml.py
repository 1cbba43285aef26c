"""GGUF's block formats, as they are read."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...kernels.backend import Decoder
from ...kernels.numbers import Array, Loss
from ..base.dtypes import Shape
from .base import Arrays, Format, Part, matrix_shape


@dataclass(frozen=True)
class Ggml(Format):
    """A GGML type, decoded by the ``gguf`` package. A block may continue into the next row."""

    type_name: str
    block_values: int
    block_bytes: int

    @property
    def id(self) -> str:
        return self.type_name.lower()

    @property
    def name(self) -> str:
        return f"gguf {self.type_name}"

    def layout(self, shape: Shape) -> dict[str, Part]:
        stripe = self.block_values // math.gcd(matrix_shape(shape)[1], self.block_values)
        blocks = math.prod(shape) // self.block_values
        return {"weight": Part("U8", (blocks, self.block_bytes), stripe)}

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        import gguf

        with np.errstate(all="ignore"):
            values = gguf.dequantize(parts["weight"], gguf.GGMLQuantizationType[self.type_name])
        return backend.cast(np.ascontiguousarray(values, np.float32).reshape(out.shape), out)
