"""The numba backend. It allocates the arrays and calls the kernels."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from ..backend import Backend, Candidates, GptqStep, Levels, Neighbours, Scales, Values
from ..fused import FusedKernels
from ..numbers import Array, Block, Element, Integer, Loss, Packing, aligned_empty, grid_shape
from . import elementwise, gptq, rotation, searches
from .dsl import jit
from .dsl.values import LANES
from .elementwise import with_loss
from .fused import NumbaFused
from .groups import NumbaGroups
from .search_tables import tables_for

_MOST_THREADS = 8
"""More threads would use more memory and gain no speed, because the disk is the limit."""


class NumbaBackend(Backend):
    name = "numba"
    groups = NumbaGroups()
    fused: FusedKernels | None = NumbaFused()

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
        return with_loss(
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
        group = values.shape[1] // levels.picks.shape[1]
        indexes = np.empty(values.shape[1], np.int32)
        arguments = values, levels.row_scales, levels.picks, levels.table, indexes, out
        return with_loss(elementwise.levels, *arguments, block_width=group)

    def pack_plane(self, codes: Array, width: int, shift: int, start: int, out: Array) -> None:
        if codes.shape[1] % (8 // width * LANES):  # The kernel checks no bounds.
            raise ValueError(f"{codes.shape[1]} codes do not fill whole vectors")
        elementwise.pack_plane(codes, start, out, width=width, shift=shift)

    def search(self, values: Values, row_scales: Array, neighbours: Neighbours) -> Array:
        picks, table = neighbours.picks.copy(), neighbours.table
        searches.check_picks(values, picks)
        tables = tables_for(neighbours.top_level, neighbours.steps, table)
        searches.search(
            values,
            np.resize(row_scales, len(values)),
            *tables.arrays,
            np.empty(values.shape[1], np.uint32),
            picks,
            element=neighbours.element if table is None else None,
            bins=tables.bins,
        )
        return picks

    def gptq_round(
        self, values: Array, row_scales: Array, steps: Sequence[GptqStep], candidates: Candidates
    ) -> Array:
        tried, scales, element, table = candidates
        picks, row_scales = tried[0].copy(), np.resize(row_scales, len(values))
        carried = aligned_empty((-(-len(values) // LANES), len(steps[0].factor), LANES), np.float32)
        carried[:] = 0
        work = aligned_empty((3, max(len(step.order) for step in steps), LANES), np.float32)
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
        return with_loss(elementwise.decode, *arguments, block_width=_block_width(scales))

    def decode_elements(self, codes: Array, scales: Scales, element: Element, out: Array) -> Loss:
        arguments = codes, scales.grid, scales.block[0], out
        width = _block_width(scales)
        return with_loss(
            elementwise.decode_elements, *arguments, block_width=width, element=element
        )

    def rotate(self, values: Values, group: int) -> Array:
        rotation.check_runs(values, group)
        out = self.scratch(values.shape, np.float32)
        rotation.rotate(values.ravel(), out.ravel(), group=group)
        return out

    def cast(self, values: Values, out: Array) -> Loss:
        return with_loss(elementwise.cast, values.ravel(), out.ravel())

    def distance(self, reference: Array, other: Array) -> Loss:
        return with_loss(elementwise.distance, reference.ravel(), other.ravel())


def _block_width(scales: Scales) -> int:
    """Return the block width as the kernels take it, where 0 means a whole row."""
    return scales.block[1] if scales.grid.shape[1] > 1 else 0
