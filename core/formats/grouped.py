"""W4A8 and W6A8: short codes that expand to the INT8 codes of the rotated weight.

A code u stands for v = codebook[u], or without a codebook for u - 2^(bits-1). With r the scale of
its group of columns and c that of its row, the rotated value is clamp(round(v * r), +-127) * c.
A row holds the low 4 bits of its codes, two a byte, and then for W6A8 the top 2 bits, four a byte;
the first column is in the lowest bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.backend import Backend, Scales
from ...kernels.numbers import E4M3, INT8, Array, Loss, byte_table
from ..tensors import Shape
from .base import Arrays, Format, Part
from .rotation import USUAL_ROTATION, decode_rotated


@dataclass(frozen=True)
class Grouped(Format):
    bits: int = 4
    codebook: bool = False
    rotation: int = USUAL_ROTATION
    group: int = 16
    scale_dtype: str = "F8_E4M3"

    @property
    def name(self) -> str:
        return f"w{self.bits}a8"

    @property
    def declaration(self) -> dict[str, Any]:
        label = "asym_w4a8_int8" if self.bits == 4 else "w6a8_int8"
        return {"format": label, "group_size": self.group, "convrot_groupsize": self.rotation}

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = shape
        return {
            "weight": Part("I8", (rows, columns * self.bits // 8)),
            "weight_s_rel": Part(self.scale_dtype, (rows, columns // self.group)),
            "weight_s_channel": Part("F32", (rows,)),
        } | ({"weight_codebook": Part("F32", (16,), None)} if self.codebook else {})

    def decode(self, parts: Arrays, out: Array, backend: Backend) -> Loss:
        codes, relative = parts["weight"].view(np.uint8), parts["weight_s_rel"]
        relative = relative if self.scale_dtype == "F32" else E4M3.values.take(relative)
        if self.bits == 4:
            levels = parts["weight_codebook"][0] if self.codebook else _uniform(4)
            table = byte_table(levels, "low_first")
        else:
            codes, table = _unpack_six(codes), byte_table(np.resize(_uniform(6), 256))
        expanded, integers = np.empty(out.shape, np.float32), np.empty(out.shape, np.uint8)
        if not backend.decode(codes, Scales(relative, (1, self.group)), table, expanded).finite:
            return backend.cast(expanded, out)  # Rounding to integers would hide a NaN.
        one = Scales(np.ones((1, 1), np.float32), (out.shape[0], out.shape[1]))
        backend.encode(expanded, one, INT8, "byte", integers)
        rows = Scales(parts["weight_s_channel"], (1, out.shape[1]))
        return decode_rotated(integers, rows, byte_table(INT8.values), self.rotation, out, backend)


def _uniform(bits: int) -> Array:
    return np.arange(-(1 << (bits - 1)), 1 << (bits - 1), dtype=np.float32)


def _unpack_six(packed: Array) -> Array:
    # In words: each pair of low bytes and each top byte spreads over four codes.
    split = packed.shape[1] * 2 // 3
    low: Array = np.ascontiguousarray(packed[:, :split]).view(np.uint16).astype(np.uint32)
    top: Array = packed[:, split:].astype(np.uint32)
    low = (low | low << 8) & 0x00FF00FF
    top = (top | top << 12) & 0x000F000F
    return ((low | low << 4) & 0x0F0F0F0F | (top << 4 | top << 10) & 0x30303030).view(np.uint8)
