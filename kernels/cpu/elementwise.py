"""The kernels that make one pass over their values.

A block of scales is ``down`` rows high and ``run`` columns wide, where 0 is the whole row.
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
from .floats import level_place, narrow, nearest, widen

_PIECE = 4096
"""How many values of a flat array are taken as a row."""


@contextmanager
def _squares(sums: Buffer) -> Iterator[Callable[[Lanes, Value, Value], None]]:
    """Adds the errors and the values of one row to ``sums``, in float32 along the row."""
    totals = Variable(0, f32), Variable(0, f32)

    def add(at: Lanes, *values: Value) -> None:
        for total, value in zip(totals, values, strict=True):
            total.value += at.masked(value * value)

    yield add
    for number, total in enumerate(totals):
        sums[number] += total.value.reduce(Value.__add__).astype(float64)


def _by_column(line: Buffer, run: int) -> Callable[[Lanes], Value]:
    """What a row with one number for each block holds for some columns."""
    if not run:
        only = line[0]
        return lambda at: only
    if not run % LANES:
        return lambda at: line[at.start // run]
    return lambda at: line[[column // run for column in at.each()]]


def _pieces(flat: Buffer) -> Iterator[Iterator[Lanes]]:
    for start in span(0, flat.shape[0], _PIECE):
        yield vectors(minimum(flat.shape[0] - start, _PIECE), start=start)


def _rounded(value: Value, scale: Value, element: Element) -> tuple[Value, Value]:
    """The code of the magnitude, and the error."""
    limit = where(scale > 0, constant(element.largest, f32), 0)
    code, rounded = nearest(minimum(abs(value) / abs(scale), limit), element)
    return code, rounded * scale - abs(value)


@kernel
def block_amax(values: Buffer, down: Value, across: Value, out: Buffer, *, short: int) -> None:
    """``out`` is the zeroed grid as int32, and ``short`` is ``across`` if all blocks are so wide.

    Magnitudes order as their bits do, with NaN above infinity. A shift drops the sign.
    """
    bits = f"u{values.dtype.itemsize}"
    for row in span(values.shape[0]):
        line, grid = values.row(row), out.row(row // down)
        for block in span(grid.shape[0]):
            start, peak = block * (short or across), Variable(0, bits)
            for at in vectors(short or minimum(line.shape[0] - start, across), start=start):
                peak.value = maximum(peak.value, line[at].view(bits) << 1)
            largest = (peak.value.reduce(maximum) >> 1).view(values.dtype)
            grid[block] = maximum(grid[block], widen(largest).view(int32))


@kernel
def encode(
    values: Buffer,
    grid: Buffer,
    down: Value,
    out: Buffer,
    sums: Buffer,
    *,
    run: int,
    element: Element,
    packing: Packing,
) -> None:
    for row in span(values.shape[0]):
        line, target, scale = values.row(row), out.row(row), _by_column(grid.row(row // down), run)
        with _squares(sums) as add:
            for at in vectors(line.shape[0]):
                value = widen(line[at])
                code, error = _rounded(value, scale(at), element)
                add(at, error, value)
                negative = value.view(int32) >> 31
                if isinstance(element, Integer):
                    code = ((code ^ negative) - negative) & (2**element.bits - 1)
                else:
                    code |= negative & (1 << (element.bits - 1))
                target[at if packing == "byte" else at.halved()] = _packed(code, packing)


def _packed(codes: Value, packing: Packing) -> Value:
    if packing == "byte":
        return codes.astype(uint8)
    pairs = codes.astype(uint8).view(uint16)
    joined = pairs << 4 | pairs >> 8 if packing == "high_first" else pairs | pairs >> 4
    return joined.astype(uint8)


@kernel
def errors(values: Buffer, scales: Buffer, out: Buffer, *, element: Element) -> None:
    for row in span(values.shape[0]):
        line, scale, total = values.row(row), scales[row], Variable(0, f32)
        for at in vectors(line.shape[0]):
            _, error = _rounded(widen(line[at]), scale, element)
            total.value += error * error
        out[row] = total.value.reduce(Value.__add__)


@kernel
def levels(
    values: Buffer,
    scales: Buffer,
    picks: Buffer,
    table: Buffer,
    places: Buffer,
    out: Buffer,
    sums: Buffer,
    *,
    run: int,
) -> None:
    """A row's ``places`` in the table go through memory: taking them out of a vector is slower."""
    for row in span(values.shape[0]):
        line, scale, pick = values.row(row), scales[row], _by_column(picks.row(row), run)
        for at in vectors(line.shape[0]):
            places[at] = level_place(widen(line[at]) / scale, pick(at))
        with _squares(sums) as add:
            for at in vectors(line.shape[0]):
                value, words = widen(line[at]), table.lookup(places, at)
                out.row(row)[at] = words.astype(uint8)
                add(at, (words >> 8).astype(f32) * scale - value, value)


