"""The numba backend: allocates, and hands arrays to the kernels."""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np

from ..backend import Backend, Candidates, ErrorFeedback, Levels, Scales, Values
from ..numbers import Array, Block, Element, Loss, Packing, grid_shape
from . import elementwise, searches
from .dsl import jit

_MOST_THREADS = 16
"""More would add memory and no speed: the disk is the limit long before."""


class NumbaBackend(Backend):
    name = "numba"

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.threads = min(cores or 1, _MOST_THREADS)
        # numba can import and still not compile our kernels: find that out before a job starts.
        jit.check_enabled()
        values = np.array([[3, 4]], np.float32)
        if self.distance(values, 2 * values) != Loss(25, 25):
            raise RuntimeError("its kernels give wrong numbers")

    def block_amax(self, values: Values, block: Block) -> Array:
        grid = np.zeros(grid_shape(values.shape, block), np.float32)
        short = block[1] if block[1] in (16, 32) and not values.shape[1] % block[1] else 0
        elementwise.block_amax(values, *block, grid.view(np.int32), short=short)
        return grid

    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        arguments = values, scales.grid, scales.block[0], out
        return _loss(
            elementwise.encode, *arguments, run=_run(scales), element=element, packing=packing
        )

    def errors(self, values: Values, scales: Scales, element: Element) -> Array:
        out = np.empty_like(scales.grid)
        elementwise.errors(values, scales.grid, out, element=element)
        return out

    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        places = np.empty(values.shape[1], np.int32)
        arguments = values, levels.row_scales, levels.picks, levels.table, places, out
        return _loss(elementwise.levels, *arguments, run=values.shape[1] // levels.picks.shape[1])

    def search(self, values: Values, row_scales: Array, candidates: Candidates) -> Array:
        tried, scales, element, table = candidates
        arguments = values, np.resize(row_scales, len(values)), tried
        size = values.shape[1] // tried.shape[2]
        if table is None:
            picks = tried[0].copy()
            searches.search(*arguments, scales, picks, size=size, element=element)
            return picks
        picks, work = tried.min(0), np.empty((2, values.shape[1]), np.float32)
        if (tried.max(0) - picks).max() >= searches.WINDOW:  # The kernel checks no bounds.
            raise ValueError("a group's picks lie too far apart")
        levels = np.zeros((table.shape[1], len(table) + searches.WINDOW), np.int8)
        levels[:, : len(table)] = table.T >> 8
        searches.search_levels(*arguments, levels, work, picks, size=size, tries=len(tried))
        return picks

    def gptq_round(self, columns: Array, feedback: ErrorFeedback, candidates: Candidates) -> Array:
        tried, scales, element, table = candidates
        picks, (height, width) = tried[0].copy(), columns.shape
        scratch = (np.empty((count, width), np.float32) for count in (height // len(picks), 4))
        arguments = columns, tried, *feedback, scales if table is None else table, *scratch, picks
        searches.gptq_round(*arguments, element=element if table is None else None)
        return picks

    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        words = table.view(f"u{4 * table.shape[1]}")
        arguments = codes, scales.grid, scales.block[0], words, out
        return _loss(elementwise.decode, *arguments, run=_run(scales))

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
    kernel(*arguments, sums := np.zeros(2), **constants)
    return Loss(*sums.tolist())


def _run(scales: Scales) -> int:
    return scales.block[1] if scales.grid.shape[1] > 1 else 0
