"""Converting between float32 and narrower floats inside a kernel, by bit arithmetic.

numba has no 16-bit floats on the CPU, so BF16 arrives as ``uint16`` and float16 as ``int16``.
"""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from ..groups import CodeRange
from ..numbers import BF16, Element, Integer, SmallFloat
from .dsl.values import Value, constant, maximum, minimum, where

SIGN = -(1 << 31)
_EXPONENT = 0x7F800000
_FLOAT16 = SmallFloat(bits=16, mantissa_bits=10, bias=15, largest=65504.0)


def widen(stored: Value) -> Value:
    _check(stored.dtype)
    if stored.dtype == f32:
        return stored
    bits = stored.astype(i32)
    if stored.dtype == BF16:
        return (bits << 16).view(f32)
    magnitude = bits & 0x7FFF
    # The exponent's bias goes from 15 to 127, and that of infinity and NaN from 31 to 255.
    rebias = where(magnitude < 0x7C00, constant((127 - 15) << 23, i32), (255 - 31) << 23)
    subnormal = (magnitude.astype(f32) * 2.0**-24).view(i32)
    unsigned = where(magnitude < 0x400, subnormal, (magnitude << 13) + rebias)
    return (unsigned | (bits & SIGN)).view(f32)


def narrow(value: Value, dtype: np.dtype[np.generic]) -> Value:
    """Round float32 to ``dtype``, to nearest with ties to even."""
    _check(dtype)
    if dtype == f32:
        return value
    bits, is_number = value.view(i32), value.equals(value)
    if dtype == BF16:
        to_even = bits + 0x7FFF + ((bits >> 16) & 1)
        return (where(is_number, to_even, 0x7FC00000) >> 16).astype(dtype)
    code, _ = nearest(minimum(abs(value), 65536), _FLOAT16)  # 65536 gets the code of infinity.
    return (where(is_number, code, 0x7E00) | ((bits >> 16) & 0x8000)).astype(dtype)


def _check(dtype: np.dtype[np.generic]) -> None:
    if dtype not in (f32, BF16, np.int16):
        raise TypeError(f"A kernel takes no values of {dtype}.")


def nearest(magnitude: Value, element: Element) -> tuple[Value, Value]:
    """Round a non-negative float32 to ``element``, and return the code and the rounded value.

    It adds a power of two that is so large that the sum's last bit is one step of ``element``. The
    processor then does the rounding, with ties to even, and the sum's low bits count the steps.
    """
    dropped = 23 - element.mantissa_bits
    exponent = constant(element.smallest_normal_bits, i32)
    if not isinstance(element, Integer):
        exponent = maximum(magnitude.view(i32) & _EXPONENT, exponent)
    power = exponent + (dropped << 23)
    total = magnitude + power.view(f32)
    code = total.view(i32) - power + ((exponent - element.smallest_normal_bits) >> dropped)
    return code, total - power.view(f32)


def code_value(code: Value, element: Element) -> Value:
    """Return the float32 value of a code of 8 bits, as ``element.values`` has it."""
    signed = code.view(np.int8).astype(i32)
    if isinstance(element, Integer):
        return signed.astype(f32)
    magnitude = signed & 0x7F
    normal = (magnitude << (23 - element.mantissa_bits)) + ((127 - element.bias) << 23)
    subnormal = magnitude.astype(f32) * 2.0 ** (1 - element.bias - element.mantissa_bits)
    value = where(magnitude < 2**element.mantissa_bits, subnormal, normal.view(f32))
    value = where(normal.view(f32) > element.largest, constant(np.nan, f32), value)
    return (value.view(i32) | (signed & SIGN)).view(f32)


def nearest_code(quotient: Value, codes: CodeRange) -> Value:
    """Round and saturate. A scale of 0 gives NaN here, and then any code will do."""
    return maximum(minimum(quotient, codes.high), codes.low).rint()


def level_case(value: Value) -> Value:
    """Return the column of a ``Levels`` table that holds the level nearest to ``value``."""
    return maximum(minimum(value * 2, 255), -256).floor().astype(i32) + 256


def level_index(value: Value, pick: Value) -> Value:
    """Return the flat index of ``value``'s nearest level in a ``Levels`` table, in row ``pick``."""
    return pick.astype(i32) * 512 + level_case(value)
