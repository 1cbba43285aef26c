"""The vector form of the operations on groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from ..groups import (
    K_BLOCK,
    SMALLEST_FP16,
    CodeRange,
    Counting,
    GroupKernels,
    Multiples,
    Pairs,
    Plane,
)
from ..numbers import Array, Loss
from .dsl.jit import kernel
from .dsl.memory import Buffer, Lanes, Variable, lanes_at, span, tiles
from .dsl.values import LANES, Value, broadcast, constant, maximum, minimum, transposed, where
from .elementwise import squares, with_loss
from .floats import SIGN, nearest_code, widen

_GROUPS_PER_SUM = 128
"""The loss is summed in float32 over this many groups, and in float64 from there on."""


class NumbaGroups(GroupKernels):
    def fit(self, values: Array, codes: CodeRange, ends: Pairs) -> Array:
        groups = values.reshape(-1, codes.group)
        pairs = np.empty((2, len(groups)), f32)
        _fit(groups, pairs, codes=codes, ends=ends)
        return pairs

    def search(self, values: Array, codes: CodeRange, ends: Pairs, counting: Counting) -> Multiples:
        groups = values.reshape(-1, K_BLOCK).reshape(-1, codes.group)
        units, pairs = np.empty((2, 2, len(groups)), f32)
        counts = np.empty(pairs.shape, np.int8)
        _search(groups, units, counts, pairs, codes=codes, ends=ends, counting=counting)
        return Multiples(units[:, :: K_BLOCK // codes.group], counts, pairs)

    def encode(self, values: Array, codes: CodeRange, pairs: Array, bias: int, out: Array) -> Loss:
        groups, target = values.reshape(-1, codes.group), out.reshape(-1, codes.group)
        return with_loss(_encode, groups, pairs, target, codes=codes, bias=bias)

    def pack(self, codes: Array, plane: Plane, blocks: Array) -> None:
        _pack(codes, blocks, plane=plane, count=codes.shape[1])


def _total(terms: Sequence[Value]) -> Value:
    """Four sums run side by side, because each addition must wait for the one before it."""
    a, b, c, d = (reduce(Value.__add__, terms[first::4]) for first in range(4))
    return a + b + (c + d)


def _dot(xs: Sequence[Value], ys: Sequence[Value]) -> Value:
    sums = [x * y for x, y in zip(xs[:4], ys[:4], strict=True)]
    for position in range(4, len(xs)):
        sums[position % 4] = sums[position % 4].add_product(xs[position], ys[position])
    return _total(sums)


class _Tile:
    """Sixteen groups, one in each lane. It holds their first values, their second, and so on."""

    def __init__(self, columns: Sequence[Value]) -> None:
        self._memory, self._size = Buffer.empty(len(columns) * LANES, f32), len(columns)
        for position, column in enumerate(columns):
            self._memory[lanes_at(position * LANES)] = column

    @classmethod
    def of(cls, groups: Buffer, lanes: Lanes, size: int) -> _Tile:
        matrices = (
            transposed([groups.row(group)[lanes_at(first)] for group in lanes.each()])
            for first in range(0, size, LANES)
        )
        return cls([widen(column) for matrix in matrices for column in matrix])

    def load(self) -> list[Value]:
        return [self._memory[lanes_at(position * LANES)] for position in range(self._size)]


def _each(pairs: Pairs) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over constant pairs. Writing its body once for each would compile slowly."""
    table = Buffer.empty(2 * len(pairs), f32)
    for position, number in enumerate(np.ravel(pairs).tolist()):
        table[position] = number
    for start in span(0, 2 * len(pairs), 2):
        yield table[start], table[start + 1]


@kernel
def _fit(groups: Buffer, pairs: Buffer, *, codes: CodeRange, ends: Pairs) -> None:
    for lanes in tiles(groups.shape[0]):
        tile = _Tile.of(groups, lanes, codes.group)
        pairs.row(0)[lanes], pairs.row(1)[lanes] = _best_pair(tile, codes, ends)


def _best_pair(tile: _Tile, codes: CodeRange, ends: Pairs) -> tuple[Value, Value]:
    least, greatest = minimum(_extreme(minimum, tile), 0), _extreme(maximum, tile)
    peak = where(greatest > least * -1, greatest, least)
    sum_x, most = _total(tile.load()), Variable(0, f32)
    if codes.has_offset:
        scale, offset = Variable((greatest - least) / codes.high, f32), Variable(least * -1, f32)
        raised = _Tile([x - least for x in tile.load()])
    else:
        scale, offset = Variable(peak / codes.low, f32), Variable(0, f32)
    for first, second in _each(ends):
        if codes.has_offset:
            slope, xs = (second + codes.high - first) / (greatest - least), raised.load()
            start = broadcast(first, f32, LANES)
            qs = _rounded([start.add_product(x, slope) for x in xs], codes, ends)
            sum_q = _total(qs)
            sum_xq = _dot(xs, qs) + least * sum_q
            new_scale, new_offset = _line(sum_x, sum_q, _dot(qs, qs), sum_xq, codes.group)
        else:
            slope, xs = (first + codes.low) / peak, tile.load()
            qs = _rounded([x * slope for x in xs], codes, ends)
            sum_xq = _dot(xs, qs)
            new_scale, new_offset = sum_xq / _dot(qs, qs), offset.value
        explained = new_scale * sum_xq - new_offset * sum_x
        scale.value = where(explained > most.value, new_scale, scale.value)
        offset.value = where(explained > most.value, new_offset, offset.value)
        most.value = maximum(explained, most.value)
    return scale.value, offset.value


