"""Dtypes, under the names that safetensors gives them. The whole core uses these names."""

from __future__ import annotations

import math

import numpy as np

from ...kernels.numbers import E4M3, E5M2, INT8, Array, SmallFloat, widen

Shape = tuple[int, ...]

NUMPY = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "u2", "I16": "i2", "U32": "u4", "I32": "i4",
    "U64": "u8", "I64": "i8", "F16": "f2", "F32": "f4", "F64": "f8", "C64": "c8",
    # numpy lacks these dtypes, so an unsigned integer holds their bits.
    "BF16": "u2", "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E4M3FNUZ": "u1", "F8_E5M2FNUZ": "u1",
    "F8_E8M0": "u1",
}  # fmt: skip
BITS = {name: 8 * np.dtype(code).itemsize for name, code in NUMPY.items()}
BITS |= {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
TORCH_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
}  # fmt: skip

COMPUTE = {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}
"""The dtypes that the backends read and write, keyed by the names that users type."""


def _without_negative_zero(element: SmallFloat) -> Array:
    """The value of each code in an FNUZ dtype, where the code of negative zero means NaN."""
    values = element.values.copy()
    values[0x80] = np.nan
    return values


FP8_VALUES = {
    "F8_E4M3": E4M3.values,
    "F8_E5M2": E5M2.values,
    "F8_E4M3FNUZ": _without_negative_zero(SmallFloat(8, 3, bias=8, largest=240.0)),
    "F8_E5M2FNUZ": _without_negative_zero(SmallFloat(8, 2, bias=16, largest=57344.0)),
}
BYTE_VALUES = FP8_VALUES | {
    "F8_E8M0": np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
}
"""For each one-byte float dtype, the float32 values of its 256 codes."""
CODE_VALUES = FP8_VALUES | {"I8": INT8.values}
"""The same for the dtypes in which a quantized weight can store one code per byte."""
WIDE_FLOATS = {"F64", *COMPUTE.values()}
FLOATS = {*WIDE_FLOATS, *FP8_VALUES}


def byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * BITS[dtype] // 8


def to_float32(stored: Array, dtype: str) -> Array:
    """Convert the bytes of a small floating-point tensor to a flat float32 array."""
    typed = stored.ravel().view(NUMPY[dtype])
    with np.errstate(over="ignore"):
        return BYTE_VALUES[dtype][typed] if dtype in BYTE_VALUES else widen(typed)
