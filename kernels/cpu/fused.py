"""The fused kernels. Each is a loop over rows, with the single kernels compiled into its body."""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32

from ..fused import FusedKernels, LevelCoding, RowCoding
from ..numbers import E2M1, E4M3, INT8, SMALLEST_SCALE, Array, Loss, aligned_empty
from . import elementwise, searches
from .dsl.jit import kernel
from .dsl.memory import Buffer, span, vectors, when
from .dsl.values import Value, constant, where
from .elementwise import with_loss
from .floats import code_value
from .rotation import check_runs, rotate
from .search_tables import tables_for

_GROUP = 16


class NumbaFused(FusedKernels):
    def rows(self, values: Array, coding: RowCoding, row_scales: Array, out: Array) -> Loss:
        check_runs(values, coding.rotation or 1)
        _check_sizes(values, row_scales, out, coding.element.bits)
        rotated = aligned_empty((1, values.shape[1]), f32)
        return with_loss(_rows, values, rotated, row_scales, out, coding=coding)

    def levels(
        self, values: Array, coding: LevelCoding, row_scales: Array, picks: Array, out: Array
    ) -> Loss:
        width, (table, top_level, steps, rotation, planes) = values.shape[1], coding
        check_runs(values, max(rotation, 128))
        _check_sizes(values, row_scales, out, sum(planes))
        searches.check_picks(values, picks)
        search = tables_for(top_level, steps, table)
        scratch = aligned_empty((3, width), f32), aligned_empty((1, width // _GROUP), f32)
        return with_loss(
            _levels,
            values,
            *scratch,
            *search.arrays,
            row_scales,
            picks,
            out,
            top_level=top_level,
            bins=search.bins if steps else 0,
            rotation=rotation,
            planes=planes,
        )

    def fp4(
        self, values: Array, layer_scale: Array, steps: tuple[int, ...], picks: Array, out: Array
    ) -> Loss:
        width, search = values.shape[1], tables_for(E2M1.largest, steps, None)
        _check_sizes(values, None, out, E2M1.bits)
        searches.check_picks(values, picks)
        scratch = aligned_empty((width,), np.uint32), aligned_empty((1, width // _GROUP), f32)
        arguments = values, *scratch, *search.arrays, layer_scale, picks, out
        return with_loss(_fp4, *arguments, bins=search.bins if steps else 0)

    def unrotate(self, codes: Array, row_scales: Array, rotation: int, out: Array) -> Loss:
        check_runs(codes, rotation)
        _check_sizes(out, row_scales, codes, INT8.bits)
        scratch = aligned_empty((2, codes.shape[1]), f32)
        return with_loss(_unrotate, codes, row_scales, scratch, out, rotation=rotation)


def _check_sizes(values: Array, row_scales: Array | None, codes: Array, bits: int) -> None:
    """The kernels check no bounds, so their callers do."""
    height, width = values.shape
    if (len(codes), codes.shape[1] * 8) != (height, width * bits):
        raise ValueError(f"{codes.shape} bytes are not the codes of {values.shape}")
    if row_scales is not None and row_scales.shape != (height, 1):
        raise ValueError(f"{row_scales.shape} scales are not one for each row of {values.shape}")


def _one() -> Value:
    return constant(1, np.intp)


def _row_scale(line: Buffer, largest: float) -> Value:
    """The scale for a matrix of one row."""
    bits = Buffer.zeros(1, np.int32).as_row()
    elementwise.block_amax(line, _one(), line.shape[1], bits)
    amax = bits[0].view(f32)
    scale = amax / largest
    scale = where(scale < SMALLEST_SCALE, constant(SMALLEST_SCALE, f32), scale)
    return where(amax.equals(0), constant(1, f32), scale)


def _default_picks(amax: Buffer, scale: Buffer, picks: Buffer) -> None:
    unused_sums = Buffer.zeros(2, np.float64)
    elementwise.encode(
        amax, scale, _one(), picks, unused_sums, block_width=0, element=E4M3, packing="byte"
    )


@kernel
def _rows(
    values: Buffer,
    rotated: Buffer,
    row_scales: Buffer,
    out: Buffer,
    sums: Buffer,
    *,
    coding: RowCoding,
) -> None:
    element, packing, rotation, clipping = coding
    for row in span(values.shape[0]):
        line, scale = values.row(row).as_row(), row_scales.row(row).as_row()
        if rotation:
            rotate(line.row(0), rotated.row(0), group=rotation)
            line = rotated
        scale[0] = _row_scale(line, element.largest)
        if clipping:
            ratios = (1, *clipping)
            tried, errors = (Buffer.zeros(len(ratios), f32).as_row() for _ in range(2))
            for number, ratio in enumerate(ratios):
                tried[number] = scale[0] * ratio
            searches.errors(line, tried, errors, element=element, tries=len(ratios))
            for number in range(1, len(ratios)):
                with when(errors[number] < errors[0]):
                    errors[0], scale[0] = errors[number], tried[number]
        target = out.row(row).as_row()
        elementwise.encode(
            line, scale, _one(), target, sums, block_width=0, element=element, packing=packing
        )


@kernel
def _levels(
    values: Buffer,
    per_value: Buffer,
    amax: Buffer,
    tried: Buffer,
    table: Buffer,
    densities: Buffer,
    costs: Buffer,
    is_ready: Buffer,
    row_scales: Buffer,
    picks: Buffer,
    out: Buffer,
    sums: Buffer,
    *,
    top_level: float,
    bins: int,
    rotation: int,
    planes: tuple[int, ...],
) -> None:
    """``per_value`` and ``amax`` are scratch space. With no ``bins``, there is no search."""
    rotated, indexes = per_value.row(0).as_row(), per_value.row(1)
    codes = per_value.row(2).view(np.uint8).as_row()
    for row in span(values.shape[0]):
        scale, chosen = row_scales.row(row), picks.row(row).as_row()
        rotate(values.row(row), rotated.row(0), group=rotation)
        elementwise.group_amax(rotated.row(0), amax.row(0), group=_GROUP)
        scale[0] = _row_scale(amax, INT8.largest)
        top_scale = Buffer.zeros(1, f32).as_row()
        top_scale[0] = scale[0] * top_level
        _default_picks(amax, top_scale, chosen)
        if bins:
            tables = tried, table, densities, costs, is_ready
            offsets = indexes.view(np.uint32)
            searches.search(rotated, scale, *tables, offsets, chosen, element=None, bins=bins)
        arguments = rotated, scale, chosen, table, indexes.view(np.int32), codes, sums
        elementwise.levels(*arguments, block_width=_GROUP)
        shift = 0
        for width in planes:
            start, target = values.shape[1] * shift // 8, out.row(row).as_row()
            elementwise.pack_plane(codes, start, target, width=width, shift=shift)
            shift += width


@kernel
def _fp4(
    values: Buffer,
    offsets: Buffer,
    scales: Buffer,
    tried: Buffer,
    pick_scales: Buffer,
    densities: Buffer,
    costs: Buffer,
    is_ready: Buffer,
    layer_scale: Buffer,
    picks: Buffer,
    out: Buffer,
    sums: Buffer,
    *,
    bins: int,
) -> None:
    """``offsets`` and ``scales`` are scratch space. With no ``bins``, there is no search."""
    for row in span(values.shape[0]):
        line, chosen, target = (matrix.row(row).as_row() for matrix in (values, picks, out))
        elementwise.group_amax(line.row(0), scales.row(0), group=_GROUP)
        for lanes in vectors(scales.shape[1]):
            scales[lanes] = scales[lanes] / E2M1.largest
        _default_picks(scales, layer_scale, chosen)
        if bins:
            tables = tried, pick_scales, densities, costs, is_ready
            searches.search(line, layer_scale, *tables, offsets, chosen, element=E2M1, bins=bins)
        for lanes in vectors(scales.shape[1]):
            scales[lanes] = code_value(chosen[lanes], E4M3) * layer_scale[0]
        elementwise.encode(
            line,
            scales,
            _one(),
            target,
            sums,
            block_width=_GROUP,
            element=E2M1,
            packing="high_first",
        )


@kernel
def _unrotate(
    codes: Buffer, row_scales: Buffer, scratch: Buffer, out: Buffer, sums: Buffer, *, rotation: int
) -> None:
    stored, rotated = scratch.row(0), scratch.row(1)
    for row in span(codes.shape[0]):
        for lanes in vectors(stored.shape[0]):
            stored[lanes] = code_value(codes.row(row)[lanes], INT8) * row_scales[row]
        rotate(stored, rotated, group=rotation)
        elementwise.cast(rotated, out.row(row), sums)
