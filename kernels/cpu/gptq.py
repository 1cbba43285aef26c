"""The kernel that rounds a block of columns with GPTQ.

It takes a *tile* of sixteen rows at a time, transposed, so that a vector is one column of the tile.
The tile stays in the nearest cache from loading to storing.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from ..groups import CodeRange
from ..numbers import Element
from .dsl.jit import has_wide_registers, kernel
from .dsl.memory import Buffer, Variable, lanes_at, span, tiles
from .dsl.values import LANES, Value, constant, minimum, transposed, where
from .floats import SIGN, level_index, nearest, nearest_code

_AT_ONCE = 8 if has_wide_registers() else 4
"""A matrix product makes this many columns at once: enough to keep the multipliers busy."""

Rounding = Callable[[Value], Value]


class _Columns:
    """A buffer of whole vectors, one for each column of a tile."""

    def __init__(self, memory: Buffer) -> None:
        self._memory = memory

    def __getitem__(self, column: Value) -> Value:
        return self._memory[lanes_at(column * LANES)]

    def __setitem__(self, column: Value, value: Value) -> None:
        self._memory[lanes_at(column * LANES)] = value


class _Trial:
    """The result of rounding a panel of columns with one candidate."""

    def __init__(self, columns: int) -> None:
        self.rounded = _Columns(Buffer.zeros(columns * LANES, f32))
        self.errors = _Columns(Buffer.zeros(columns * LANES, f32))


@kernel
def gptq_step(
    values: Buffer,
    row_scales: Buffer,
    start: Value,
    order: Buffer,
    feed: Buffer,
    weights: Buffer,
    correction: Buffer,
    factor: Buffer,
    candidates: Buffer,
    table: Buffer,
    carried_errors: Buffer,
    work: Buffer,
    picks: Buffer,
    *,
    element: Element | CodeRange | None,
    group: int,
    tries: int,
) -> None:
    """Do one ``GptqStep`` on all rows. ``group`` is 0 if a whole row has one pick.

    ``table`` holds each pick's scale or pair, or is the table of ``Levels`` if ``element`` is None.
    ``carried_errors`` is [tile, rank, lane]. ``work`` is scratch space of shape [3, column, lane].
    """
    count, rank = correction.shape
    original, current, errors = (_Columns(work.row(number)) for number in range(3))
    panel = group or LANES
    trials = [_Trial(panel) for _ in range(tries)]

    def round_panel(first: Value, tried: list[Value]) -> Value:
        """Round the panel of columns from ``first`` with each vector of picks, and keep the best.

        The trials go side by side, because each column must wait for the one before it.
        """
        stop = minimum(first + panel, count)
        roundings = [_rounding(pick, table, element) for pick in tried]
        costs = [Variable(0, f32) for _ in tried]
        for column in span(first, stop):
            fed = [Variable(current[column], f32) for _ in tried]
            for earlier in span(first, column):
                for x, trial in zip(fed, trials, strict=True):
                    error = trial.errors[earlier - first]
                    x.value = x.value.add_product(error, feed.row(column)[earlier])
            for x, rounding, cost, trial in zip(fed, roundings, costs, trials, strict=True):
                trial.rounded[column - first] = rounded = rounding(x.value)
                trial.errors[column - first] = error = x.value - rounded
                cost.value = cost.value.add_product(error * error, weights[column])
        choose = _chooser([cost.value for cost in costs])
        for column in span(first, stop):
            current[column] = choose([trial.rounded[column - first] for trial in trials])
            errors[column] = choose([trial.errors[column - first] for trial in trials])
        return choose(tried)

    for tile in tiles(values.shape[0]):
        rows, carried = tile.each(), _Columns(carried_errors.row(tile.start // LANES))
        scales = row_scales[rows]
        _load(values, rows, start, count, errors)  # No errors exist yet, so their space is free.
        for column in span(count):
            original[column] = current[column] = errors[order[column]] / scales
        _add_product(current, constant(0, np.intp), count, correction, carried, rank)
        for first in span(0, count, panel):
            _add_product(current, first, minimum(first + panel, count), feed, errors, first)
            index = (start + order[first].astype(np.intp)) // group if group else 0
            places = [row * picks.shape[1] + index for row in rows]
            best = round_panel(first, [candidates.row(number)[places] for number in range(tries)])
            for lane, place in enumerate(places):
                picks[place] = best.lane(lane)
        for column in span(count):
            errors[order[column]] = current[column] * scales
            current[column] -= original[column]
        _store(errors, values, rows, start, count)
        _add_product(carried, constant(0, np.intp), rank, factor, current, count)


def _chooser(costs: list[Value]) -> Callable[[list[Value]], Value]:
    """Return a function that takes, in each lane, the option with the least of these costs."""
    least, improves = minimum(costs[0], np.inf), []
    for cost in costs[1:]:
        improves.append(cost < least)
        least = minimum(cost, least)

    def choose(options: list[Value]) -> Value:
        chosen = options[0]
        for is_better, option in zip(improves, options[1:], strict=True):
            chosen = where(is_better, option, chosen)
        return chosen

    return choose


def _rounding(picks: Value, table: Buffer, element: Element | CodeRange | None) -> Rounding:
    """Return a function that rounds each lane with the scale, pair or levels of its pick."""
    if element is None:
        indexes = Buffer.zeros(LANES, np.uint32)

        def to_level(x: Value) -> Value:
            indexes[lanes_at(0)] = level_index(x, picks).view(np.uint32)
            return (table.lookup(indexes, lanes_at(0)) >> 8).astype(f32)

        return to_level
    each = [picks.lane(lane) for lane in range(LANES)]
    scale = table[each]
    inverse = constant(1, f32) / scale
    if isinstance(element, CodeRange):
        offset = table.row(1)[each]
        return lambda x: nearest_code((x + offset) * inverse, element) * scale - offset

    def to_element(x: Value) -> Value:
        magnitude = nearest(minimum(abs(x) * inverse, element.largest), element)[1] * scale
        return (magnitude.view(i32) | (x.view(i32) & SIGN)).view(f32)

    return to_element


def _add_product(
    out: _Columns, first: Value, stop: Value, matrix: Buffer, terms: _Columns, count: Value
) -> None:
    """Add ``matrix[j, :count] @ terms[:count]`` to ``out[j]``, for j from ``first`` to ``stop``."""
    for start in span(first, stop, _AT_ONCE):
        columns = [minimum(start + offset, stop - 1) for offset in range(_AT_ONCE)]
        totals = [Variable(out[column], f32) for column in columns]
        for term in span(count):
            for column, total in zip(columns, totals, strict=True):
                total.value = total.value.add_product(terms[term], matrix.row(column)[term])
        for column, total in zip(columns, totals, strict=True):
            out[column] = total.value


def _load(values: Buffer, rows: list[Value], start: Value, count: Value, out: _Columns) -> None:
    whole = count & -LANES
    for first in span(0, whole, LANES):
        square = [values.row(row)[lanes_at(start + first)] for row in rows]
        for offset, column in enumerate(transposed(square)):
            out[first + offset] = column
    for last in span(whole, count):
        out[last] = values[[row * values.shape[1] + start + last for row in rows]]


def _store(tile: _Columns, values: Buffer, rows: list[Value], start: Value, count: Value) -> None:
    whole = count & -LANES
    for first in span(0, whole, LANES):
        square = [tile[first + offset] for offset in range(LANES)]
        for row, line in zip(rows, transposed(square), strict=True):
            values.row(row)[lanes_at(start + first)] = line
    for last in span(whole, count):
        for lane, row in enumerate(rows):
            values.row(row)[start + last] = tile[last].lane(lane)
