"""The operations for GGUF's formats, in which a value is ``scale * code - offset``.

Each group of 16 or 32 consecutive values has its own scale and offset. ``values`` may have any
shape. An array of *pairs* is float32 of shape [2, groups]: the scales, and then the offsets.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from .numbers import Array, Loss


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
    """Pairs that are stored as whole multiples of a unit, as in the K-quants."""

    units: Array
    counts: Array
    """The pairs that multiply ``units``. They are whole numbers from ``low`` to ``high``."""
    low: int
    high: int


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
    """Sums within a group are taken in order, so every implementation gives the same bytes."""

    @abstractmethod
    def fit(self, values: Array, codes: CodeRange, ends: Array) -> Array:
        """Return the pair with the least error for each group. No offset is negative.

        Each row of ``ends`` is one trial. It has the two unrounded codes that the ends of the group
        are mapped to. The values are then rounded, and a pair is fitted to them by least squares.
        For unsigned codes, the ends are the least value (at most 0) and the greatest. For signed
        codes, the first end is the value of greatest magnitude, and the second is not used.
        """

    @abstractmethod
    def search(self, values: Array, codes: CodeRange, near: Multiples, moves: Array) -> Array:
        """Add each row of ``moves`` to the counts, and return the counts with the least error."""

    @abstractmethod
    def encode(self, values: Array, codes: CodeRange, pairs: Array, bias: int, out: Array) -> Loss:
        """Write each value's nearest code plus ``bias``, as one byte."""

    @abstractmethod
    def pack(self, codes: Array, plane: Plane, blocks: Array) -> None:
        """Write one plane of ``codes`` into ``blocks``. Both are uint8, with a row per block."""
