"""The numba backend. It allocates the arrays and calls the kernels."""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np

from ..backend import Backend, Candidates, ErrorFeedback, Levels, Scales, Values
from ..numbers import Array, Block, Element, Loss, Packing, grid_shape
from . import elementwise, searches
from .dsl import jit
from .groups import NumbaGroups

_MOST_THREADS = 16
"""More threads would use more memory and gain no speed, because the disk is the limit."""


class NumbaBackend(Backend):
    name = "numba"
    groups = NumbaGroups()

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.threads = min(cores or 1, _MOST_THREADS)
        # numba may import and still fail to compile our kernels, so try one before a job starts.
        jit.check_enabled()
        values = np.array([[3, 4]], np.float32)
        if self.distance(values, 2 * values) != Loss(25, 25):
            raise RuntimeError("its kernels give wrong numbers")

    def block_amax(self, values: Values, block: Block) -> Array:
        grid = np.zeros(grid_shape(values.shape, block), np.float32)
        fixed_width = block[1] if block[1] in (16, 32) and not values.shape[1] % block[1] else 0
        elementwise.block_amax(values, *block, grid.view(np.int32), fixed_width=fixed_width)
        return grid

    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        arguments = values, scales.grid, scales.block[0], out
        return _loss(
            elementwise.encode,
            *arguments,
            block_width=_block_width(scales),
            element=element,
            packing=packing,
        )

    def errors(self, values: Values, scales: Scales, element: Element) -> Array:
        out = np.empty_like(scales.grid)
        elementwise.errors(values, scales.grid, out, element=element)
        return out

    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        indexes = np.empty(values.shape[1], np.int32)
        arguments = values, levels.row_scales, levels.picks, levels.table, indexes, out
        return _loss(
            elementwise.levels, *arguments, block_width=values.shape[1] // levels.picks.shape[1]
        )

    def search(self, values: Values, row_scales: Array, candidates: Candidates) -> Array:
        tried, scales, element, table = candidates
        arguments = values, np.resize(row_scales, len(values)), tried
        group_size = values.shape[1] // tried.shape[2]
        if table is None:
            picks = tried[0].copy()
            searches.search(*arguments, scales, picks, group_size=group_size, element=element)
            return picks
        picks = tried.min(0)
        work = np.empty((2, values.shape[1]), np.float32)
        if (tried.max(0) - picks).max() >= searches.WINDOW:  # The kernel checks no bounds.
            raise ValueError("a group's picks lie too far apart")
        levels = np.zeros((table.shape[1], len(table) + searches.WINDOW), np.int8)
        levels[:, : len(table)] = table.T >> 8
        searches.search_levels(
            *arguments, levels, work, picks, group_size=group_size, tries=len(tried)
        )
        return picks

    def gptq_round(self, columns: Array, feedback: ErrorFeedback, candidates: Candidates) -> Array:
        tried, scales, element, table = candidates
        picks = tried[0].copy()
        height, width = columns.shape
        trial = np.empty((height // len(picks), width), np.float32)
        work = np.empty((5, width), np.float32)
        lookup = scales if table is None else table
        arguments = columns, tried, *feedback, lookup, trial, work, picks
        searches.gptq_round(*arguments, element=element if table is None else None)
        return picks

    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        words = table.view(f"u{4 * table.shape[1]}")
        arguments = codes, scales.grid, scales.block[0], words, out
        return _loss(elementwise.decode, *arguments, block_width=_block_width(scales))

    def rotate(self, values: Values, group: int) -> Array:
        if values.shape[1] % group:  # The kernel checks no bounds.
            raise ValueError(f"{values.shape[1]} columns are not whole runs of {group}")
        out = self.scratch(values.shape, np.float32)
        elementwise.rotate(values.ravel(), out.ravel(), group=group)
        return out

    def cast(self, values: Values, out: Array) -> Loss:
        return _loss(elementwise.cast, values.ravel(), out.ravel())

    def distance(self, reference: Array, other: Array) -> Loss:
        return _loss(elementwise.distance, reference.ravel(), other.ravel())


def _loss(kernel: Callable[..., None], *arguments: Array | int, **constants: object) -> Loss:
    """Call a kernel whose last argument receives the two sums of a ``Loss``."""
    sums = np.zeros(2)
    kernel(*arguments, sums, **constants)
    return Loss(*sums.tolist())


def _block_width(scales: Scales) -> int:
    """Return the block width as the kernels take it, where 0 means a whole row."""
    return scales.block[1] if scales.grid.shape[1] > 1 else 0
