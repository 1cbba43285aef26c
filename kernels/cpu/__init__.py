"""The numba backend: allocates, and hands arrays to the compiled loops."""

from __future__ import annotations

import os

import numpy as np

from ..backend import Backend, Candidates, Feedback, Levels, Scales, Values
from ..numbers import Array, Block, Element, Integer, Loss, Packing, grid_shape
from . import loops, searches
from .vectors import PADDING

_MOST_THREADS = 16
"""More would add memory and no speed: the disk is the limit long before."""


class NumbaBackend(Backend):
    name = "numba"

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.threads = min(cores or 1, _MOST_THREADS)

    def peaks(self, values: Values, block: Block) -> Array:
        grid = np.zeros(grid_shape(values.shape, block), np.float32)
        loops.peaks(_typed(values), block, _row(values, np.int32), grid.view(np.int32))
        return grid

    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        mask = np.uint8(2**element.bits - 1) if isinstance(element, Integer) else None
        spread, pairs = np.empty(values.shape[1], np.float32), np.empty(out.shape[1], np.uint16)
        scratch = spread, pairs.view(np.uint8), packing == "high_first"
        grid = scales.grid, scales.block
        return Loss(*loops.encode(_typed(values), grid, _constants(element), mask, scratch, out))

    def errors(self, values: Values, scales: Scales, element: Element) -> Array:
        out = np.empty_like(scales.grid)
        loops.errors(_typed(values), scales.grid, _constants(element), out)
        return out

    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        tables = levels.row_scales, levels.picks, levels.table.ravel()
        scratch = _row(values, np.int32), _row(values, np.int16)
        return Loss(*loops.levels(_typed(values), tables, scratch, out))

    def search(self, values: Values, row_scales: Array, candidates: Candidates) -> Array:
        picks, (scales, table) = candidates.picks[0].copy(), _lookups(candidates)
        groups = picks.shape[1]
        scratch = (
            np.empty((count, groups), np.float32) for count in (values.shape[1] // groups, 4)
        )
        rule = np.resize(row_scales, len(values)), scales, _constants(candidates.element)
        searches.search(_typed(values), candidates.picks, rule, table, tuple(scratch), picks)
        return picks

    def round_in_turn(self, columns: Array, feedback: Feedback, candidates: Candidates) -> Array:
        picks, (scales, table) = candidates.picks[0].copy(), _lookups(candidates)
        rule = *feedback, scales, _constants(candidates.element)
        trial = np.empty((len(columns) // len(picks), columns.shape[1]), np.float32)
        scratch = trial, np.empty((5, columns.shape[1]), np.float32)
        searches.round_in_turn(columns, candidates.picks, rule, table, scratch, picks)
        return picks

    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        words = table.view(f"u{4 * table.shape[1]}").ravel()
        scratch = np.empty((2, out.shape[1]), np.float32)
        return Loss(*loops.decode(codes, (scales.grid, scales.block), words, scratch, _typed(out)))

    def rotate(self, values: Values, group: int) -> Array:
        if values.shape[1] % group:  # The loop checks no bounds.
            raise ValueError(f"{values.shape[1]} columns are not whole runs of {group}")
        out = np.empty(values.shape, np.float32)
        loops.rotate(_typed(values), group, out)
        return out

    def cast(self, values: Values, out: Array) -> Loss:
        return Loss(*loops.cast(_typed(values).ravel(), _typed(out).ravel()))

    def distance(self, reference: Array, other: Array) -> Loss:
        return Loss(*loops.distance(reference.ravel(), other.ravel()))


def _row(values: Array, dtype: type[np.generic]) -> Array:
    return np.zeros(values.shape[1] + PADDING, dtype)[: values.shape[1]]


def _typed(values: Array) -> Array:
    return values.view(np.int16) if values.dtype == np.float16 else values


def _constants(element: Element) -> loops.Element:
    return (
        np.int32(23 - element.mantissa_bits),
        np.int32(element.smallest_normal_bits),
        np.float32(element.largest),
        np.uint8(1 << (element.bits - 1)),
    )


def _lookups(candidates: Candidates) -> tuple[Array, Array | None]:
    """With a table, the loops take the middle of a pick's row in it for its scale."""
    if (table := candidates.table) is None:
        return candidates.scales, None
    return np.arange(256, table.size, 512, dtype=np.float32), table.ravel()
