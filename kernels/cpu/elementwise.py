"""The kernels that make one pass over their values.

A block of ``block_height`` x ``block_width`` values shares a scale. A width of 0 means a whole row.
``sums`` receives the two sums of a ``Loss``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numpy import float32 as f32
from numpy import float64, int32, uint8, uint16

from ..numbers import Element, Integer, Packing
from .dsl.jit import kernel
from .dsl.memory import Buffer, Lanes, Variable, span, vectors
from .dsl.values import LANES, Value, constant, maximum, minimum, where
from .floats import level_index, narrow, nearest, widen

_PIECE = 4096
"""A flat array is summed in pieces of this many values, to keep the float32 sums accurate."""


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


@kernel
def block_amax(
    values: Buffer, block_height: Value, block_width: Value, out: Buffer, *, fixed_width: int
) -> None:
    """Write each block's amax to ``out``, which is a zeroed float32 grid viewed as int32.

    ``fixed_width`` is the block width if all blocks have it and it is to be compiled in, else 0.
    Magnitudes are compared by their bits, so NaN ranks above infinity. A left shift drops the sign.
    """
    bits = f"u{values.dtype.itemsize}"
    for row in span(values.shape[0]):
        line, grid = values.row(row), out.row(row // block_height)
        for block in span(grid.shape[0]):
            start = block * (fixed_width or block_width)
            amax = Variable(0, bits)
            count = fixed_width or minimum(line.shape[0] - start, block_width)
            for lanes in vectors(count, start=start):
                amax.value = maximum(amax.value, line[lanes].view(bits) << 1)
            largest = (amax.value.reduce(maximum) >> 1).view(values.dtype)
            grid[block] = maximum(grid[block], widen(largest).view(int32))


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
def errors(values: Buffer, scales: Buffer, out: Buffer, *, element: Element) -> None:
    for row in span(values.shape[0]):
        line, scale = values.row(row), scales[row]
        total = Variable(0, f32)
        for lanes in vectors(line.shape[0]):
            _, error = _rounded(widen(line[lanes]), scale, element)
            total.value += error * error
        out[row] = total.value.reduce(Value.__add__)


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
    for row in span(codes.shape[0]):
        line, target = codes.row(row), out.row(row)
        scale = _block_lookup(grid.row(row // block_height), block_width)
        with squares(sums) as add:
            for lanes in vectors(target.shape[0]):
                words = table.lookup(line, lanes if table.dtype.itemsize == 4 else lanes.halved())
                value = words.view(f32) * scale(lanes)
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
                add(lanes, other[lanes] - reference[lanes], reference[lanes])


@kernel
def rotate(values: Buffer, out: Buffer, *, group: int) -> None:
    """Rotate as ``Backend.rotate`` describes. Both arrays are flat, and hold whole groups.

    The passes that mix columns 1 and 4 apart work within one vector. The later passes mix four
    vectors that lie 16, 64 or more columns apart.
    """

    def within(lanes: Lanes) -> Value:
        x = _hadamard4_within(widen(values[lanes]), 1)
        return _hadamard4_within(x, 4) if group > 4 else x

    if group <= LANES:
        for lanes in vectors(values.shape[0]):
            out[lanes] = within(lanes)
        return
    for first in span(0, values.shape[0], group):
        for stride in (4**digit for digit in range(2, group.bit_length() // 2)):
            for start in span(first, first + group, 4 * stride):
                for lanes in vectors(stride, start=start):
                    quarters = [Lanes(lanes.start + n * stride) for n in range(4)]
                    if stride == LANES:
                        four = [within(quarter) for quarter in quarters]
                    else:
                        four = [out[quarter] for quarter in quarters]
                    for quarter, result in zip(quarters, _hadamard4(*four), strict=True):
                        out[quarter] = result * 0.5


def _hadamard4(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, ...]:
    return a + b + (c - d), a + b - (c - d), c + d + (a - b), c + d - (a - b)


def _hadamard4_within(x: Value, stride: int) -> Value:
    """Do one pass of the rotation on lanes that are ``stride`` apart in one vector.

    It first turns (a, b, c, d) into (a+b, a-b, c+d, c-d), and then combines those.
    """
    digits = [lane // stride % 4 for lane in range(LANES)]
    signs = constant([-1.0 if digit % 2 else 1.0 for digit in digits], f32)

    def taken(*order: int) -> Value:
        return x.take(lane + (order[digit] - digit) * stride for lane, digit in enumerate(digits))

    x = x * signs + taken(1, 0, 3, 2)
    return (taken(0, 0, 2, 2) + taken(3, 3, 1, 1) * signs) * 0.5
