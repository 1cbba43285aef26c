"""The kernel of the Hadamard rotation that ``Backend.rotate`` describes."""

from __future__ import annotations

import numpy as np

from ..numbers import Array
from .dsl.jit import kernel
from .dsl.memory import Buffer, Lanes, lanes_at, span, vectors
from .dsl.values import LANES, Value, joined
from .floats import widen

_PAIR = 2 * LANES


def check_runs(values: Array, group: int) -> None:
    """The kernels check no bounds, so their callers do."""
    if values.shape[1] % group:
        raise ValueError(f"{values.shape[1]} columns are not whole runs of {group}")


@kernel
def rotate(values: Buffer, out: Buffer, *, group: int) -> None:
    """Both arrays are flat, and hold whole groups.

    The passes that mix columns 1 and 4 apart work within a pair of vectors. The later passes mix
    four vectors that lie 16, 64 or more columns apart.
    """

    def first_passes(lanes: Lanes) -> Value:
        x = _pass_within(widen(values[lanes]) * group**-0.5, 1)
        return _pass_within(x, 4) if group > 4 else x

    if group <= LANES:
        for lanes in vectors(values.shape[0], size=_PAIR):
            out[lanes] = first_passes(lanes)
        return
    for first in span(0, values.shape[0], group):
        for start in span(first, first + group, 2 * _PAIR):
            pairs = [first_passes(lanes_at(start + offset, _PAIR)) for offset in (0, _PAIR)]
            four = [pair.take(range(n, n + LANES)) for pair in pairs for n in (0, LANES)]
            _store_pass(four, out, start, LANES)
        for stride in (4**digit for digit in range(3, group.bit_length() // 2)):
            for start in span(first, first + group, 4 * stride):
                for column in span(start, start + stride, LANES):
                    four = [out[lanes_at(column + n * stride)] for n in range(4)]
                    _store_pass(four, out, column, stride)


def _store_pass(four: list[Value], out: Buffer, start: Value, stride: int) -> None:
    a, b, c, d = four
    results = a + b + (c - d), a + b - (c - d), c + d + (a - b), c + d - (a - b)
    for number, result in enumerate(results):
        out[lanes_at(start + number * stride)] = result


def _pass_within(x: Value, stride: int) -> Value:
    """Do one pass on lanes that are ``stride`` apart in a pair of vectors.

    One vector takes each a and c, and the other each b and d, so that no lane is idle.
    """
    lefts = [lane for lane in range(_PAIR) if not lane & stride]
    rights = [lane + stride for lane in lefts]
    left, right = x.take(lefts), x.take(rights)
    sums, crossed = left + right, (left - right).take(lane ^ stride for lane in range(LANES))
    return joined(sums + crossed, sums - crossed).take(np.argsort(lefts + rights))
