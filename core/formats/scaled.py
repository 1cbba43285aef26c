"""FP8 and INT8: one byte per value, and a float32 scale per tensor, per row or per block.

value = code * scale, where scale = amax / the largest code.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...kernels.backend import Backend, Decoder, Scales
from ...kernels.fused import RowCoding
from ...kernels.numbers import (
    E4M3,
    E5M2,
    INT8,
    SMALLEST_SCALE,
    Array,
    Block,
    Element,
    Loss,
    byte_table,
    grid_shape,
)
from ..base.dtypes import CODE_VALUES, Shape
from .base import (
    Arrays,
    Format,
    LayerSettings,
    Matmul,
    Part,
    Support,
    bank_layout,
    is_bank,
    matrix_shape,
)
from .gptq import row_candidates
from .rotation import decode_rotated, rotated, rotation_for
from .scale_search import clipped_rows

WHOLE = 0
"""A block height or width of this value means all the rows, or all the columns."""
PER_TENSOR, PER_ROW = (WHOLE, WHOLE), (1, WHOLE)

_ELEMENTS: dict[str, Element] = {"F8_E4M3": E4M3, "F8_E5M2": E5M2, "I8": INT8}
_NAMES = {"F8_E4M3": "fp8", "F8_E5M2": "fp8-e5m2", "I8": "int8"}
_CLIPPING = (0.99, 0.98, 0.97, 0.955, 0.94, 0.92, 0.9)
_LABELS = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def scale_for(amax: float | Array, largest: float) -> Array:
    """Return amax / largest in float32. The result is never zero, since loaders divide by it."""
    if isinstance(amax, float):  # numpy's array functions are slow for one number.
        one = np.float32(amax)
        return np.array(max(one / np.float32(largest), SMALLEST_SCALE) if one else 1, np.float32)
    amax = np.asarray(amax, np.float32)
    scale = np.maximum(amax / np.float32(largest), SMALLEST_SCALE)
    return np.where(amax == 0, np.float32(1), scale)


@dataclass(frozen=True)
class Scaled(Format):
    dtype: str
    block: Block = PER_TENSOR
    rotation: int = 0
    """How many columns are rotated together before encoding, or 0 for no rotation."""
    per_expert: bool = False
    """Whether each block is one expert of a bank, which is a form that ComfyUI loads."""

    @property
    def id(self) -> str:
        base = _NAMES.get(self.dtype, self.dtype.lower())
        return f"{base}-convrot" if self.rotation else base

    @property
    def variant(self) -> str:
        if self.per_expert or self.block == (PER_ROW if self.dtype == "I8" else PER_TENSOR):
            return ""
        if self.block == PER_TENSOR:
            return "per tensor"
        if self.block == PER_ROW:
            return "per row"
        rows, columns = ("all" if side == WHOLE else side for side in self.block)
        return f"per {rows}x{columns}"

    @property
    def declaration(self) -> dict[str, Any] | None:
        if self.dtype == "I8" and self.block in (PER_TENSOR, PER_ROW):
            options = {"convrot": True, "convrot_groupsize": self.rotation}
            return {"format": "int8_tensorwise"} | (options if self.rotation else {})
        declarable = self.dtype in _LABELS and (self.block == PER_TENSOR or self.per_expert)
        return {"format": _LABELS[self.dtype]} if declarable else None

    @property
    def support(self) -> Support:
        if self.dtype == "I8":
            return Support((0, 27), Matmul.INT8)
        return Support((0, 3, 68), Matmul.FP8 if self.dtype == "F8_E4M3" else None)

    @property
    def fallback(self) -> str | None:
        return "int8" if self.rotation else None

    @property
    def needs_amax(self) -> bool:
        return self.block == PER_TENSOR

    @property
    def can_use_calibration(self) -> bool:
        return self.block in (PER_TENSOR, PER_ROW)

    @property
    def input_range(self) -> float | None:
        return _ELEMENTS[self.dtype].largest if self.dtype in _LABELS else None

    @property
    def column_multiple(self) -> int:
        return 16 if self.rotation else 1

    @property
    def kernel_multiples(self) -> tuple[int, int]:
        return (4, 4) if self.dtype == "I8" else (1, 1)

    def for_width(self, columns: int) -> Format:
        return replace(self, rotation=rotation_for(columns)) if self.rotation else self

    def layout(self, shape: Shape) -> dict[str, Part]:
        if is_bank(shape) and (self.per_expert or (self.dtype, self.block) == ("I8", PER_ROW)):
            scale = Part("F32", (), None) if self.per_expert else Part("F32", (shape[1], 1))
            parts = {"weight": Part(self.dtype, shape[1:]), "weight_scale": scale}
            return bank_layout(parts, shape, self.per_expert)
        matrix = matrix_shape(shape)
        grid: Shape = () if self.block == PER_TENSOR else grid_shape(matrix, self._block(matrix))
        if len(shape) > 2 and self.block[1] and not shape[-2] % self.block[0]:
            grid = (*shape[:-2], shape[-2] // self.block[0], grid[1])
        scale = Part("F32", grid, self.block[0] or None)
        return {"weight": Part(self.dtype, shape), "weight_scale": scale}

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        element, block = _ELEMENTS[self.dtype], self._block(values.shape)
        grid, codes = parts["weight_scale"], parts["weight"].view(np.uint8)
        if backend.fused and not settings.gptq and (element, self.block) == (INT8, PER_ROW):
            coding = RowCoding(INT8, "byte", self.rotation, _CLIPPING if settings.best else ())
            return backend.fused.rows(values, coding, grid, codes)
        resident = rotated(values, self.rotation, backend)
        amax = backend.block_amax(resident, block) if settings.amax is None else settings.amax
        grid[:] = scale_for(amax, element.largest)
        # With a calibration, rows are not clipped: large weights tend to multiply large inputs.
        if settings.gptq:
            if settings.gptq.compensate:
                candidates = row_candidates(len(values), element)
                resident, _ = settings.gptq.round(
                    resident, self.rotation, grid, candidates, backend
                )
        elif settings.best and self.dtype == "I8":  # FP8 has the same error at any scale.
            grid[:] = clipped_rows(resident, grid, INT8, _CLIPPING, backend)
        return backend.encode(resident, Scales(grid, block), element, "byte", codes)

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        scales = Scales(parts["weight_scale"], self._block(out.shape))
        codes = parts["weight"].view(np.uint8)
        if backend.fused and self.rotation and (self.dtype, self.block) == ("I8", PER_ROW):
            return backend.fused.unrotate(codes, scales.grid, self.rotation, out)
        if self.dtype in _ELEMENTS:
            decode = partial(backend.decode_elements, codes, scales, _ELEMENTS[self.dtype])
        else:
            decode = partial(backend.decode, codes, scales, byte_table(CODE_VALUES[self.dtype]))
        return decode_rotated(decode, self.rotation, out, backend)

    def _block(self, matrix: Shape) -> Block:
        """Return the block size for a matrix, with ``WHOLE`` replaced by its height or width."""
        return self.block[0] or matrix[0] or 1, self.block[1] or matrix[1] or 1
