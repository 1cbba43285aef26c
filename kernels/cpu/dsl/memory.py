"""Arrays, variables and loops for use inside a kernel.

A loop here is a generator. Its Python body runs only to emit the instructions of one iteration. So
a value that changes between iterations must be a ``Variable``, and ``break`` is not allowed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils
from numpy.typing import DTypeLike

from ...numbers import CACHE_LINE
from .values import (
    BUILDER,
    LANES,
    Operand,
    Value,
    broadcast,
    constant,
    llvm_type,
    minimum,
    stack,
    where,
)

Index = Value | int


def _index(number: Index) -> Value:
    return number.astype(np.intp) if isinstance(number, Value) else constant(number, np.intp)


class Lanes(NamedTuple):
    """The consecutive indexes of an array that one vector holds."""

    start: Value
    filled: Value | None = None
    """How many lanes are in use, or None for all. Unused lanes read as zero and are not written."""
    size: int = LANES

    def halved(self) -> Lanes:
        """Return the indexes of the bytes that hold these values when two share a byte."""
        filled = None if self.filled is None else self.filled // 2
        return Lanes(self.start // 2, filled, self.size // 2)

    def times(self, count: int) -> Lanes:
        """Return the indexes of the values in these groups, if each group has ``count``."""
        filled = None if self.filled is None else self.filled * count
        return Lanes(self.start * count, filled, self.size * count)

    def each(self) -> list[Value]:
        """Return each lane's index. Unused lanes repeat the last valid index."""
        if self.filled is None:
            return [self.start + lane for lane in range(self.size)]
        return [self.start + minimum(self.filled - 1, lane) for lane in range(self.size)]

    def masked(self, value: Value) -> Value:
        """Set the unused lanes of ``value`` to zero."""
        if self.filled is None:
            return value
        return where(constant(list(range(self.size)), np.intp) < self.filled, value, 0)


class Buffer:
    """A C-contiguous array. Indexes are flat, and bounds are not checked."""

    def __init__(self, pointer: Any, dtype: DTypeLike, shape: tuple[Value, ...]) -> None:
        self._pointer, self.dtype, self.shape = pointer, np.dtype(dtype), shape

    @classmethod
    def empty(cls, size: int, dtype: DTypeLike) -> Buffer:
        """Allocate a buffer on the stack."""
        pointer = cgutils.alloca_once(BUILDER.get(), llvm_type(dtype), size)
        pointer.align = CACHE_LINE
        return cls(pointer, dtype, (_index(size),))

    @classmethod
    def zeros(cls, size: int, dtype: DTypeLike) -> Buffer:
        buffer = cls.empty(size, dtype)
        cgutils.memset(BUILDER.get(), buffer._pointer, _index(size * buffer.dtype.itemsize).code, 0)
        return buffer

    def row(self, number: Index) -> Buffer:
        start = _index(number)
        for side in self.shape[1:]:
            start *= side
        return Buffer(self._address(start), self.dtype, self.shape[1:])

    def as_row(self) -> Buffer:
        """Return a vector as a matrix of one row."""
        return Buffer(self._pointer, self.dtype, (_index(1), *self.shape))

    def view(self, dtype: DTypeLike) -> Buffer:
        """Reinterpret the buffer as one of the same shape, in a dtype that is no larger."""
        pointer = BUILDER.get().bitcast(self._pointer, llvm_type(dtype).as_pointer())
        return Buffer(pointer, dtype, self.shape)

    def lookup(self, indexes: Buffer, lanes: Lanes) -> Value:
        """Gather ``self[indexes[i]]`` for each index i of ``lanes``."""
        return self[[indexes[i] for i in lanes.each()]]

    def __getitem__(self, index: Index | Lanes | list[Value]) -> Value:
        if isinstance(index, list):
            return stack([self[i] for i in index])
        if not isinstance(index, Lanes):
            return Value(BUILDER.get().load(self._address(index), align=1), self.dtype)
        if index.filled is None:
            return Value(
                BUILDER.get().load(self._address(index.start, index.size), align=1), self.dtype
            )
        padded = Buffer.zeros(index.size, self.dtype)
        self._copy(self._address(index.start), padded._pointer, index.filled)
        return padded[Lanes(_index(0), None, index.size)]

    def __setitem__(self, index: Index | Lanes, value: Operand) -> None:
        start, filled, size = index if isinstance(index, Lanes) else (index, None, None)
        code = broadcast(value, self.dtype, size).code
        if filled is None:
            BUILDER.get().store(code, self._address(start, size), align=1)
        else:
            whole = cgutils.alloca_once_value(BUILDER.get(), code)
            self._copy(whole, self._address(start), filled)

    def _address(self, index: Index, lanes: int | None = None) -> Any:
        address = BUILDER.get().gep(self._pointer, [_index(index).code])
        return BUILDER.get().bitcast(address, llvm_type(self.dtype, lanes).as_pointer())

    def _copy(self, source: Any, target: Any, count: Value) -> None:
        cgutils.raw_memcpy(BUILDER.get(), target, source, count.code, self.dtype.itemsize)


class Variable:
    """A vector that keeps its value from one iteration of a loop to the next."""

    def __init__(self, first: Operand, dtype: DTypeLike, size: int = LANES) -> None:
        self._memory = Buffer.zeros(size, dtype)
        self._all = lanes_at(0, size)
        self.value = broadcast(first, dtype, size)

    @property
    def value(self) -> Value:
        return self._memory[self._all]

    @value.setter
    def value(self, value: Value) -> None:
        self._memory[self._all] = value


def span(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """Emit a loop that works like ``range`` with a positive step."""
    if stop is None:
        start, stop = 0, start
    bounds = (_index(bound).code for bound in (start, stop, step))
    with cgutils.for_range_slice(BUILDER.get(), *bounds) as (number, _):
        yield Value(number, np.intp)


def when(condition: Value) -> AbstractContextManager[None]:
    """Emit an ``if``: the instructions of the block run only if ``condition`` is true."""
    return BUILDER.get().if_then(condition.code)


def vectors(count: Index, *, start: Index = 0, size: int = LANES) -> Iterator[Lanes]:
    """Emit a loop over ``count`` indexes, one vector of ``size`` lanes per iteration.

    The body is emitted a second time for a last vector that is only partly filled.
    """
    remainder = _index(count) & (size - 1)
    end = _index(start) + _index(count) - remainder
    for first in span(start, end, size):
        yield Lanes(first, None, size)
    if isinstance(count, Value) or count % size:
        with when(remainder > 0):
            yield Lanes(end, remainder, size)


def tiles(count: Value) -> Iterator[Lanes]:
    """Like ``vectors``, but the body is emitted only once, which halves the time to compile."""
    for start in span(0, count, LANES):
        yield Lanes(start, minimum(count - start, LANES))


def lanes_at(start: Index, size: int = LANES) -> Lanes:
    return Lanes(_index(start), None, size)
