"""The number types that every backend shares.

Values are 2-D numpy arrays of float32, float16 or BF16. numpy has no BF16, so it travels as its
bits, in ``uint16``.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Block = tuple[int, int]
"""Rows and columns that share one scale. Blocks at the lower and right edges may be smaller."""
Packing = Literal["byte", "high_first", "low_first"]
"""One code a byte, or two with the even column in the high or the low half."""

BF16 = np.dtype(np.uint16)


@dataclass(frozen=True)
class Loss:
    """Sums of squares: of the error, and of the values it was measured on."""

    error: float = 0.0
    signal: float = 0.0

    def __add__(self, other: Loss) -> Loss:
        return Loss(self.error + other.error, self.signal + other.signal)

    @property
    def finite(self) -> bool:
        """False after a NaN or an infinity, or a square too large for float32."""
        return math.isfinite(self.error + self.signal)

    @property
    def relative(self) -> float:
        """The relative L2 error. Against all zeros, any error counts as 100%."""
        return math.sqrt(self.error / self.signal) if self.signal else float(self.error > 0)


@dataclass(frozen=True)
class SmallFloat:
    """A sign bit, an exponent and a mantissa, with subnormals."""

    bits: int
    mantissa_bits: int
    bias: int
    largest: float

    @property
    def smallest_normal_bits(self) -> int:
        """The smallest normal value, as the bits of a float32."""
        return (128 - self.bias) << 23

    @cached_property
    def values(self) -> Array:
        """The float32 value of every code. Codes beyond ``largest`` are NaN."""
        exponent, mantissa = np.divmod(np.arange(1 << (self.bits - 1)), 1 << self.mantissa_bits)
        significand = mantissa / (1 << self.mantissa_bits) + (exponent > 0)
        magnitude = significand * 2.0 ** (np.maximum(exponent, 1) - self.bias)
        magnitude[magnitude > self.largest] = np.nan
        return np.concatenate([magnitude, -magnitude]).astype(np.float32)


@dataclass(frozen=True)
class Integer:
    """Two's complement. Encoding is symmetric: it leaves out the most negative value."""

    bits: int
    # Rounding treats it as the subnormals of a float whose steps are 1.
    mantissa_bits = 7
    smallest_normal_bits = (127 + 7) << 23

    @property
    def largest(self) -> float:
        return 2.0 ** (self.bits - 1) - 1

    @cached_property
    def values(self) -> Array:
        half = 1 << (self.bits - 1)
        return np.concatenate([np.arange(half), np.arange(-half, 0)]).astype(np.float32)


Element = SmallFloat | Integer

INT8, INT4 = Integer(8), Integer(4)
E4M3 = SmallFloat(bits=8, mantissa_bits=3, bias=7, largest=448.0)
E5M2 = SmallFloat(bits=8, mantissa_bits=2, bias=15, largest=57344.0)
E2M1 = SmallFloat(bits=4, mantissa_bits=1, bias=1, largest=6.0)


def byte_table(values: Array, packing: Packing = "byte") -> Array:
    """The values that each byte holds, in column order: [256, 1] or [256, 2]."""
    if packing == "byte":
        return values.reshape(256, 1)
    high, low = np.divmod(np.arange(256), 16)
    return values[np.stack([high, low] if packing == "high_first" else [low, high], axis=1)]


def grid_shape(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    """How many blocks cover a matrix, down and across."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def widen(values: Array) -> Array:
    """Values as float32, exactly. For small arrays; backends have ``cast`` for large ones."""
    if values.dtype == BF16:
        return (values.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return values.astype(np.float32)
