"""W4A4: the rotated weight as integers from -7 to 7, times a float32 scale per row.

Two codes share a byte, with the even column in the low nibble.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...kernels.backend import Backend, Decoder, Scales
from ...kernels.fused import RowCoding
from ...kernels.numbers import INT4, Array, Loss, byte_table
from ..base.dtypes import Shape
from .base import Arrays, Format, LayerSettings, Matmul, Part, Support
from .gptq import row_candidates
from .rotation import USUAL_ROTATION, decode_rotated, rotation_for
from .scale_search import clipped_rows
from .scaled import scale_for

_CLIPPING = (0.9, 0.8, 0.73, 0.67, 0.62, 0.57, 0.52)
_TABLE = byte_table(INT4.values, "low_first")


@dataclass(frozen=True)
class W4a4(Format):
    rotation: int = USUAL_ROTATION
    linear_dtype: str = "int4"
    """The type that ComfyUI rounds the layer's input to: ``int4`` or ``int8``."""
    id = "w4a4"
    bits = 4
    fallback = "int8-convrot"
    support = Support((0, 28), Matmul.INT4)
    column_multiple = 64
    kernel_multiples = (4, 64)
    best_by_default = True

    @property
    def input_bits(self) -> int:
        return 4 if self.linear_dtype == "int4" else 8

    @property
    def declaration(self) -> dict[str, Any]:
        declared = {"format": "convrot_w4a4", "convrot_groupsize": self.rotation}
        if self.linear_dtype != "int4":
            declared["linear_dtype"] = self.linear_dtype
        return declared

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = shape
        return {"weight": Part("I8", (rows, columns // 2)), "weight_scale": Part("F32", (rows,))}

    def for_width(self, columns: int) -> Format:
        return replace(self, rotation=rotation_for(columns))

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        grid, codes = parts["weight_scale"], parts["weight"].view(np.uint8)
        if backend.fused and not settings.gptq:
            coding = RowCoding(INT4, "low_first", self.rotation, _CLIPPING if settings.best else ())
            return backend.fused.rows(values, coding, grid, codes)
        resident = backend.rotate(values, self.rotation)
        block = (1, values.shape[1])
        grid[:] = scale_for(backend.block_amax(resident, block), INT4.largest)
        # The search ignores the Hessian, since rotation makes all columns about equally important.
        if settings.best or settings.gptq:
            grid[:] = clipped_rows(resident, grid, INT4, _CLIPPING, backend)
        if settings.gptq and settings.gptq.compensate:
            candidates = row_candidates(len(values), INT4)
            resident, _ = settings.gptq.round(resident, self.rotation, grid, candidates, backend)
        return backend.encode(resident, Scales(grid, block), INT4, "low_first", codes)

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        codes = parts["weight"].view(np.uint8)
        scales = Scales(parts["weight_scale"], (1, out.shape[1]))
        decode = partial(backend.decode, codes, scales, _TABLE)
        return decode_rotated(decode, self.rotation, out, backend)
