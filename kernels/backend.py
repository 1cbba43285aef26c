"""The interface of a backend: the operations from which every format is built.

A *code* is the stored form of one value. A *group* is a run of columns in one row that share a
scale. A *pick* is the byte that selects a group's scale, such as an E4M3 code.
"""

from __future__ import annotations

import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .fused import FusedKernels
from .groups import CodeRange, GroupKernels
from .numbers import (
    CACHE_LINE,
    E4M3,
    INT8,
    Array,
    Block,
    Element,
    Integer,
    Loss,
    Packing,
    byte_table,
)

_LARGEST_E4M3_CODE = 0x7E

Values = Any
"""A numpy array of values, or the result of the same backend's ``resident`` or ``rotate``."""


class Scales(NamedTuple):
    """One float32 multiplier for each block of a matrix."""

    grid: Array
    block: Block


class Levels(NamedTuple):
    """A lookup table for rounding to uneven INT8 levels, as W4A8 and W6A8 do.

    Each group has its own set of levels, and its entry in ``picks`` (uint8) selects the row of
    ``table`` for that set. Midpoints between integers are multiples of 1/2, so the nearest level
    depends only on floor(2 * value / row scale), clamped to -256..255. A row of ``table`` has an
    int16 for each of those 512 cases, in order: level * 256 + code.
    """

    row_scales: Array
    picks: Array
    table: Array


class Candidates(NamedTuple):
    """The scales that GPTQ tries for each group. The first candidate is the default scale."""

    picks: Array
    """The picks to try, as uint8 of shape [candidate, row, group]."""
    scales: Array
    """The scale that each pick stands for."""
    element: Element | CodeRange
    """With a ``CodeRange``, the picks are int32, and ``scales`` is an array of pairs."""
    table: Array | None = None
    """A table as in ``Levels``. If it is given, ``scales`` and ``element`` are ignored."""

    def group_size(self, width: int) -> int:
        """The columns in a group, or 0 if there is no choice and the group is the whole row."""
        return width // self.picks.shape[2] if len(self.picks) > 1 or self.picks.shape[2] > 1 else 0


class Neighbours(NamedTuple):
    """The E4M3 scales that a search tries for each group of 16 columns: the default, and others."""

    picks: Array
    """Each group's default pick, as uint8 of shape [row, group]."""
    top_level: float
    """The default is the pick whose scale is nearest to the group's amax divided by this."""
    steps: tuple[int, ...]
    """At most seven offsets from the default pick. One that leads to no valid scale is skipped."""
    element: Element
    table: Array | None = None
    """A table as in ``Levels``. If it is given, ``element`` is ignored."""

    def candidates(self) -> Candidates:
        moved = self.picks + np.array([0, *self.steps], np.int8).view(np.uint8)[:, None, None]
        np.copyto(moved, self.picks, where=moved > _LARGEST_E4M3_CODE)
        return Candidates(moved, E4M3.values, self.element, self.table)


class GptqStep(NamedTuple):
    """What GPTQ needs to round one block of columns. All is listed in the order of rounding.

    Each row has a *carried error*: a short vector that sums up the changes in the earlier blocks.
    """

    start: int
    """The block's first column."""
    order: Array
    """Each column's position in the block, as int32. The columns of a group stay together."""
    feed: Array
    """``feed[j, i]`` times column i's error (value - rounded) is added to each later column j."""
    weights: Array
    """The weight of each column's squared error, when candidates are compared."""
    correction: Array
    """This matrix times the carried error is added to the columns before they are rounded."""
    factor: Array
    """This matrix times the columns' change (rounded - original) is added to the carried error."""


class _Spare(threading.local):
    """A thread's unused scratch memory, by size. It is freed when the job's threads end."""

    def __init__(self) -> None:
        self.memory: dict[int, list[tuple[bytearray, int]]] = defaultdict(list)


_SPARE = _Spare()


def _aligned_memory(size: int) -> tuple[bytearray, int]:
    """Return memory, and the offset in it at which a line of the CPU's cache begins.

    If it were a numpy array, a view of a scratch array would not keep that array alive.
    """
    memory = bytearray(size + CACHE_LINE)
    return memory, -np.frombuffer(memory, np.uint8).ctypes.data % CACHE_LINE


