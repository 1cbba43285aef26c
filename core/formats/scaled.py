"""One byte a weight, times a float32 scale per tensor, per row or per block.

value = code * scale, and scale = largest magnitude / largest code.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...kernels.backend import Backend, Scales
from ...kernels.numbers import E4M3, E5M2, Array, Block, Loss, byte_table, grid_shape
from ..dtypes import FP8_VALUES
from ..tensors import Shape
from .base import Arrays, Format, Part, matrix_shape

WHOLE = 0
"""As a side of a block: all the rows, or all the columns."""
PER_TENSOR, PER_ROW = (WHOLE, WHOLE), (1, WHOLE)

_ELEMENTS = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
_NAMES = {"F8_E4M3": "fp8", "F8_E5M2": "fp8-e5m2"}


def scale_for(amax: float | Array, largest: float) -> Array:
    """amax / largest in float32, and never zero: the loader would divide by it."""
    amax = np.asarray(amax, np.float32)
    scale = np.maximum(amax / np.float32(largest), np.finfo(np.float32).tiny)
    return np.where(amax == 0, np.float32(1), scale)


@dataclass(frozen=True)
class Scaled(Format):
    dtype: str
    block: Block = PER_TENSOR

    @property
    def name(self) -> str:
        base = _NAMES.get(self.dtype, self.dtype.lower())
        rows, columns = (side or "all" for side in self.block)
        grain = {PER_TENSOR: "", PER_ROW: " per row"}.get(self.block, f" per {rows}x{columns}")
        return base + grain

    @property
    def needs_amax(self) -> bool:  # type: ignore[override]
        return self.block == PER_TENSOR

    @property
    def input_range(self) -> float | None:  # type: ignore[override]
        return _ELEMENTS[self.dtype].largest if self.dtype in _ELEMENTS else None

    def layout(self, shape: Shape) -> dict[str, Part]:
        matrix = matrix_shape(shape)
        grid = () if self.block == PER_TENSOR else grid_shape(matrix, self._block(matrix))
        scale = Part("F32", grid, self.block[0] or None)
        return {"weight": Part(self.dtype, shape), "weight_scale": scale}

    def encode(self, values: Array, amax: float, parts: Arrays, backend: Backend) -> Loss:
        element, block = _ELEMENTS[self.dtype], self._block(values.shape)
        resident, grid = backend.resident(values), parts["weight_scale"]
        peaks = amax if self.needs_amax else backend.peaks(resident, block)
        grid[:] = scale_for(peaks, element.largest)
        return backend.encode(resident, Scales(grid, block), element, "byte", parts["weight"])

    def decode(self, parts: Arrays, out: Array, backend: Backend) -> Loss:
        scales = Scales(parts["weight_scale"], self._block(out.shape))
        return backend.decode(parts["weight"], scales, byte_table(FP8_VALUES[self.dtype]), out)

    def _block(self, matrix: Shape) -> Block:
        return self.block[0] or matrix[0] or 1, self.block[1] or matrix[1] or 1
