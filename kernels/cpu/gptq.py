"""The kernel that rounds a block of columns with GPTQ."""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from ..groups import CodeRange
from ..numbers import Element
from .dsl.jit import kernel
from .dsl.memory import Buffer, Lanes, span, vectors, when
from .dsl.values import LANES, Value, minimum, where
from .floats import SIGN, level_index, nearest, nearest_code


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
