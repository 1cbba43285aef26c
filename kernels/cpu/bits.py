"""Scalar steps of the loops, written without branches so that LLVM vectorizes them.

numba has no 16-bit floats on the CPU: BF16 arrives as ``uint16`` and float16 as ``int16``. It also
widens integer arithmetic to 64 bits; the ``i32`` around each step keeps the vector lanes narrow.
"""

from __future__ import annotations

from typing import Any

from numba import types
from numba.extending import intrinsic, overload
from numpy import float32 as f32
from numpy import int32 as i32

from .jit import OPTIONS, helper

MAGNITUDE = 0x7FFFFFFF
EXPONENT = 0x7F800000


def _reinterpret(source: Any, target: Any) -> Any:
    def reinterpret(typing_context: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), emit

    return intrinsic(reinterpret)


bits_of = _reinterpret(types.float32, types.int32)
from_bits = _reinterpret(types.int32, types.float32)


@intrinsic
def add_square(typing_context: Any, total: Any, value: Any) -> Any:
    """``total + value**2``, in any order: the one place where fast math is allowed."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = ("reassoc", "contract", "nsz")
        square = builder.fmul(arguments[1], arguments[1], flags=flags)
        return builder.fadd(arguments[0], square, flags=flags)

    return types.float32(types.float32, types.float32), emit


@intrinsic
def use_widest_vectors(typing_context: Any) -> Any:
    """LLVM stops at 256 bits on most processors that have 512, which costs these loops a third."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # llvmlite's own add() knows no attributes with values.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        set.add(builder.function.attributes, '"min-legal-vector-width"="512"')
        return context.get_dummy_value()

    return types.none(), emit


@helper
def round_magnitude(magnitude: f32, dropped_bits: i32, smallest_normal: i32) -> tuple[i32, f32]:
    """The code and the value nearest to ``magnitude`` in a float with a shorter mantissa.

    Adding a power of two whose last bit is one step of the small float makes the processor round,
    ties to even, and leaves the number of steps in the sum's low bits.
    """
    exponent = max(i32(bits_of(magnitude) & EXPONENT), smallest_normal)
    power = i32(exponent + i32(dropped_bits << 23))
    total = magnitude + from_bits(power)
    steps = i32(bits_of(total) - power)
    code = i32(steps + i32(i32(exponent - smallest_normal) >> (dropped_bits & 31)))
    return code, total - from_bits(power)


def _from_bf16(value: Any) -> Any:
    return from_bits(i32(i32(value) << 16))


def _from_f16(value: Any) -> Any:
    magnitude = i32(value & 0x7FFF)
    rebias = i32(224 << 23) if magnitude >= 0x7C00 else i32(112 << 23)
    normal = i32(i32(magnitude << 13) + rebias)
    subnormal = bits_of(f32(magnitude) * f32(2.0**-24))
    return from_bits(i32((subnormal if magnitude < 0x400 else normal) | i32(value & ~MAGNITUDE)))


def _to_bf16(value: Any, like: Any) -> Any:
    bits = bits_of(value)
    rounded = i32(bits + 0x7FFF + ((bits >> 16) & 1))
    return types.uint16((rounded if value == value else i32(0x7FC00000)) >> 16)


def _to_f16(value: Any, like: Any) -> Any:
    code, _ = round_magnitude(min(abs(value), f32(65536)), i32(13), i32(113 << 23))
    code = code if value == value else i32(0x7E00)
    return types.int16(code | ((bits_of(value) >> 16) & 0x8000))


def load(value: Any) -> Any:
    """A stored value as float32. Compiled code only."""


def store(value: Any, like: Any) -> Any:
    """A float32 rounded to the dtype of the array ``like``. Compiled code only."""


@overload(load, jit_options=OPTIONS)
def _load(value: Any) -> Any:
    def unchanged(value: Any) -> Any:
        return value

    return {types.uint16: _from_bf16, types.int16: _from_f16, types.float32: unchanged}[value]


@overload(store, jit_options=OPTIONS)
def _store(value: Any, like: Any) -> Any:
    def unchanged(value: Any, like: Any) -> Any:
        return value

    return {types.uint16: _to_bf16, types.int16: _to_f16, types.float32: unchanged}[like.dtype]