class Decoder(ABC):
    """The operations that formats are decoded with."""

    fused: FusedKernels | None = None
    """Faster forms of the commonest sequences of operations, if there are any."""

    def scratch(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an uninitialized array whose memory is reused after the array is dropped.

        The system zeroes fresh memory page by page, which takes longer than a kernel's pass.
        """
        spare = _SPARE.memory
        size = math.prod(shape) * np.dtype(dtype).itemsize
        size = 1 << (size - 1).bit_length()  # Round up, so that a few sizes serve all layers.
        memory = spare[size].pop() if spare[size] else _aligned_memory(size)
        array: Array = np.ndarray(shape, dtype, *memory)
        weakref.finalize(array, spare[size].append, memory)
        return array

    @abstractmethod
    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        """Write ``table[byte] * scale``, and return the loss of rounding it to ``out``'s dtype."""

    def decode_elements(self, codes: Array, scales: Scales, element: Element, out: Array) -> Loss:
        """Decode codes of 8 bits. A backend may compute their values instead of looking them up."""
        return self.decode(codes, scales, byte_table(element.values), out)

    @abstractmethod
    def rotate(self, values: Values, group: int) -> Values:
        """Multiply each run of ``group`` columns by the normalized regular Hadamard matrix.

        The result is float32 on the backend's device. ``group`` is a power of 4, and the values are
        first divided by its square root. Then there is one pass for each base-4 digit of a column's
        index, lowest first: (a, b, c, d) becomes (a+b) + (c-d), (a+b) - (c-d), (c+d) + (a-b) and
        (c+d) - (a-b). The rotation is its own inverse.
        """

    @abstractmethod
    def cast(self, values: Values, out: Array) -> Loss:
        """Round to ``out``'s dtype. A value too large for it becomes infinite."""

    @abstractmethod
    def round_to_int8(self, values: Array, out: Array) -> None:
        """Write the bytes of the nearest integers from -127 to 127."""


class Backend(Decoder):
    """Arithmetic on 2-D, C-contiguous, non-empty arrays, safe to call from several threads.

    Every backend writes the same bytes: it computes in float32 with IEEE division and no fused
    multiply-add, and rounds to nearest, ties to even. Only sums of squares and GPTQ's matrix
    products may differ, in their last digits. ``GroupKernels`` has a rule of its own.
    """

    name: str
    groups: GroupKernels
    """The operations for GGUF's formats."""
    device = "cpu"
    threads = 1
    chunk_elements = 1 << 20
    """How many values to pass in one call."""

    @property
    def label(self) -> str:
        return self.name if self.device == "cpu" else f"{self.name} on {self.device}"

    def buffer(self, count: int) -> Array:
        """Allocate ``count`` bytes that a thread reuses for reading and writing files."""
        return np.empty(count, np.uint8)

    def on_thread(self) -> AbstractContextManager[object]:
        """Return a context that each thread enters before it uses this backend."""
        return nullcontext()

    def is_full(self, error: Exception) -> bool:
        """Whether ``error`` means that the device's memory has run out."""
        return False

    def resident(self, values: Array) -> Values:
        """Move ``values`` to this backend's device, so that several calls share one upload."""
        return values

    @abstractmethod
    def block_amax(self, values: Values, block: Block) -> Array:
        """Return each block's largest magnitude as float32, or NaN if the block holds a NaN."""

    @abstractmethod
    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        """Write the code nearest to value / scale, saturating. A zero scale gives zeros."""

    @abstractmethod
    def errors(self, values: Values, row_scales: Array, element: Integer) -> Array:
        """Return each row's squared error with each of its scales. Both are [row, candidate]."""

    @abstractmethod
    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        """Write the code of each value's nearest level, one code per byte."""

    @abstractmethod
    def search(self, values: Values, row_scales: Array, neighbours: Neighbours) -> Array:
        """Return the pick with the least error for each group. On a tie, the earlier one wins.

        The values are divided by ``row_scales`` first. A backend may estimate the errors, as long
        as that raises the total by less than 0.1%.
        """

    @abstractmethod
    def gptq_round(
        self, values: Array, row_scales: Array, steps: Sequence[GptqStep], candidates: Candidates
    ) -> Array:
        """Round float32 values in place, passing each column's error on to the later ones.

        The values are divided by ``row_scales`` before, and multiplied by them after. Returns each
        group's pick with the least weighted error.
        """

    def pack_plane(self, codes: Array, width: int, shift: int, start: int, out: Array) -> None:
        """Pack ``width`` bits of each code, from bit ``shift``, into ``out`` from column ``start``.

        The first code goes into the lowest bits. The rows hold a multiple of 128 codes.
        """
        count = 8 // width
        words = codes.view(f"<u{count}") >> shift
        fields = ((words >> (8 * n) & (2**width - 1)) << (width * n) for n in range(count))
        out[:, start : start + words.shape[1]] = sum(fields)

    def round_to_int8(self, values: Array, out: Array) -> None:
        one = Scales(np.ones((1, 1), np.float32), (out.shape[0], out.shape[1]))
        self.encode(values, one, INT8, "byte", out)

    @abstractmethod
    def distance(self, reference: Array, other: Array) -> Loss:
        """Return the loss of ``other``, which is float32, relative to ``reference``."""
