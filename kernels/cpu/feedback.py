"""The compiled loop that rounds columns in turn. Its vectors run across the layer's rows."""

from __future__ import annotations

from numpy import copysign, floor
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint32 as u32

from ..numbers import Array
from .bits import round_magnitude, use_widest_vectors
from .jit import helper, kernel
from .loops import Element

Rule = tuple[Array, Array, Array, Element]
"""The feed, the weights, the scale of each pick, and the element."""


@helper
def _round(line: Array, scales: Array, element: Element, table: Array | None, error: Array) -> None:
    if table is None:  # Settled when compiling.
        for at in range(line.size):
            quotient = abs(line[at]) / scales[at]
            quotient = quotient if quotient < element[2] else element[2]
            magnitude = round_magnitude(quotient, element[0], element[1])[1] * scales[at]
            rounded = copysign(magnitude, line[at])
            error[at], line[at] = line[at] - rounded, rounded
    else:
        for at in range(line.size):
            halves = line[at] * f32(2)
            halves = max(halves if halves < 255 else f32(255), f32(-256))
            rounded = f32(i32(table[u32(i32(scales[at]) + i32(floor(halves)))] >> 8))
            error[at], line[at] = line[at] - rounded, rounded


@helper
def _sweep(
    lines: Array, span: tuple[int, int], picks: Array, rule: Rule, table: Array | None, work: Array
) -> None:
    """Round the first lines, which are the columns ``span``, and pass their errors to the rest."""
    feed, weights, scale_values, element = rule
    scales, error, cost = work[0], work[1], work[2]
    for at in range(picks.size):
        scales[at], cost[at] = scale_values[picks[at]], 0
    for turn in range(span[1] - span[0]):
        _round(lines[turn], scales, element, table, error)
        weight, shares = weights[span[0] + turn], feed[span[0] + turn, span[0] :]
        for at in range(error.size):
            cost[at] += weight * error[at] * error[at]
        for later in range(turn + 1, len(lines)):
            share, line = shares[later], lines[later]
            if share != 0:
                for at in range(line.size):
                    line[at] -= share * error[at]


@kernel
def round_in_turn(
    columns: Array,
    candidates: Array,
    rule: Rule,
    table: Array | None,
    scratch: tuple[Array, Array],
    picks: Array,
) -> None:
    use_widest_vectors()
    trial, work = scratch
    cost, least = work[2], work[3]
    for group in range(len(picks)):
        first, chosen = group * len(trial), picks[group]
        span = first, first + len(trial)
        for number in range(len(candidates) if len(candidates) > 1 else 0):
            for turn in range(len(trial)):
                source, target = columns[first + turn], trial[turn]
                for at in range(source.size):
                    target[at] = source[at]
            tried = candidates[number, group]
            _sweep(trial, span, tried, rule, table, work)
            for at in range(cost.size):
                better = (number == 0) | (cost[at] < least[at])
                chosen[at] = tried[at] if better else chosen[at]
                least[at] = cost[at] if better else least[at]
        _sweep(columns[first:], span, chosen, rule, table, work)