@kernel
def decode(
    codes: Buffer, grid: Buffer, down: Value, table: Buffer, out: Buffer, sums: Buffer, *, run: int
) -> None:
    """``table`` has one integer for each byte, as wide as the float32 values that it holds."""
    for row in span(codes.shape[0]):
        line, target, scale = codes.row(row), out.row(row), _by_column(grid.row(row // down), run)
        with _squares(sums) as add:
            for at in vectors(target.shape[0]):
                words = table.lookup(line, at if table.dtype.itemsize == 4 else at.halved())
                value = words.view(f32) * scale(at)
                target[at] = stored = narrow(value, out.dtype)
                add(at, widen(stored) - value, value)


@kernel
def cast(values: Buffer, out: Buffer, sums: Buffer) -> None:
    for piece in _pieces(values):
        with _squares(sums) as add:
            for at in piece:
                value = widen(values[at])
                out[at] = stored = narrow(value, out.dtype)
                add(at, widen(stored) - value, value)


@kernel
def distance(reference: Buffer, other: Buffer, sums: Buffer) -> None:
    for piece in _pieces(reference):
        with _squares(sums) as add:
            for at in piece:
                add(at, other[at] - reference[at], reference[at])


@kernel
def rotate(values: Buffer, out: Buffer, *, group: int) -> None:
    """Both are flat, and whole runs of ``group``.

    ``Backend.rotate`` gives the passes. Those that mix columns 1 and 4 apart stay within a vector,
    and the later ones mix four vectors that lie 16, 64 and so on apart.
    """

    def within(at: Lanes) -> Value:
        x = _mixed_within(widen(values[at]), 1)
        return _mixed_within(x, 4) if group > 4 else x

    if group <= LANES:
        for at in vectors(values.shape[0]):
            out[at] = within(at)
        return
    for first in span(0, values.shape[0], group):
        for stride in (4**digit for digit in range(2, group.bit_length() // 2)):
            for start in span(first, first + group, 4 * stride):
                for at in vectors(stride, start=start):
                    places = [Lanes(at.start + n * stride) for n in range(4)]
                    four = [within(place) if stride == LANES else out[place] for place in places]
                    for place, result in zip(places, _mixed(*four), strict=True):
                        out[place] = result * 0.5


def _mixed(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, ...]:
    return a + b + (c - d), a + b - (c - d), c + d + (a - b), c + d - (a - b)


def _mixed_within(x: Value, stride: int) -> Value:
    """(a, b, c, d) to (a+b, a-b, c+d, c-d), and from those the four results."""
    digits = [lane // stride % 4 for lane in range(LANES)]
    signs = constant([-1.0 if digit % 2 else 1.0 for digit in digits], f32)

    def taken(*order: int) -> Value:
        return x.take(lane + (order[digit] - digit) * stride for lane, digit in enumerate(digits))

    x = x * signs + taken(1, 0, 3, 2)
    return (taken(0, 0, 2, 2) + taken(3, 3, 1, 1) * signs) * 0.5
