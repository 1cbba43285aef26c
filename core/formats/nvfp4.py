"""NVFP4: value = E2M1 code * (E4M3 scale of its 16 columns * float32 scale of the layer).

Two codes share a byte, with the even column in the high nibble. The block scales are swizzled.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.backend import Backend, Decoder, Neighbours, Scales
from ...kernels.numbers import E2M1, E4M3, Array, Loss, byte_table
from ..base.dtypes import Shape
from .base import Arrays, Format, LayerSettings, Matmul, Part, Support, bank_layout
from .scaled import scale_for
from .swizzle import TILE_ROWS, padded_shape, swizzle, unswizzle

GROUP = 16
_BLOCK = (1, GROUP)
_RANGE = E4M3.largest * E2M1.largest
_STEPS = (-2, -1, 1, 3, 4, 5, 6)
"""The offsets from the default scale code that a search tries.

The largest offsets map a block's amax to about 4, the second largest E2M1 value, instead of 6.
"""
_TABLE = byte_table(E2M1.values, "high_first")


@dataclass(frozen=True)
class Nvfp4(Format):
    per_expert: bool = False
    """Whether each expert of a bank has its own float32 scale. We write one for the whole bank."""
    id = "nvfp4"
    bits = input_bits = 4
    fallback = "fp8"
    support = Support((0, 8), Matmul.NVFP4)
    column_multiple = GROUP
    kernel_multiples = (16, 32)
    needs_amax = True
    best_by_default = True
    input_range = _RANGE

    @property
    def declaration(self) -> dict[str, Any]:
        return {"format": "nvfp4"}

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = shape[-2:]
        parts = {
            "weight": Part("U8", (rows, columns // 2)),
            "weight_scale": Part("F8_E4M3", padded_shape(rows, columns // GROUP), TILE_ROWS),
            "weight_scale_2": Part("F32", (), None),
        }
        return bank_layout(parts, shape, self.per_expert)

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        layer_scale, codes = parts["weight_scale_2"], parts["weight"]
        layer_scale[:] = scale_for(settings.amax or 0, _RANGE)
        scale_codes = np.empty((len(values), values.shape[1] // GROUP), np.uint8)
        if backend.fused and not settings.gptq:
            steps = _STEPS if settings.best else ()
            loss = backend.fused.fp4(values, layer_scale, steps, scale_codes, codes)
        else:
            resident = backend.resident(values)
            block_scales = backend.block_amax(resident, _BLOCK) / np.float32(E2M1.largest)
            whole = Scales(layer_scale, block_scales.shape)
            backend.encode(block_scales, whole, E4M3, "byte", scale_codes)
            if settings.best or settings.gptq:
                tried = Neighbours(scale_codes, E2M1.largest, _STEPS, E2M1)
                resident, scale_codes = settings.choose(resident, 0, layer_scale, tried, backend)
            scales = _scales(scale_codes, layer_scale)
            loss = backend.encode(resident, scales, E2M1, "high_first", codes)
        parts["weight_scale"][:] = swizzle(scale_codes)
        return loss

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        scale_codes = unswizzle(parts["weight_scale"], out.shape[0], out.shape[1] // GROUP)
        return backend.decode(
            parts["weight"], _scales(scale_codes, parts["weight_scale_2"]), _TABLE, out
        )


def _scales(scale_codes: Array, layer_scale: Array) -> Scales:
    with np.errstate(over="ignore"):
        return Scales((E4M3.values * layer_scale[0]).take(scale_codes), _BLOCK)
