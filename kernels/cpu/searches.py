"""The kernels that compare the errors of several scales."""

from __future__ import annotations

from functools import reduce

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint16 as u16

from ..numbers import Array, Element, Integer
from .dsl.jit import kernel
from .dsl.memory import Buffer, Variable, lanes_at, span, vectors, when
from .dsl.values import LANES, Value, constant, maximum, minimum
from .floats import level_index, nearest, widen

PICKS = 128
TRIES = 8
_GREATEST_DEFAULT_COST = 4095
"""Sixteen such costs fit in 16 bits, so the default scale's sum never saturates."""


def check_picks(values: Array, picks: Array) -> None:
    """The kernels check no bounds, so their callers do."""
    if picks.dtype != np.uint8 or values.shape != (len(picks), LANES * picks.shape[1]):
        given = f"{picks.shape} picks of {picks.dtype}"
        raise ValueError(f"{given} are not one for each 16 of {values.shape}, in uint8")


@kernel
def errors(values: Buffer, scales: Buffer, out: Buffer, *, element: Integer, tries: int) -> None:
    """Sum the squared errors of all of a row's scales in one pass.

    It multiplies by reciprocals instead of dividing. That changes the rounding only near a tie,
    where both results have almost the same error.
    """
    for row in span(values.shape[0]):
        line, tried = values.row(row), [scales.row(row)[number] for number in range(tries)]
        inverses = [constant(1, f32) / scale for scale in tried]
        totals = [Variable(0, f32) for _ in tried]
        for lanes in vectors(line.shape[0]):
            magnitude = abs(widen(line[lanes]))
            for inverse, total in zip(inverses, totals, strict=True):
                quotient = magnitude * inverse
                error = minimum(quotient, element.largest).rint() - quotient
                total.value += error * error
        for number, (scale, total) in enumerate(zip(tried, totals, strict=True)):
            out.row(row)[number] = total.value.reduce(Value.__add__) * scale * scale


@kernel
def search(
    values: Buffer,
    row_scales: Buffer,
    tried: Buffer,
    lookup: Buffer,
    densities: Buffer,
    costs: Buffer,
    is_ready: Buffer,
    offsets: Buffer,
    picks: Buffer,
    *,
    element: Element | None,
    bins: int,
) -> None:
    """Replace each group's default pick with the one of ``tried[pick]`` that has the least error.

    The range of values that goes with a default pick is divided into ``bins``, with
    ``densities[pick]`` of them to a unit. ``costs[pick, bin]`` holds the squared error of the bin's
    centre with each candidate, so a value costs one load and one addition for all of them. A pick's
    costs are computed when it first occurs, which ``is_ready[pick]`` records for later calls.

    ``lookup`` holds each pick's scale, or is the table of ``Levels`` if ``element`` is None. Only
    such levels may depend on the sign. ``offsets`` is scratch space.
    """
    zero_bin = 0 if element else bins // 2
    exact = Buffer.zeros(bins * TRIES, f32)

    def prepare(pick: Value) -> None:
        candidates = [tried.row(pick)[number] for number in range(TRIES)]
        greatest = Variable(0, f32, TRIES)
        for index in span(bins):
            x = (index - zero_bin).astype(f32) / densities[pick]
            if element:
                scale = lookup[candidates]
                rounded = nearest(minimum(x / scale, element.largest), element)[1] * scale
            else:
                rounded = (lookup[[level_index(x, one) for one in candidates]] >> 8).astype(f32)
            exact[lanes_at(index * TRIES, TRIES)] = square = (rounded - x) * (rounded - x)
            greatest.value = maximum(square, greatest.value)
        unit = greatest.value.lane(0) / _GREATEST_DEFAULT_COST
        for lanes in vectors(bins * TRIES):
            costs.row(pick)[lanes] = (
                minimum(exact[lanes] / unit + 0.5, 65535).astype(i32).astype(u16)
            )
        is_ready[pick] = 1

    for row in span(values.shape[0]):
        line, chosen = values.row(row), picks.row(row)
        inverse = constant(1, f32) / row_scales[row]
        for group in span(chosen.shape[0]):
            lanes, pick = lanes_at(group * LANES), chosen[group] & (PICKS - 1)
            with when(is_ready[pick] < 1):
                prepare(pick)
            x = widen(line[lanes]) * inverse * densities[pick]
            position = abs(x) + 0.5 if element else maximum(x + (zero_bin + 0.5), 0)
            offsets[lanes] = minimum(position, bins - 1).astype(i32).view(np.uint32) * TRIES
        for group in span(chosen.shape[0]):
            pick = chosen[group] & (PICKS - 1)
            starts = (offsets[group * LANES + lane] for lane in range(LANES))
            cost = reduce(
                Value.saturating_add, (costs.row(pick)[lanes_at(n, TRIES)] for n in starts)
            )
            # Each candidate's number replaces the lowest bits of its cost, so the least is both.
            numbered = cost & (65536 - TRIES) | constant(list(range(TRIES)), u16)
            chosen[group] = tried.row(pick)[numbered.reduce(minimum) & (TRIES - 1)]
