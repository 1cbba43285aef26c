"""The operations from which every format is built."""

from __future__ import annotations

import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .numbers import Array, Block, Element, Loss, Packing

Values = Any
"""A numpy array of values, or what the same backend's ``resident`` returned for one."""


class Scales(NamedTuple):
    """One float32 multiplier for each block of a matrix."""

    grid: Array
    block: Block


class Levels(NamedTuple):
    """Codes whose values are INT8 levels, with one set of levels for each group of columns.

    Midpoints between integers are multiples of a half, so floor(2 * value / row scale), cut to
    -256..255, settles the nearest level. Each row of ``table`` holds, for those 512 cases in order,
    level * 256 + code as int16. ``picks`` (uint8) says which row each group takes.
    """

    row_scales: Array
    picks: Array
    table: Array


class Candidates(NamedTuple):
    """The scales that each group of columns may have. The first is the plain one."""

    picks: Array
    """uint8, with one grid for each candidate."""
    scales: Array
    """The scale that each pick stands for."""
    element: Element
    table: Array | None = None
    """As in ``Levels``, for a row scale of 1; it stands in for ``scales`` and ``element``.

    With one, a group's picks are less than 8 apart.
    """


class ErrorFeedback(NamedTuple):
    feed: Array
    """What share of column i's error (value - rounded) is taken from each later column j."""
    weights: Array
    """What each column's squared error costs."""


class _Spare(threading.local):
    """It goes with its thread, and so with the job."""

    def __init__(self) -> None:
        self.memory: dict[int, list[bytearray]] = defaultdict(list)


_SPARE = _Spare()


class Backend(ABC):
    """Arithmetic on 2-D, C-contiguous, non-empty arrays, safe to call from several threads.

    Every backend writes the same bytes: it computes in float32 with IEEE division and no fused
    multiply-add, and rounds to nearest, ties to even. Only sums of squares may differ, in their
    last digits.
    """

    name: str
    device = "cpu"
    threads = 1
    chunk_elements = 1 << 20
    """How many values to pass in one call."""

    @property
    def label(self) -> str:
        return self.name if self.device == "cpu" else f"{self.name} on {self.device}"

    def buffer(self, count: int) -> Array:
        """Bytes that a thread reads into and writes from, again and again."""
        return np.empty(count, np.uint8)

    def scratch(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An array whose memory is used again once it is dropped.

        The system clears fresh memory a page at a time, which takes longer than a kernel's pass.
        """
        size, spare = math.prod(shape) * np.dtype(dtype).itemsize, _SPARE.memory
        size = 1 << (size - 1).bit_length()  # So that few sizes serve all layers.
        memory = spare[size].pop() if spare[size] else bytearray(size)
        array: Array = np.ndarray(shape, dtype, memory)
        weakref.finalize(array, spare[size].append, memory)
        return array

    def on_thread(self) -> AbstractContextManager[object]:
        """Entered by each thread that works with this backend."""
        return nullcontext()

    def is_full(self, error: Exception) -> bool:
        """Whether ``error`` means that the device's memory has run out."""
        return False

    def resident(self, values: Array) -> Values:
        """``values`` where this backend computes, so that several calls share one upload."""
        return values

    @abstractmethod
    def block_amax(self, values: Values, block: Block) -> Array:
        """The largest magnitude in each block, as float32; NaN where the block holds one."""

    @abstractmethod
    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        """Write the code nearest to value / scale, saturating. A zero scale gives zeros."""

    @abstractmethod
    def errors(self, values: Values, scales: Scales, element: Element) -> Array:
        """The squared error that ``encode`` would make in each row, with one scale a row."""

    @abstractmethod
    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        """Write the code of the nearest level, one a byte."""

    @abstractmethod
    def search(self, values: Values, row_scales: Array, candidates: Candidates) -> Array:
        """For each group of 16 or 32 columns, the first of the picks with the least error."""

    @abstractmethod
    def gptq_round(self, columns: Array, feedback: ErrorFeedback, candidates: Candidates) -> Array:
        """Round one column after another, in place, and give each group's cheapest pick.

        Everything is transposed: ``columns`` is [column, row] and the picks [group, row].
        """

    @abstractmethod
    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        """Write ``table[byte] * scale``; the loss is that of rounding to ``out``'s dtype."""

    @abstractmethod
    def rotate(self, values: Values, group: int) -> Values:
        """Each run of ``group`` columns times the regular Hadamard matrix, as resident float32.

        ``group`` is a power of 4. There is one pass for each base-4 digit of a column's place,
        lowest first: (a, b, c, d) becomes (a+b) + (c-d), (a+b) - (c-d), (c+d) + (a-b) and
        (c+d) - (a-b), each halved. The rotation is its own inverse.
        """

    @abstractmethod
    def cast(self, values: Values, out: Array) -> Loss:
        """Round to ``out``'s dtype. A value too large for it becomes infinite."""

    @abstractmethod
    def distance(self, reference: Array, other: Array) -> Loss:
        """How far ``other`` is from ``reference``; both are float32."""
