"""The format of a tensor that is not quantized: it stores its values, and has no scale."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...kernels.backend import Decoder, Scales
from ...kernels.numbers import Array, Loss, byte_table
from ..base.dtypes import BYTE_VALUES, COMPUTE, FP8_VALUES, Shape
from .base import Arrays, Format, Part

_NAMES = {dtype: name for name, dtype in COMPUTE.items()}


@dataclass(frozen=True)
class Plain(Format):
    dtype: str
    quantized = False

    @property
    def id(self) -> str:
        return _NAMES.get(self.dtype, self.dtype.lower())

    @property
    def variant(self) -> str:
        return "(no scale)" if self.dtype in FP8_VALUES else ""

    def layout(self, shape: Shape) -> dict[str, Part]:
        return {"weight": Part(self.dtype, shape)}

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        stored = parts["weight"]
        if self.dtype in BYTE_VALUES:
            one = Scales(np.ones((1, 1), np.float32), (out.shape[0], out.shape[1]))
            return backend.decode(stored, one, byte_table(BYTE_VALUES[self.dtype]), out)
        with np.errstate(over="ignore"):
            return backend.cast(stored if self.dtype in _NAMES else stored.astype("f4"), out)
