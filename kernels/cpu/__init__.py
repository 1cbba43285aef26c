"""The numba backend. It allocates the arrays and calls the kernels."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ..backend import Backend, Candidates, GptqStep, Levels, Neighbours, Scales, Values
from ..numbers import E4M3, Array, Block, Element, Integer, Loss, Packing, grid_shape
from . import elementwise, gptq, rotation, searches
from .dsl import jit
from .dsl.values import LANES
from .groups import NumbaGroups

_MOST_THREADS = 16
"""More threads would use more memory and gain no speed, because the disk is the limit."""
_MAGNITUDE_BINS, _SIGNED_BINS = 256, 1024
"""With this many bins, a search's error is within 0.1% of an exact search's."""


class _Costs(threading.local):
    """The table of costs of a thread's last search. The next chunk can usually use it too."""

    _key: object = None
    _levels: Array | None = None

    def of(self, neighbours: Neighbours, bins: int) -> tuple[Array, Array]:
        """Return the table, and the flags of the picks whose costs it holds."""
        key = neighbours.top_level, neighbours.steps, neighbours.element
        if key != self._key or neighbours.table is not self._levels:
            self._key, self._levels = key, neighbours.table
            self._costs = np.empty((searches.PICKS, bins, searches.TRIES), np.uint16)
            self._is_ready = np.zeros(searches.PICKS, np.uint8)
        return self._costs, self._is_ready


_COSTS = _Costs()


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
        if block in ((1, 16), (1, 32)) and not values.shape[1] % block[1]:
            elementwise.group_amax(values.ravel(), grid.ravel(), group=block[1])
        else:
            elementwise.block_amax(values, *block, grid.view(np.int32))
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

    def errors(self, values: Values, row_scales: Array, element: Integer) -> Array:
        out = np.empty_like(row_scales)
        searches.errors(values, row_scales, out, element=element, tries=row_scales.shape[1])
        return out

    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        indexes = np.empty(values.shape[1], np.int32)
        arguments = values, levels.row_scales, levels.picks, levels.table, indexes, out
        return _loss(
            elementwise.levels, *arguments, block_width=values.shape[1] // levels.picks.shape[1]
        )

    def pack_plane(self, codes: Array, width: int, shift: int, start: int, out: Array) -> None:
        words = codes.view(f"<u{8 // width}")
        if words.shape[1] % LANES:  # The kernel checks no bounds.
            raise ValueError(f"{codes.shape[1]} codes do not fill whole vectors")
        elementwise.pack_plane(words, start, out, width=width, shift=shift)

    def search(self, values: Values, row_scales: Array, neighbours: Neighbours) -> Array:
        picks, table = neighbours.picks.copy(), neighbours.table
        if values.shape != (len(picks), 16 * picks.shape[1]):  # The kernel checks no bounds.
            raise ValueError(f"{picks.shape} picks are not one for each 16 of {values.shape}")
        bins = _MAGNITUDE_BINS if table is None else _SIGNED_BINS
        densities = _densities(neighbours.top_level, bins if table is None else bins // 2)
        searches.search(
            values,
            np.resize(row_scales, len(values)),
            _tried(neighbours.steps),
            E4M3.values if table is None else table,
            densities,
            *_COSTS.of(neighbours, bins),
            np.empty(values.shape[1], np.uint32),
            picks,
            element=neighbours.element if table is None else None,
            bins=bins,
        )
        return picks

    def gptq_round(
        self, values: Array, row_scales: Array, steps: Sequence[GptqStep], candidates: Candidates
    ) -> Array:
        tried, scales, element, table = candidates
        picks, row_scales = tried[0].copy(), np.resize(row_scales, len(values))
        carried = np.zeros((-(-len(values) // LANES), len(steps[0].factor), LANES), np.float32)
        work = np.empty((3, max(len(step.order) for step in steps), LANES), np.float32)
        for step in steps:
            gptq.gptq_step(
                values,
                row_scales,
                *step,
                tried,
                scales if table is None else table,
                carried,
                work,
                picks,
                element=element if table is None else None,
                group=candidates.group_size(values.shape[1]),
                tries=len(tried),
            )
        return picks

    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        words = table.view(f"u{4 * table.shape[1]}")
        arguments = codes, scales.grid, scales.block[0], words, out
        return _loss(elementwise.decode, *arguments, block_width=_block_width(scales))

    def decode_elements(self, codes: Array, scales: Scales, element: Element, out: Array) -> Loss:
        arguments = codes, scales.grid, scales.block[0], out
        width = _block_width(scales)
        return _loss(elementwise.decode_elements, *arguments, block_width=width, element=element)

    def rotate(self, values: Values, group: int) -> Array:
        if values.shape[1] % group:  # The kernel checks no bounds.
            raise ValueError(f"{values.shape[1]} columns are not whole runs of {group}")
        out = self.scratch(values.shape, np.float32)
        rotation.rotate(values.ravel(), out.ravel(), group=group)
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


@cache
def _tried(steps: tuple[int, ...]) -> Array:
    """The picks that a search tries for each default pick. Spare places repeat the default."""
    defaults = np.arange(searches.PICKS, dtype=np.uint8)[None]
    padded = (*steps, *[0] * (searches.TRIES - 1 - len(steps)))
    tried = Neighbours(defaults, 1, padded, E4M3).candidates().picks
    return tried.reshape(searches.TRIES, searches.PICKS).T.copy()


@cache
def _densities(top_level: float, bins: int) -> Array:
    """For each default pick, how many bins make a unit, if ``bins`` are to reach a group's amax."""
    scales = np.append(E4M3.values[: searches.PICKS - 1], [480, 512])  # The ladder, continued.
    largest_amax = top_level * (scales[:-1] + scales[1:]) / 2
    return ((bins - 1) / largest_amax).astype(np.float32)
