"""The kernels that choose among scales."""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from ..numbers import Element
from .dsl.jit import kernel
from .dsl.memory import Buffer, Lanes, Variable, span, vectors, when
from .dsl.values import LANES, Value, constant, minimum, where
from .floats import SIGN, level_case, level_place, nearest, widen

WINDOW = 8
"""How many neighbouring picks ``search_levels`` tries at once."""


@kernel
def search(
    values: Buffer,
    row_scales: Buffer,
    candidates: Buffer,
    scales: Buffer,
    picks: Buffer,
    *,
    size: int,
    element: Element,
) -> None:
    """Each lane is another group of ``size`` columns.

    It multiplies by inverses. That can move only a near tie, where the error is the same.
    """
    turned, one = Buffer.zeros(size * LANES, f32), constant(1, f32)
    for row in span(values.shape[0]):
        line, row_inverse = values.row(row), one / row_scales[row]
        for at in vectors(picks.shape[1]):
            firsts = [group * size for group in at.each()]
            for turn in span(size):
                stored = line[[first + turn for first in firsts]]
                turned[Lanes(turn * LANES)] = abs(widen(stored) * row_inverse)
            least, chosen = Variable(np.inf, f32), Variable(picks.row(row)[at], np.uint8)
            for number in span(candidates.shape[0]):
                tried, cost = candidates.row(number).row(row), Variable(0, f32)
                inverse = one / (scale := scales.lookup(tried, at))
                for x in (turned[place] for place in vectors(size * LANES)):
                    error = nearest(minimum(x * inverse, element.largest), element)[1] * scale - x
                    cost.value += error * error
                chosen.value = where(cost.value < least.value, tried[at], chosen.value)
                least.value = minimum(cost.value, least.value)
            picks.row(row)[at] = chosen.value


@kernel
def search_levels(
    values: Buffer,
    row_scales: Buffer,
    candidates: Buffer,
    table: Buffer,
    work: Buffer,
    picks: Buffer,
    *,
    size: int,
    tries: int,
) -> None:
    """Each lane is another pick, from the lowest one that ``picks`` holds at first.

    ``table`` is the levels as [case, pick], so one load has a value's level under all of them.
    """
    scaled, cases, costs = work.row(0), work.row(1).view(i32), Buffer.zeros(WINDOW, f32)
    for row in span(values.shape[0]):
        inverse = constant(1, f32) / row_scales[row]
        for at in vectors(values.shape[1]):
            scaled[at] = x = widen(values.row(row)[at]) * inverse
            cases[at] = level_case(x) * table.shape[1].astype(i32)
        for group in span(picks.shape[1]):
            lowest, cost = picks.row(row)[group], constant([0] * WINDOW, f32)
            for column in (group * size + turn for turn in range(size)):
                window = Lanes(cases[column].astype(np.intp) + lowest.astype(np.intp), None, WINDOW)
                error = table[window].astype(f32) - scaled[column]
                cost += error * error
            costs[Lanes(constant(0, np.intp), None, WINDOW)] = cost
            chosen, *others = (candidates.row(n).row(row)[group] for n in range(tries))
            least = costs[chosen - lowest]
            for tried in others:
                chosen = where(costs[tried - lowest] < least, tried, chosen)
                least = minimum(costs[tried - lowest], least)
            picks.row(row)[group] = chosen


@kernel
def gptq_round(
    columns: Buffer,
    candidates: Buffer,
    feed: Buffer,
    weights: Buffer,
    table: Buffer,
    trial: Buffer,
    work: Buffer,
    picks: Buffer,
    *,
    element: Element | None,
) -> None:
    """Each lane is another row. ``trial`` has room for the columns of one group.

    ``table`` is each pick's scale, or with no ``element`` that of ``Levels``.
    """
    size, width = trial.shape
    scales, errors, cost, least = (work.row(number) for number in range(4))

    def rounded(x: Value, tried: Buffer, at: Lanes) -> Value:
        if element is None:
            places = level_place(x, tried[at]).view(np.uint32)
            return (table[[places.lane(lane) for lane in range(LANES)]] >> 8).astype(f32)
        magnitude = nearest(minimum(abs(x) / scales[at], element.largest), element)[1] * scales[at]
        return (abs(magnitude).view(i32) | (x.view(i32) & SIGN)).view(f32)

    def sweep(lines: Buffer, skipped: Value | int, first: Value, tried: Buffer) -> None:
        """Round the group from column ``first``, and pass its errors to the rest of ``lines``.

        Those lack the first ``skipped`` columns.
        """
        for at in vectors(width):
            cost[at], scales[at] = 0, table.lookup(tried, at) if element else 0
        for column in span(first, first + size):
            line, weight = lines.row(column - skipped), weights[column]
            for at in vectors(width):
                line[at] = result = rounded(x := line[at], tried, at)
                errors[at] = error = x - result
                cost[at] += weight * error * error
            for later in span(column + 1, lines.shape[0] + skipped):
                share, line = feed.row(column)[later], lines.row(later - skipped)
                with when(abs(share) > 0):
                    for at in vectors(width):
                        line[at] -= share * errors[at]

    def choose(group: Value, first: Value, chosen: Buffer) -> None:
        for at in vectors(width):
            least[at] = np.inf
        for number in span(candidates.shape[0]):
            for turn in span(size):
                for at in vectors(width):
                    trial.row(turn)[at] = columns.row(first + turn)[at]
            sweep(trial, first, first, tried := candidates.row(number).row(group))
            for at in vectors(width):
                chosen[at] = where(cost[at] < least[at], tried[at], chosen[at])
                least[at] = minimum(cost[at], least[at])

    for group in span(picks.shape[0]):
        with when(candidates.shape[0] > 1):
            choose(group, group * size, picks.row(group))
        sweep(columns, 0, group * size, picks.row(group))
