"""MXFP8: value = E4M3 code * 2^(b - 127), with one byte b per 32 columns. The b are swizzled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.backend import Backend, Candidates, Decoder, Scales
from ...kernels.numbers import E4M3, Array, Loss
from ..base.dtypes import BYTE_VALUES, Shape
from .base import Arrays, Format, LayerSettings, Matmul, Part, Support, matrix_shape
from .swizzle import TILE_ROWS, padded_shape, swizzle, unswizzle

GROUP = 32
_BLOCK = (1, GROUP)
_POWERS = np.where(np.arange(256) > 0, BYTE_VALUES["F8_E8M0"], np.float32(0))
"""The scale that each byte b stands for, as comfy-kitchen reads it: 0 for b = 0."""
_ONE = np.ones((1, 1), np.float32)


@dataclass(frozen=True)
class Mxfp8(Format):
    id = "mxfp8"
    fallback = "fp8"
    support = Support((0, 18), Matmul.MXFP8)
    column_multiple = GROUP
    kernel_multiples = (32, 32)

    @property
    def declaration(self) -> dict[str, Any]:
        return {"format": "mxfp8"}

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = matrix_shape(shape)
        scale = Part("U8", padded_shape(rows, columns // GROUP), TILE_ROWS)
        return {"weight": Part("F8_E4M3", shape), "weight_scale": scale}

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        resident = backend.resident(values)
        # Find the smallest b with amax <= 448 * 2^(b - 127). As 448 is 1.75 * 2^8, the addition
        # makes a mantissa above 1.75 carry into the exponent.
        amax = backend.block_amax(resident, _BLOCK)
        carried = (amax.view(np.uint32) + 0x1FFFFF) >> 23
        # comfy-kitchen reads b = 0 as a scale of zero, so only blocks of zeros get that.
        exponents = (np.maximum(carried, 9) - 8).astype(np.uint8) * (amax != 0)
        # Without a calibration there is no search: FP8 has the same error at any scale that fits.
        if settings.gptq:
            tried = Candidates(np.stack([exponents, np.maximum(exponents, 2) - 1]), _POWERS, E4M3)
            resident, exponents = settings.gptq.round(resident, 0, _ONE, tried, backend)
        parts["weight_scale"][:] = swizzle(exponents)
        return backend.encode(resident, _scales(exponents), E4M3, "byte", parts["weight"])

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        exponents = unswizzle(parts["weight_scale"], out.shape[0], out.shape[1] // GROUP)
        return backend.decode_elements(parts["weight"], _scales(exponents), E4M3, out)


def _scales(exponents: Array) -> Scales:
    return Scales(BYTE_VALUES["F8_E8M0"].take(exponents), _BLOCK)
