"""The 4-bit formats of other tools. They are read but not written: ComfyUI loads none of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...kernels.backend import Decoder, Scales
from ...kernels.numbers import Array, Loss, Packing, byte_table
from ..base.dtypes import Shape
from .base import Arrays, Format, Part, matrix_shape


@dataclass(frozen=True)
class Nibbles(Format):
    """Two codes per byte. A value is ``levels[code]`` times the float32 scale of its group."""

    label: str
    levels: tuple[float, ...]
    packing: Packing
    group: int
    bits = 4

    @property
    def id(self) -> str:
        return self.label

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = matrix_shape(shape)
        scale = Part("F32", (rows, -(-columns // self.group)))
        return {"weight": Part("U8", (rows, columns // 2)), "weight_scale": scale}

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        table = byte_table(np.array(self.levels, np.float32), self.packing)
        scales = Scales(parts["weight_scale"], (1, self.group))
        return backend.decode(parts["weight"], scales, table, out)
