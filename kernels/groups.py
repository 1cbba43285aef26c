"""The operations for GGUF's formats, in which a value is ``scale * code - offset``.

Each group of 16 or 32 consecutive values has its own scale and offset. ``values`` may have any
shape. An array of *pairs* is float32 of shape [2, groups]: the scales, and then the offsets.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from .numbers import Array, Loss

K_BLOCK = 256
SMALLEST_FP16 = 2.0**-24
Pairs = tuple[tuple[float, float], ...]


class CodeRange(NamedTuple):
    """The integers that the values of a group are rounded to."""

    group: int
    low: int
    high: int

    @property
    def has_offset(self) -> bool:
        """Only unsigned codes have an offset. With signed ones, the scale may be negative."""
        return self.low == 0


class Multiples(NamedTuple):
    """Pairs that are stored as whole multiples of their block's units, as in the K-quants."""

    units: Array
    """A pair for each block of ``K_BLOCK`` values. float16 holds them, unless they overflow it."""
    counts: Array
    """A pair of int8 for each group, which multiplies the units."""
    pairs: Array


class Counting(NamedTuple):
    """The counts that a K-quant can store, and those that a search tries."""

    low: int
    high: int
    moves: Pairs
    """Each is added to the counts that lie nearest to the group's own pair."""


class Plane(NamedTuple):
    """Where some bits of every code go in a block's bytes.

    A byte takes these bits from several codes that lie ``run`` apart, the first in its lowest bits.
    """

    start: int
    """The position of the plane's first byte in the block."""
    bits: int
    run: int
    shift: int = 0
    """The number of lower bits of the code, which are in another plane."""


class GroupKernels(ABC):
    """Every implementation gives the same bytes, on a processor that has fused multiply-adds.

    A sum within a group is made of four, each of every fourth term in order, as (a + b) + (c + d).
    """

    @abstractmethod
    def fit(self, values: Array, codes: CodeRange, ends: Pairs) -> Array:
        """Return the pair with the least error for each group. No offset is negative.

        Each of ``ends`` is one trial. It maps the ends of the group to the lowest and the highest
        code, plus these two distances. The values are then rounded, and a pair is fitted to them by
        least squares.
        For unsigned codes, the ends are the least value (at most 0) and the greatest. For signed
        codes, the first end is the value of greatest magnitude, and the second is not used.
        """

    @abstractmethod
    def search(self, values: Array, codes: CodeRange, ends: Pairs, counting: Counting) -> Multiples:
        """Fit the pairs, and return the multiples near them that have the least error.

        A block's units are such that its largest scale and offset get the largest counts.
        """

    @abstractmethod
    def encode(self, values: Array, codes: CodeRange, pairs: Array, bias: int, out: Array) -> Loss:
        """Write each value's nearest code plus ``bias``, as one byte."""

    @abstractmethod
    def pack(self, codes: Array, plane: Plane, blocks: Array) -> None:
        """Write one plane of ``codes`` into ``blocks``. Both are uint8, with a row per block."""


def to_float16(numbers: Array) -> Array:
    """Round float32 to values that float16 holds, by bit arithmetic, which is faster in numpy.

    Below the normal range it rounds away from zero, so that tiny weights are not clipped or lost.
    """
    normal = ((numbers.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)
    return np.copysign(np.ceil(np.abs(normal) / SMALLEST_FP16) * SMALLEST_FP16, numbers)