def _extreme(choose: Callable[[Value, Value], Value], tile: _Tile) -> Value:
    xs = tile.load()
    return reduce(choose, (reduce(choose, xs[first::4]) for first in range(4)))


def _rounded(quotients: list[Value], codes: CodeRange, ends: Pairs) -> list[Value]:
    """Round to codes, and keep a NaN. A limit that no trial can pass is not checked."""
    if any(first < -0.49 for first, _ in ends):
        quotients = [where(q < codes.low, constant(codes.low, f32), q) for q in quotients]
    if not codes.has_offset or any(second > 0.49 for _, second in ends):
        quotients = [where(q > codes.high, constant(codes.high, f32), q) for q in quotients]
    return [q.rint() for q in quotients]


def _line(
    sum_x: Value, sum_q: Value, sum_qq: Value, sum_xq: Value, count: int
) -> tuple[Value, Value]:
    """The least-squares pair for x = scale * q - offset, with an offset of at least 0."""
    mean_q, mean_x = sum_q / count, sum_x / count
    variance = sum_qq - sum_q * mean_q
    scale = where(variance > 0, (sum_xq - sum_x * mean_q) / variance, 0)
    offset = scale * mean_q - mean_x
    return where(offset < 0, sum_xq / sum_qq, scale), maximum(offset, 0)


@kernel
def _search(
    groups: Buffer,
    units: Buffer,
    counts: Buffer,
    pairs: Buffer,
    *,
    codes: CodeRange,
    ends: Pairs,
    counting: Counting,
) -> None:
    """A tile holds one or two whole blocks. ``units`` gets each block's pair for all its groups."""
    low, high, moves = counting
    for lanes in tiles(groups.shape[0]):
        tile = _Tile.of(groups, lanes, codes.group)
        own = _best_pair(tile, codes, ends)
        unit = [_to_float16(_block_peak(part, codes) / (low or high)) for part in own]
        start = [minimum(maximum(own[i] / unit[i], low), high).rint() for i in (0, 1)]
        best, least = [Variable(count, f32) for count in start], Variable(np.inf, f32)
        for move in _each(moves) if len(moves) > 1 else ():
            tried = [maximum(minimum(start[i] + move[i], high), low) for i in (0, 1)]
            scale, offset = tried[0] * unit[0], tried[1] * unit[1]
            inverse = constant(1, f32) / scale
            shifted = (x + offset if codes.has_offset else x for x in tile.load())
            errors = [x.add_product(nearest_code(x * inverse, codes), scale * -1) for x in shifted]
            cost = _dot(errors, errors)
            for chosen, count in zip(best, tried, strict=True):
                chosen.value = where(cost < least.value, count, chosen.value)
            least.value = minimum(cost, least.value)
        for row, chosen in enumerate(best):
            units.row(row)[lanes], pairs.row(row)[lanes] = unit[row], chosen.value * unit[row]
            counts.row(row)[lanes] = chosen.value.astype(i32).astype(np.int8)


def _block_peak(numbers: Value, codes: CodeRange) -> Value:
    """Give each lane the number of greatest magnitude among the groups of its block."""
    least, greatest, distance = numbers, numbers, K_BLOCK // codes.group
    while distance := distance // 2:
        others = [lane ^ distance for lane in range(LANES)]
        least = minimum(least, least.take(others))
        greatest = maximum(greatest, greatest.take(others))
    return where(greatest > least * -1, greatest, least)


def _to_float16(numbers: Value) -> Value:
    """See ``to_float16``."""
    normal = ((numbers.view(i32) + 0x1000) & ~0x1FFF).view(f32)
    magnitude = abs((abs(normal) / -SMALLEST_FP16).floor()) * SMALLEST_FP16
    return (magnitude.view(i32) | (numbers.view(i32) & SIGN)).view(f32)


@kernel
def _encode(
    groups: Buffer, pairs: Buffer, out: Buffer, sums: Buffer, *, codes: CodeRange, bias: int
) -> None:
    for first in span(0, groups.shape[0], _GROUPS_PER_SUM):
        with squares(sums) as add:
            for group in span(first, minimum(first + _GROUPS_PER_SUM, groups.shape[0])):
                scale, offset = pairs.row(0)[group], pairs.row(1)[group]
                inverse = constant(1, f32) / scale
                for lanes in map(lanes_at, range(0, codes.group, LANES)):
                    x = widen(groups.row(group)[lanes])
                    q = nearest_code((x + offset) * inverse, codes)
                    out.row(group)[lanes] = (q.astype(np.int32) + bias).astype(np.uint8)
                    add(lanes, q * scale - offset - x, x)


@kernel
def _pack(codes: Buffer, blocks: Buffer, *, plane: Plane, count: int) -> None:
    per_byte, run = 8 // plane.bits, plane.run
    for block in span(codes.shape[0]):
        for first in range(0, count, per_byte * run):
            sources = (codes.row(block)[lanes_at(first + i * run, run)] for i in range(per_byte))
            fields = (
                ((source >> plane.shift) & (2**plane.bits - 1)) << (i * plane.bits)
                for i, source in enumerate(sources)
            )
            target = lanes_at(plane.start + first // per_byte, run)
            blocks.row(block)[target] = reduce(Value.__add__, fields)
