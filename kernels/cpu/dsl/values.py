"""Numbers for use inside a kernel. Their operations have numpy's names and emit LLVM code.

LLVM adapts the vectors to any processor. No instruction has a fast-math flag, so all processors
give the same results, except in ``add_product``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

LANES = 16
BUILDER: ContextVar[Any] = ContextVar("BUILDER")
"""The LLVM builder that receives the instructions while a kernel is compiled."""


def llvm_type(dtype: DTypeLike, lanes: int | None = None) -> Any:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        one = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        one = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return ir.VectorType(one, lanes) if lanes else one


def _operator(**instructions: str) -> Callable[[Value, Operand], Value]:
    """Build a binary operator from its instruction for each dtype kind: ``f``, ``i`` or ``u``."""

    def apply(self: Value, other: Operand) -> Value:
        emit = getattr(BUILDER.get(), instructions[self.dtype.kind])
        return Value(emit(*_alike(self, other)), self.dtype)

    return apply


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    """Build a comparison operator. Its result is false if either operand is NaN."""

    def apply(self: Value, other: Operand) -> Value:
        name = {"f": "fcmp_ordered", "i": "icmp_signed", "u": "icmp_unsigned"}[self.dtype.kind]
        return Value(getattr(BUILDER.get(), name)(sign, *_alike(self, other)), bool)

    return apply


class Value:
    """One number, or a vector of them. Unlike in numpy, dtypes are never converted implicitly."""

    def __init__(self, code: Any, dtype: DTypeLike) -> None:
        self.code, self.dtype = code, np.dtype(dtype)
        self.lanes: int | None = getattr(code.type, "count", None)

    __add__ = _operator(f="fadd", i="add", u="add")
    __sub__ = _operator(f="fsub", i="sub", u="sub")
    __mul__ = _operator(f="fmul", i="mul", u="mul")
    __truediv__ = _operator(f="fdiv")
    __floordiv__ = _operator(i="udiv")  # Only used on indexes, which are never negative.
    __and__ = _operator(i="and_", u="and_")
    __or__ = _operator(i="or_", u="or_")
    __xor__ = _operator(i="xor", u="xor")
    __lshift__ = _operator(i="shl", u="shl")
    __rshift__ = _operator(i="ashr", u="lshr")
    __lt__, __gt__, equals = _comparison("<"), _comparison(">"), _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("It is known only when the kernel runs: use where() or when().")

    def __eq__(self, other: object) -> bool:
        raise TypeError("It is known only when the kernel runs: use equals().")

    def __abs__(self) -> Value:
        return self._call("fabs")

    def floor(self) -> Value:
        return self._call("floor")

    def rint(self) -> Value:
        return self._call("rint")

    def view(self, dtype: DTypeLike) -> Value:
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize if self.lanes else None
        return Value(BUILDER.get().bitcast(self.code, llvm_type(dtype, lanes)), dtype)

    def astype(self, dtype: DTypeLike) -> Value:
        old, new = self.dtype, np.dtype(dtype)
        if "f" in (old.kind, new.kind):
            name = {"ff": "fpext", "if": "sitofp", "fi": "fptosi"}[old.kind + new.kind]
        elif new.itemsize < old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "i" else "zext"
        return Value(getattr(BUILDER.get(), name)(self.code, llvm_type(new, self.lanes)), new)

    def take(self, lanes: Iterable[int]) -> Value:
        order = constant(list(lanes), np.int32).code
        return Value(BUILDER.get().shuffle_vector(self.code, self.code, order), self.dtype)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into one number, by combining the vector's two halves repeatedly."""
        assert self.lanes
        if half := self.lanes // 2:
            return combine(self.take(range(half)), self.take(range(half, 2 * half))).reduce(combine)
        return self.lane(0)

    def lane(self, number: int) -> Value:
        return Value(BUILDER.get().extract_element(self.code, ir.IntType(32)(number)), self.dtype)

    def saturating_add(self, other: Value) -> Value:
        """Add unsigned integers. A sum that would overflow becomes the largest number."""
        return self._call("uadd.sat", other)

    def add_product(self, vector: Value, factor: Value) -> Value:
        """Add ``vector * factor``, with a fused multiply-add if the processor has one."""
        return vector._call("fmuladd", broadcast(factor, self.dtype, self.lanes), self)

    def _call(self, name: str, *others: Value) -> Value:
        builder, type = BUILDER.get(), self.code.type
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        name = f"llvm.{name}.{f'v{self.lanes}' if self.lanes else ''}{element}"
        operands = [value.code for value in (self, *others)]
        signature = ir.FunctionType(type, [type] * len(operands))
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        return Value(builder.call(function, operands), self.dtype)


Operand = Value | float


def constant(numbers: float | list[float] | list[int], dtype: DTypeLike) -> Value:
    lanes = len(numbers) if isinstance(numbers, list) else None
    return Value(llvm_type(dtype, lanes)(np.array(numbers, dtype).tolist()), dtype)


def stack(numbers: list[Value]) -> Value:
    vector = llvm_type(numbers[0].dtype, len(numbers))(ir.Undefined)
    for lane, number in enumerate(numbers):
        vector = BUILDER.get().insert_element(vector, number.code, ir.IntType(32)(lane))
    return Value(vector, numbers[0].dtype)


def joined(first: Value, second: Value) -> Value:
    """Concatenate two vectors of the same length."""
    assert first.lanes
    order = constant(list(range(2 * first.lanes)), np.int32).code
    return Value(BUILDER.get().shuffle_vector(first.code, second.code, order), first.dtype)


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square matrix of vectors, by interleaving its two halves repeatedly."""
    size, half = len(rows), len(rows) // 2
    orders = [
        constant([start + lane // 2 + lane % 2 * size for lane in range(size)], np.int32).code
        for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        rows = [
            Value(BUILDER.get().shuffle_vector(upper.code, lower.code, order), upper.dtype)
            for upper, lower in zip(rows[:half], rows[half:], strict=True)
            for order in orders
        ]
    return rows


def broadcast(value: Operand, dtype: DTypeLike, lanes: int | None) -> Value:
    if not isinstance(value, Value):
        return constant([value] * lanes if lanes else value, dtype)
    if value.dtype != dtype:
        raise TypeError(f"{value.dtype} is not {np.dtype(dtype)}")
    return stack([value]).take([0] * lanes) if lanes and not value.lanes else value


def _alike(*operands: Operand, lanes: int | None = None) -> list[Any]:
    """Return the operands' LLVM values, broadcast to one dtype and one number of lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = lanes or next((value.lanes for value in values if value.lanes), None)
    return [broadcast(operand, values[0].dtype, lanes).code for operand in operands]


def where(condition: Value, then: Value, otherwise: Operand) -> Value:
    choices = _alike(then, otherwise, lanes=condition.lanes)
    return Value(BUILDER.get().select(condition.code, *choices), then.dtype)


def minimum(value: Value, limit: Operand) -> Value:
    """Return the smaller of the two, or ``limit`` if ``value`` is NaN."""
    return where(value < limit, value, limit)


def maximum(value: Value, limit: Operand) -> Value:
    return where(value > limit, value, limit)
