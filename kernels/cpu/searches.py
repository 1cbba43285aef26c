"""The kernels that choose each group's scale among candidates."""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from ..groups import CodeRange
from ..numbers import Element
from .dsl.jit import kernel
from .dsl.memory import Buffer, Lanes, Variable, span, vectors, when
from .dsl.values import LANES, Value, constant, minimum, where
from .floats import SIGN, level_case, level_index, nearest, nearest_code, widen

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
    group_size: int,
    element: Element,
) -> None:
    """Choose each group's pick for a float ``element``. Each lane works on a different group.

    It multiplies by reciprocals instead of dividing. That changes the rounding only near a tie,
    where both results have almost the same error.
    """
    transposed = Buffer.zeros(group_size * LANES, f32)
    one = constant(1, f32)
    for row in span(values.shape[0]):
        line, row_inverse = values.row(row), one / row_scales[row]
        for lanes in vectors(picks.shape[1]):
            firsts = [group * group_size for group in lanes.each()]
            for offset in span(group_size):
                stored = line[[first + offset for first in firsts]]
                transposed[Lanes(offset * LANES)] = abs(widen(stored) * row_inverse)
            least, chosen = Variable(np.inf, f32), Variable(picks.row(row)[lanes], np.uint8)
            for number in span(candidates.shape[0]):
                tried, cost = candidates.row(number).row(row), Variable(0, f32)
                scale = scales.lookup(tried, lanes)
                inverse = one / scale
                for column in vectors(group_size * LANES):
                    x = transposed[column]
                    error = nearest(minimum(x * inverse, element.largest), element)[1] * scale - x
                    cost.value += error * error
                chosen.value = where(cost.value < least.value, tried[lanes], chosen.value)
                least.value = minimum(cost.value, least.value)
            picks.row(row)[lanes] = chosen.value


@kernel
def search_levels(
    values: Buffer,
    row_scales: Buffer,
    candidates: Buffer,
    table: Buffer,
    work: Buffer,
    picks: Buffer,
    *,
    group_size: int,
    tries: int,
) -> None:
    """Choose each group's pick for a table of levels. Each lane tries a different pick.

    On entry, ``picks`` holds each group's lowest candidate, and the lanes try the ``WINDOW`` picks
    from there on. ``table`` holds the levels as [case, pick], so one load gives a value's level for
    all of those picks.
    """
    scaled, cases = work.row(0), work.row(1).view(i32)
    costs = Buffer.zeros(WINDOW, f32)
    for row in span(values.shape[0]):
        inverse = constant(1, f32) / row_scales[row]
        for lanes in vectors(values.shape[1]):
            scaled[lanes] = x = widen(values.row(row)[lanes]) * inverse
            cases[lanes] = level_case(x) * table.shape[1].astype(i32)
        for group in span(picks.shape[1]):
            lowest, cost = picks.row(row)[group], constant([0] * WINDOW, f32)
            for column in (group * group_size + offset for offset in range(group_size)):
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
    element: Element | CodeRange | None,
) -> None:
    """Round as ``Backend.gptq_round`` describes. Each lane works on a different row.

    ``trial`` is scratch space for the columns of one group. ``table`` holds each pick's scale or
    pair, or is the table of ``Levels`` if ``element`` is None.
    """
    group_size, width = trial.shape
    scales, offsets, errors, cost, least = (work.row(number) for number in range(5))

    def rounded(x: Value, tried: Buffer, lanes: Lanes) -> Value:
        if element is None:
            indexes = level_index(x, tried[lanes]).view(np.uint32)
            return (table[[indexes.lane(lane) for lane in range(LANES)]] >> 8).astype(f32)
        scale = scales[lanes]
        if isinstance(element, CodeRange):
            return nearest_code((x + offsets[lanes]) / scale, element) * scale - offsets[lanes]
        magnitude = nearest(minimum(abs(x) / scale, element.largest), element)[1] * scale
        return (abs(magnitude).view(i32) | (x.view(i32) & SIGN)).view(f32)

    def sweep(lines: Buffer, skipped: Value | int, first: Value, tried: Buffer) -> None:
        """Round the group that starts at column ``first``, and pass its errors to later columns.

        ``lines`` holds the columns from index ``skipped`` on.
        """
        for lanes in vectors(width):
            scales[lanes] = table.lookup(tried, lanes) if element else 0
            if isinstance(element, CodeRange):
                offsets[lanes] = table.row(1).lookup(tried, lanes)
            cost[lanes] = 0
        for column in span(first, first + group_size):
            line, weight = lines.row(column - skipped), weights[column]
            for lanes in vectors(width):
                x = line[lanes]
                line[lanes] = result = rounded(x, tried, lanes)
                errors[lanes] = error = x - result
                cost[lanes] += weight * error * error
            for later in span(column + 1, lines.shape[0] + skipped):
                share, line = feed.row(column)[later], lines.row(later - skipped)
                with when(abs(share) > 0):
                    for lanes in vectors(width):
                        line[lanes] -= share * errors[lanes]

    def choose(group: Value, first: Value, chosen: Buffer) -> None:
        """Round a copy of the group with each candidate, and put the best picks in ``chosen``."""
        for lanes in vectors(width):
            least[lanes] = np.inf
        for number in span(candidates.shape[0]):
            for offset in span(group_size):
                for lanes in vectors(width):
                    trial.row(offset)[lanes] = columns.row(first + offset)[lanes]
            tried = candidates.row(number).row(group)
            sweep(trial, first, first, tried)
            for lanes in vectors(width):
                chosen[lanes] = where(cost[lanes] < least[lanes], tried[lanes], chosen[lanes])
                least[lanes] = minimum(cost[lanes], least[lanes])

    for group in span(picks.shape[0]):
        with when(candidates.shape[0] > 1):
            choose(group, group * group_size, picks.row(group))
        sweep(columns, 0, group * group_size, picks.row(group))
