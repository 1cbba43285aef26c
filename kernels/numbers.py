"""The number types that every backend shares.

Values are 2-D numpy arrays of float32, float16 or BF16. numpy has no BF16, so a ``uint16`` array
holds its bits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Block = tuple[int, int]
"""The height and width of a block with one scale. The last blocks of a matrix may be smaller."""
Packing = Literal["byte", "high_first", "low_first"]
"""One code per byte, or two per byte with the even column in the high or the low nibble."""

BF16 = np.dtype(np.uint16)
CACHE_LINE = 64
"""A vector that spans two lines of the CPU's cache takes twice as long to load or store."""
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True, slots=True)
class Loss:
    """The sum of the squared errors, and the sum of the squared original values (``signal``)."""

    error: float = 0.0
    signal: float = 0.0

    def __add__(self, other: Loss) -> Loss:
        return Loss(self.error + other.error, self.signal + other.signal)

    @property
    def finite(self) -> bool:
        """False if a value was NaN or infinite, or if a square overflowed float32."""
        return math.isfinite(self.error + self.signal)

    @property
    def is_tiny(self) -> bool:
        """Whether the values are so small that their squares may have become zero in float32."""
        return self.signal < 1e-20

    @property
    def relative(self) -> float:
        """The relative L2 error. If the original is all zeros, any error counts as 100%."""
        return math.sqrt(self.error / self.signal) if self.signal else float(self.error > 0)


@dataclass(frozen=True)
class SmallFloat:
    """A narrow float type with a sign bit, an exponent, a mantissa and subnormals."""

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
    """A two's complement integer type. Encoding is symmetric and never uses the lowest value."""

    bits: int
    # The kernels round integers as if they were the subnormals of a float with a step of 1.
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
    """Return the one or two values that each byte decodes to, as [256, 1] or [256, 2]."""
    if packing == "byte":
        return values.reshape(256, 1)
    high, low = np.divmod(np.arange(256), 16)
    return values[np.stack([high, low] if packing == "high_first" else [low, high], axis=1)]


def grid_shape(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    """How many blocks cover a matrix, down and across."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, alignment: int = CACHE_LINE) -> Array:
    """Like ``np.empty``, at an address that is a multiple of ``alignment``."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % alignment)


def widen(values: Array) -> Array:
    """Convert a small array to float32. For a large one, use a backend's ``cast``."""
    if values.dtype == BF16:
        return (values.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return values.astype(np.float32)


def exact_loss(reference: Array, other: Array) -> Loss:
    """The loss computed in float64. This is slow, but no square overflows or underflows."""
    wide = reference.astype(np.float64).ravel()
    with np.errstate(invalid="ignore"):
        error = other.ravel() - wide
        return Loss(float(np.einsum("i,i", error, error)), float(np.einsum("i,i", wide, wide)))
