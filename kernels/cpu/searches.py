"""The compiled loops that choose among scales. Each lane of their vectors is another group."""

from __future__ import annotations

from numpy import copysign, floor
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint32 as u32

from ..numbers import Array
from .bits import load, round_magnitude, use_widest_vectors
from .jit import helper, kernel
from .loops import Element

Rule = tuple[Array, Array, Array, Element]
"""The feed, the weights, the scale of each pick, and the element."""


@helper
def _levels(line: Array, middles: Array, table: Array, words: Array) -> None:
    """The nearest levels. Only the lookup is left unvectorized."""
    for at in range(line.size):
        halves = line[at] * f32(2)
        halves = max(halves if halves < 255 else f32(255), f32(-256))
        words[at] = i32(floor(halves) + middles[at])
    for at in range(line.size):
        words[at] = table[u32(words[at])] >> 8


@kernel
def search(
    values: Array,
    candidates: Array,
    rule: tuple[Array, Array, Element],
    table: Array | None,
    scratch: tuple[Array, Array],
    picks: Array,
) -> None:
    """It multiplies by inverses. That can move only a near tie, where the error is the same."""
    use_widest_vectors()
    (row_scales, scale_values, element), (lines, work) = rule, scratch
    scales, inverses, cost = work[0], work[1], work[2]
    levels = inverses.view(i32)
    for row in range(len(values)):
        source, chosen, inverse = values[row], picks[row], f32(1) / row_scales[row]
        for turn in range(len(lines)):
            line = lines[turn]
            for at in range(line.size):
                line[at] = load(source[u32(at * len(lines) + turn)]) * inverse
        for number in range(len(candidates)):
            tried = candidates[number, row]
            for at in range(tried.size):
                scales[at] = scale_values[tried[at]]
            for at in range(tried.size):
                inverses[at], cost[at] = f32(1) / scales[at], 0
            for turn in range(len(lines)):
                line = lines[turn]
                if table is None:  # Settled when compiling.
                    for at in range(line.size):
                        quotient = abs(line[at]) * inverses[at]
                        quotient = quotient if quotient < element[2] else element[2]
                        rounded = round_magnitude(quotient, element[0], element[1])[1]
                        error = rounded * scales[at] - abs(line[at])
                        cost[at] += error * error
                else:
                    _levels(line, scales, table, levels)
                    for at in range(line.size):
                        error = f32(levels[at]) - line[at]
                        cost[at] += error * error
            _keep_better(number == 0, tried, chosen, work)


@helper
def _keep_better(first: bool, tried: Array, chosen: Array, work: Array) -> None:
    cost, least = work[2], work[3]
    for at in range(cost.size):
        better = first | (cost[at] < least[at])
        chosen[at] = tried[at] if better else chosen[at]
        least[at] = cost[at] if better else least[at]


@helper
def _round(line: Array, element: Element, table: Array | None, work: Array) -> None:
    scales, error = work[0], work[1]
    if table is None:  # Settled when compiling.
        for at in range(line.size):
            quotient = abs(line[at]) / scales[at]
            quotient = quotient if quotient < element[2] else element[2]
            magnitude = round_magnitude(quotient, element[0], element[1])[1] * scales[at]
            rounded = copysign(magnitude, line[at])
            error[at], line[at] = line[at] - rounded, rounded
    else:
        levels = work[4].view(i32)
        _levels(line, scales, table, levels)
        for at in range(line.size):
            rounded = f32(levels[at])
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
        _round(lines[turn], element, table, work)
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
            _keep_better(number == 0, tried, chosen, work)
        _sweep(columns[first:], span, chosen, rule, table, work)
