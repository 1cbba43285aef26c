"""The numba backend: allocates, and hands arrays to the compiled loops."""

from __future__ import annotations

import os

import numpy as np

from ..backend import Backend, Scales, Values
from ..numbers import Array, Block, Element, Integer, Loss, Packing, grid_shape
from . import loops

_MOST_THREADS = 16
"""More would add memory and no speed: the disk is the limit long before."""


class NumbaBackend(Backend):
    name = "numba"

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.threads = min(cores or 1, _MOST_THREADS)

    def peaks(self, values: Values, block: Block) -> Array:
        grid = np.zeros(grid_shape(values.shape, block), np.float32)
        loops.peaks(_typed(values), block, grid.view(np.int32))
        return grid

    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        constants = (
            np.int32(23 - element.mantissa_bits),
            np.int32(element.smallest_normal_bits),
            np.float32(element.largest),
            np.uint8(1 << (element.bits - 1)),
            (4, 0) if packing == "high_first" else (0, 4),
        )
        mask = np.uint8(2**element.bits - 1) if isinstance(element, Integer) else None
        scratch = np.empty(values.shape[1], np.float32), np.empty(values.shape[1], np.uint8)
        grid = scales.grid, scales.block
        return Loss(*loops.encode(_typed(values), grid, constants, mask, scratch, out))

    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        words = table.view(f"u{4 * table.shape[1]}").ravel()
        scratch = np.empty((2, out.shape[1]), np.float32)
        return Loss(*loops.decode(codes, (scales.grid, scales.block), words, scratch, _typed(out)))

    def rotate(self, values: Values, group: int) -> Array:
        out, scratch = np.empty(values.shape, np.float32), np.empty(values.shape[1], np.float32)
        loops.rotate(_typed(values), group.bit_length() // 2, scratch, out)
        return out

    def cast(self, values: Values, out: Array) -> Loss:
        return Loss(*loops.cast(_typed(values).ravel(), _typed(out).ravel()))

    def distance(self, reference: Array, other: Array) -> Loss:
        return Loss(*loops.distance(reference.ravel(), other.ravel()))


def _typed(values: Array) -> Array:
    return values.view(np.int16) if values.dtype == np.float16 else values
