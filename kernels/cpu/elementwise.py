"""The kernels that make one pass over their values.

A block of ``block_height`` x ``block_width`` values shares a scale. A width of 0 means a whole row.
``sums`` receives the two sums of a ``Loss``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import numpy as np
from numpy import float32 as f32
from numpy import float64, int32, uint8, uint16

from ..numbers import Array, Element, Integer, Loss, Packing
from .dsl.jit import kernel
from .dsl.memory import Buffer, Lanes, Variable, lanes_at, span, vectors
from .dsl.values import LANES, Value, constant, maximum, minimum, where
from .floats import code_value, level_index, narrow, nearest, widen

_PIECE = 4096
"""A flat array is summed in pieces of this many values, to keep the float32 sums accurate."""


def with_loss(kernel: Callable[..., None], *arguments: Array | int, **constants: object) -> Loss:
    """Call a kernel whose last argument receives the two sums of a ``Loss``."""
    sums = np.zeros(2)
    kernel(*arguments, sums, **constants)
    return Loss(*sums.tolist())


@contextmanager
def squares(sums: Buffer) -> Iterator[Callable[[Lanes, Value, Value], None]]:
    """Yield ``add(lanes, error, value)``, which sums the squares of both in float32.

    At the end of the block, which covers one row, the two totals are added to ``sums`` in float64.
    """
    totals = Variable(0, f32), Variable(0, f32)

    def add(lanes: Lanes, *values: Value) -> None:
        for total, value in zip(totals, values, strict=True):
            total.value += lanes.masked(value * value)

    yield add
    for number, total in enumerate(totals):
        sums[number] += total.value.reduce(Value.__add__).astype(float64)


def _block_lookup(line: Buffer, block_width: int) -> Callable[[Lanes], Value]:
    """Return a function from columns to their blocks' entries in ``line``, a row of the grid."""
    if not block_width:
        only = line[0]
        return lambda lanes: only
    if not block_width % LANES:
        return lambda lanes: line[lanes.start // block_width]
    return lambda lanes: line[[column // block_width for column in lanes.each()]]


def _pieces(flat: Buffer) -> Iterator[Iterator[Lanes]]:
    for start in span(0, flat.shape[0], _PIECE):
        yield vectors(minimum(flat.shape[0] - start, _PIECE), start=start)


def _rounded(value: Value, scale: Value, element: Element) -> tuple[Value, Value]:
    """Round ``abs(value) / scale``. Return its code and the error in the decoded magnitude."""
    limit = where(scale > 0, constant(element.largest, f32), 0)
    code, rounded = nearest(minimum(abs(value) / abs(scale), limit), element)
    return code, rounded * scale - abs(value)


def _magnitude_bits(stored: Value) -> Value:
    """Magnitudes are compared by their bits, so that NaN ranks above infinity."""
    return stored.view(f"u{stored.dtype.itemsize}") & (2 ** (8 * stored.dtype.itemsize - 1) - 1)


@kernel
def block_amax(values: Buffer, block_height: Value, block_width: Value, out: Buffer) -> None:
    """Write each block's amax to ``out``, which is a zeroed float32 grid viewed as int32."""
    for row in span(values.shape[0]):
        line, grid = values.row(row), out.row(row // block_height)
        for block in span(grid.shape[0]):
            start = block * block_width
            amax = Variable(0, f"u{values.dtype.itemsize}")
            for lanes in vectors(minimum(line.shape[0] - start, block_width), start=start):
                amax.value = maximum(amax.value, _magnitude_bits(line[lanes]))
            largest = amax.value.reduce(maximum).view(values.dtype)
            grid[block] = maximum(grid[block], widen(largest).view(int32))


@kernel
def group_amax(values: Buffer, out: Buffer, *, group: int) -> None:
    """Write the amax of each ``group`` consecutive values. Both arrays are flat.

    Sixteen groups are halved together, until each has one lane left.
    """
    for lanes in vectors(out.shape[0]):
        bits, width = _magnitude_bits(values[lanes.times(group)]), group
        while width := width // 2:
            lower = [lane for lane in range(2 * width * LANES) if not lane & width]
            bits = maximum(bits.take(lower), bits.take(lane + width for lane in lower))
        out[lanes] = widen(bits.view(values.dtype))


@kernel
def encode(
    values: Buffer,
    grid: Buffer,
    block_height: Value,
    out: Buffer,
    sums: Buffer,
    *,
    block_width: int,
    element: Element,
    packing: Packing,
) -> None:
    for row in span(values.shape[0]):
        line, target = values.row(row), out.row(row)
        scale = _block_lookup(grid.row(row // block_height), block_width)
        with squares(sums) as add:
            for lanes in vectors(line.shape[0]):
                value = widen(line[lanes])
                code, error = _rounded(value, scale(lanes), element)
                add(lanes, error, value)
                negative = value.view(int32) >> 31
                if isinstance(element, Integer):
                    code = ((code ^ negative) - negative) & (2**element.bits - 1)
                else:
                    code |= negative & (1 << (element.bits - 1))
                target[lanes if packing == "byte" else lanes.halved()] = _packed(code, packing)


def _packed(codes: Value, packing: Packing) -> Value:
    if packing == "byte":
        return codes.astype(uint8)
    pairs = codes.astype(uint8).view(uint16)
    joined = pairs << 4 | pairs >> 8 if packing == "high_first" else pairs | pairs >> 4
    return joined.astype(uint8)


@kernel
def pack_plane(codes: Buffer, start: Value, out: Buffer, *, width: int, shift: int) -> None:
    """See ``Backend.pack_plane``. A word holds the codes of one byte of the plane."""
    count = 8 // width
    for row in span(codes.shape[0]):
        for first in span(0, codes.shape[1], count * LANES):
            word = codes.row(row)[lanes_at(first, count * LANES)].view(f"u{count}") >> shift
            fields = ((word >> (8 * n) & (2**width - 1)) << (width * n) for n in range(count))
            target = lanes_at(start + first // count)
            out.row(row)[target] = reduce(Value.__add__, fields).astype(uint8)


@kernel
def levels(
    values: Buffer,
    scales: Buffer,
    picks: Buffer,
    table: Buffer,
    indexes: Buffer,
    out: Buffer,
    sums: Buffer,
    *,
    block_width: int,
) -> None:
    """Write the code of each value's nearest level: see ``Levels``.

    A row's table indexes are first stored in the scratch array ``indexes``, because loading them
    from memory is faster than extracting them from a vector.
    """
    for row in span(values.shape[0]):
        line, scale = values.row(row), scales[row]
        pick = _block_lookup(picks.row(row), block_width)
        for lanes in vectors(line.shape[0]):
            indexes[lanes] = level_index(widen(line[lanes]) / scale, pick(lanes))
        with squares(sums) as add:
            for lanes in vectors(line.shape[0]):
                value, words = widen(line[lanes]), table.lookup(indexes, lanes)
                out.row(row)[lanes] = words.astype(uint8)
                add(lanes, (words >> 8).astype(f32) * scale - value, value)


@kernel
def decode(
    codes: Buffer,
    grid: Buffer,
    block_height: Value,
    table: Buffer,
    out: Buffer,
    sums: Buffer,
    *,
    block_width: int,
) -> None:
    """Each integer in ``table`` holds the bits of the one or two float32 values of a code byte."""

    def look_up(line: Buffer, lanes: Lanes) -> Value:
        return table.lookup(line, lanes if table.dtype.itemsize == 4 else lanes.halved()).view(f32)

    _decode(look_up, codes, grid, block_height, block_width, out, sums)


@kernel
def decode_elements(
    codes: Buffer,
    grid: Buffer,
    block_height: Value,
    out: Buffer,
    sums: Buffer,
    *,
    block_width: int,
    element: Element,
) -> None:
    def compute(line: Buffer, lanes: Lanes) -> Value:
        return code_value(line[lanes], element)

    _decode(compute, codes, grid, block_height, block_width, out, sums)


def _decode(
    unscaled: Callable[[Buffer, Lanes], Value],
    codes: Buffer,
    grid: Buffer,
    block_height: Value,
    block_width: int,
    out: Buffer,
    sums: Buffer,
) -> None:
    for row in span(codes.shape[0]):
        line, target = codes.row(row), out.row(row)
        scale = _block_lookup(grid.row(row // block_height), block_width)
        with squares(sums) as add:
            for lanes in vectors(target.shape[0]):
                value = unscaled(line, lanes) * scale(lanes)
                target[lanes] = stored = narrow(value, out.dtype)
                add(lanes, widen(stored) - value, value)


@kernel
def cast(values: Buffer, out: Buffer, sums: Buffer) -> None:
    for piece in _pieces(values):
        with squares(sums) as add:
            for lanes in piece:
                value = widen(values[lanes])
                out[lanes] = stored = narrow(value, out.dtype)
                add(lanes, widen(stored) - value, value)


@kernel
def distance(reference: Buffer, other: Buffer, sums: Buffer) -> None:
    for piece in _pieces(reference):
        with squares(sums) as add:
            for lanes in piece:
                value = widen(reference[lanes])
                add(lanes, other[lanes] - value, value)
