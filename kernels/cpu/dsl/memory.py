"""Arrays, variables and loops as a kernel sees them.

A loop here is a generator, and its body runs in Python only to write the instructions of one turn.
So what changes from turn to turn must be a ``Variable``, and ``break`` is not allowed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils
from numpy.typing import DTypeLike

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
    """The places in a row that one vector holds."""

    start: Value
    filled: Value | None = None
    """How many of them exist, at a ragged end. The others are read as zeros, and not written."""
    size: int = LANES

    def halved(self) -> Lanes:
        """The places of the bytes that hold these as pairs."""
        filled = None if self.filled is None else self.filled // 2
        return Lanes(self.start // 2, filled, self.size // 2)

    def each(self) -> list[Value]:
        """Past a ragged end, the last place that exists."""
        if self.filled is None:
            return [self.start + lane for lane in range(self.size)]
        return [self.start + minimum(self.filled - 1, lane) for lane in range(self.size)]

    def masked(self, value: Value) -> Value:
        if self.filled is None:
            return value
        return where(constant(list(range(self.size)), np.intp) < self.filled, value, 0)


class Buffer:
    """A C-contiguous array. A place counts through all of it, and no bounds are checked."""

    def __init__(self, pointer: Any, dtype: DTypeLike, shape: tuple[Value, ...]) -> None:
        self._pointer, self.dtype, self.shape = pointer, np.dtype(dtype), shape

    @classmethod
    def zeros(cls, size: int, dtype: DTypeLike) -> Buffer:
        """On the stack."""
        pointer = cgutils.alloca_once(BUILDER.get(), llvm_type(dtype), size)
        buffer = cls(pointer, dtype, (_index(size),))
        cgutils.memset(BUILDER.get(), pointer, _index(size * buffer.dtype.itemsize).code, 0)
        return buffer

    def row(self, number: Index) -> Buffer:
        start = _index(number)
        for side in self.shape[1:]:
            start *= side
        return Buffer(self._address(start), self.dtype, self.shape[1:])

    def view(self, dtype: DTypeLike) -> Buffer:
        """As another dtype of the same size."""
        pointer = BUILDER.get().bitcast(self._pointer, llvm_type(dtype).as_pointer())
        return Buffer(pointer, dtype, self.shape)

    def lookup(self, places: Buffer, at: Lanes) -> Value:
        return self[[places[place] for place in at.each()]]

    def __getitem__(self, at: Index | Lanes | list[Value]) -> Value:
        if isinstance(at, list):
            return stack([self[place] for place in at])
        if not isinstance(at, Lanes):
            return Value(BUILDER.get().load(self._address(at), align=1), self.dtype)
        if at.filled is None:
            return Value(BUILDER.get().load(self._address(at.start, at.size), align=1), self.dtype)
        padded = Buffer.zeros(at.size, self.dtype)
        self._copy(self._address(at.start), padded._pointer, at.filled)
        return padded[Lanes(_index(0), None, at.size)]

    def __setitem__(self, at: Index | Lanes, value: Operand) -> None:
        start, filled, size = at if isinstance(at, Lanes) else (at, None, None)
        code = broadcast(value, self.dtype, size).code
        if filled is None:
            BUILDER.get().store(code, self._address(start, size), align=1)
        else:
            whole = cgutils.alloca_once_value(BUILDER.get(), code)
            self._copy(whole, self._address(start), filled)

    def _address(self, place: Index, lanes: int | None = None) -> Any:
        address = BUILDER.get().gep(self._pointer, [_index(place).code])
        return BUILDER.get().bitcast(address, llvm_type(self.dtype, lanes).as_pointer())

    def _copy(self, source: Any, target: Any, count: Value) -> None:
        cgutils.raw_memcpy(BUILDER.get(), target, source, count.code, self.dtype.itemsize)


class Variable:
    """A vector that outlasts a turn of a loop."""

    def __init__(self, first: Operand, dtype: DTypeLike) -> None:
        self._memory, self._all = Buffer.zeros(LANES, dtype), Lanes(_index(0))
        self.value = broadcast(first, dtype, LANES)

    @property
    def value(self) -> Value:
        return self._memory[self._all]

    @value.setter
    def value(self, value: Value) -> None:
        self._memory[self._all] = value


def span(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """As ``range``, upwards."""
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = (_index(bound).code for bound in (start, stop, step))
    with cgutils.for_range_slice(BUILDER.get(), *bounds) as (number, _):
        yield Value(number, np.intp)


def when(condition: Value) -> AbstractContextManager[None]:
    return BUILDER.get().if_then(condition.code)


def vectors(count: Index, *, start: Index = 0) -> Iterator[Lanes]:
    """``count`` places, a vector at a time. The body is written again for a ragged end."""
    ragged = _index(count) & (LANES - 1)
    end = _index(start) + _index(count) - ragged
    yield from map(Lanes, span(start, end, LANES))
    if isinstance(count, Value) or count % LANES:
        with when(ragged > 0):
            yield Lanes(end, ragged)
