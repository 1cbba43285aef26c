"""The vector form of the operations on groups."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

import numpy as np
from numpy import float32 as f32

from ..groups import CodeRange, GroupKernels, Multiples, Plane
from ..numbers import Array, Loss
from .dsl.jit import kernel
from .dsl.memory import Buffer, Lanes, Variable, lanes_at, span, tiles
from .dsl.values import LANES, Value, constant, maximum, minimum, transposed, where
from .elementwise import squares
from .floats import nearest_code, widen

_GROUPS_PER_SUM = 128
"""The loss is summed in float32 over this many groups, and in float64 from there on."""


class NumbaGroups(GroupKernels):
    def fit(self, values: Array, codes: CodeRange, ends: Array) -> Array:
        groups = values.reshape(-1, codes.group)
        pairs = np.empty((2, len(groups)), f32)
        _fit(groups, ends, pairs, codes=codes)
        return pairs

    def search(self, values: Array, codes: CodeRange, near: Multiples, moves: Array) -> Array:
        counts = near.counts.copy()
        arguments = values.reshape(-1, codes.group), near.units, moves, counts
        _search(*arguments, codes=codes, low=near.low, high=near.high)
        return counts

    def encode(self, values: Array, codes: CodeRange, pairs: Array, bias: int, out: Array) -> Loss:
        sums = np.zeros(2)
        groups, target = values.reshape(-1, codes.group), out.reshape(-1, codes.group)
        _encode(groups, pairs, target, sums, codes=codes, bias=bias)
        return Loss(*sums.tolist())

    def pack(self, codes: Array, plane: Plane, blocks: Array) -> None:
        _pack(codes, blocks, plane=plane, count=codes.shape[1])


def _total(terms: Iterable[Value]) -> Value:
    return reduce(Value.__add__, terms)


class _Tile:
    """Sixteen groups, one in each lane. Iterating gives their first values, their second, etc."""

    def __init__(self, groups: Buffer, lanes: Lanes, size: int) -> None:
        self._memory, self._size = Buffer.zeros(size * LANES, f32), size
        for first in range(0, size, LANES):
            rows = [groups.row(group)[lanes_at(first)] for group in lanes.each()]
            for position, column in enumerate(transposed(rows), first):
                self._memory[lanes_at(position * LANES)] = widen(column)

    def load(self) -> list[Value]:
        return [self._memory[lanes_at(position * LANES)] for position in range(self._size)]


@kernel
def _fit(groups: Buffer, ends: Buffer, pairs: Buffer, *, codes: CodeRange) -> None:
    for lanes in tiles(groups.shape[0]):
        tile = _Tile(groups, lanes, codes.group)
        least, greatest = minimum(reduce(minimum, tile.load()), 0), reduce(maximum, tile.load())
        peak = where(greatest > least * -1, greatest, least)
        sum_x = _total(tile.load())
        if codes.has_offset:
            scale, offset = (
                Variable((greatest - least) / codes.high, f32),
                Variable(least * -1, f32),
            )
        else:
            scale, offset = Variable(peak / codes.low, f32), Variable(0, f32)
        most = Variable(0, f32)
        for trial in span(ends.shape[0]):
            first, second = ends.row(trial)[0], ends.row(trial)[1]
            if codes.has_offset:
                slope = (second - first) / (greatest - least)
                sum_q, sum_qq, sum_xq = _sums(tile, slope, first - least * slope, codes)
                new_scale, new_offset = _line(sum_x, sum_q, sum_qq, sum_xq, codes.group)
            else:
                _, sum_qq, sum_xq = _sums(tile, first / peak, None, codes)
                new_scale, new_offset = sum_xq / sum_qq, offset.value
            explained = new_scale * sum_xq - new_offset * sum_x
            scale.value = where(explained > most.value, new_scale, scale.value)
            offset.value = where(explained > most.value, new_offset, offset.value)
            most.value = maximum(explained, most.value)
        pairs.row(0)[lanes], pairs.row(1)[lanes] = scale.value, offset.value


def _sums(tile: _Tile, slope: Value, shift: Value | None, codes: CodeRange) -> list[Value]:
    """Round ``x * slope + shift`` to codes q, and return the sums of q, q * q and x * q."""
    sums: list[Value] = []
    for x in tile.load():
        q = nearest_code(x * slope if shift is None else x * slope + shift, codes)
        terms = [q, q * q, x * q]
        sums = list(map(Value.__add__, sums, terms)) if sums else terms
    return sums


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
    moves: Buffer,
    counts: Buffer,
    *,
    codes: CodeRange,
    low: int,
    high: int,
) -> None:
    for lanes in tiles(groups.shape[0]):
        tile = _Tile(groups, lanes, codes.group)
        unit, start = ([pair.row(row)[lanes] for row in (0, 1)] for pair in (units, counts))
        best, least = [Variable(count, f32) for count in start], Variable(np.inf, f32)
        for number in span(moves.shape[0]):
            tried = [maximum(minimum(start[i] + moves.row(number)[i], high), low) for i in (0, 1)]
            scale, offset = tried[0] * unit[0], tried[1] * unit[1]
            inverse = constant(1, f32) / scale
            shifted = (x + offset if codes.has_offset else x for x in tile.load())
            errors = (nearest_code(x * inverse, codes) * scale - x for x in shifted)
            cost = _total(error * error for error in errors)
            for chosen, count in zip(best, tried, strict=True):
                chosen.value = where(cost < least.value, count, chosen.value)
            least.value = minimum(cost, least.value)
        counts.row(0)[lanes], counts.row(1)[lanes] = (chosen.value for chosen in best)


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
            blocks.row(block)[target] = _total(fields)
