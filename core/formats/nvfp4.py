"""NVFP4: value = E2M1 code * (E4M3 scale of its 16 columns * float32 scale of the layer).

Two codes share a byte, the even column in the high half. The block scales are swizzled.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.backend import Backend, Candidates, Scales
from ...kernels.numbers import E2M1, E4M3, Array, Loss, byte_table
from ..base.dtypes import Shape
from .base import Arrays, Format, LayerSettings, Matmul, Part, Support, matrix_shape
from .scale_search import neighbours
from .scaled import scale_for
from .swizzle import TILE_ROWS, padded_shape, swizzle, unswizzle

GROUP = 16
_BLOCK = (1, GROUP)
_RANGE = E4M3.largest * E2M1.largest
_STEPS = (-2, -1, 1, 2, 3, 4, 5, 6)
"""Up to where a block's largest value meets the code for 4, and not that for 6."""
_TABLE = byte_table(E2M1.values, "high_first")


@dataclass(frozen=True)
class Nvfp4(Format):
    id = "nvfp4"
    bits = input_bits = 4
    fallback = "fp8"
    support = Support((0, 8), Matmul.NVFP4)
    column_multiple, kernel_multiples = GROUP, (16, 32)
    needs_amax = best_by_default = True
    input_range = _RANGE

    @property
    def declaration(self) -> dict[str, Any]:
        return {"format": "nvfp4"}

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = matrix_shape(shape)
        return {
            "weight": Part("U8", (*shape[:-1], columns // 2)),
            "weight_scale": Part("F8_E4M3", padded_shape(rows, columns // GROUP), TILE_ROWS),
            "weight_scale_2": Part("F32", (), None),
        }

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        layer_scale, resident = parts["weight_scale_2"], backend.resident(values)
        layer_scale[:] = scale_for(settings.amax or 0, _RANGE)
        wanted = backend.block_amax(resident, _BLOCK) / np.float32(E2M1.largest)
        codes = np.empty(wanted.shape, np.uint8)
        backend.encode(wanted, Scales(layer_scale, wanted.shape), E4M3, "byte", codes)
        if settings.best or settings.gptq:
            tried = Candidates(neighbours(codes, _STEPS), E4M3.values, E2M1)
            resident, codes = settings.choose(resident, 0, layer_scale, tried, backend)
        parts["weight_scale"][:] = swizzle(codes)
        scales = _scales(codes, layer_scale)
        return backend.encode(resident, scales, E2M1, "high_first", parts["weight"])

    def decode(self, parts: Arrays, out: Array, backend: Backend) -> Loss:
        codes = unswizzle(parts["weight_scale"], out.shape[0], out.shape[1] // GROUP)
        return backend.decode(parts["weight"], _scales(codes, parts["weight_scale_2"]), _TABLE, out)


def _scales(codes: Array, layer_scale: Array) -> Scales:
    with np.errstate(over="ignore"):
        return Scales((E4M3.values * layer_scale[0]).take(codes), _BLOCK)
