"""llama.cpp's own encoder, called in its shared library ``libggml-base``."""

from __future__ import annotations

import ctypes

import gguf
import numpy as np
from numpy.typing import NDArray


class LlamaCpp:
    def __init__(self, library: str) -> None:
        self._quantize = ctypes.CDLL(library).ggml_quantize_chunk
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        self._quantize.argtypes = ctypes.c_int, pointer, pointer, count, count, count, pointer
        self._quantize.restype = ctypes.c_size_t

    def encode(
        self,
        values: NDArray[np.float32],
        format: str,
        importance: NDArray[np.float32] | None = None,
    ) -> NDArray[np.uint8]:
        """Encode a matrix. ``importance`` is the mean square of each column's input."""
        kind = gguf.GGMLQuantizationType[format.upper()]
        out = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        weights = None if importance is None else importance.ctypes.data
        self._quantize(kind, values.ctypes.data, out.ctypes.data, 0, *values.shape, weights)
        return out

    def rounded(
        self,
        values: NDArray[np.float32],
        format: str,
        importance: NDArray[np.float32] | None = None,
    ) -> NDArray[np.float32]:
        kind = gguf.GGMLQuantizationType[format.upper()]
        return gguf.dequantize(self.encode(values, format, importance), kind)
