"""Formats that are only read, because ComfyUI's stock loaders have nothing like them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...kernels.backend import Backend, Scales
from ...kernels.numbers import Array, Loss, Packing, byte_table
from ..tensors import Shape
from .base import Arrays, Format, Part, matrix_shape


@dataclass(frozen=True)
class Nibbles(Format):
    """Two codes a byte, each one of 16 levels, times a float32 scale per group of columns."""

    label: str
    levels: tuple[float, ...]
    packing: Packing
    group: int
    bits = 4

    @property
    def name(self) -> str:
        return self.label

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = matrix_shape(shape)
        scale = Part("F32", (rows, -(-columns // self.group)))
        return {"weight": Part("U8", (rows, columns // 2)), "weight_scale": scale}

    def decode(self, parts: Arrays, out: Array, backend: Backend) -> Loss:
        table = byte_table(np.array(self.levels, np.float32), self.packing)
        scales = Scales(parts["weight_scale"], (1, self.group))
        return backend.decode(parts["weight"], scales, table, out)


@dataclass(frozen=True)
class Ggml(Format):
    """GGUF's blocks, which run on from row to row. The ``gguf`` package decodes them."""

    type_name: str
    block_values: int
    block_bytes: int

    @property
    def name(self) -> str:
        return f"gguf {self.type_name}"

    def layout(self, shape: Shape) -> dict[str, Part]:
        stripe = self.block_values // math.gcd(matrix_shape(shape)[1], self.block_values)
        blocks = math.prod(shape) // self.block_values
        return {"weight": Part("U8", (blocks, self.block_bytes), stripe)}

    def decode(self, parts: Arrays, out: Array, backend: Backend) -> Loss:
        import gguf

        with np.errstate(all="ignore"):
            values = gguf.dequantize(parts["weight"], gguf.GGMLQuantizationType[self.type_name])
        return backend.cast(np.ascontiguousarray(values, np.float32).reshape(out.shape), out)
