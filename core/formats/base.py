"""What a format is: the tensors that hold a weight, and the arithmetic to and from them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ...kernels.backend import Backend, Candidates, Values
from ...kernels.numbers import Array, Loss
from ..base.dtypes import NUMPY, Shape, byte_count
from .gptq import Gptq

Arrays = dict[str, Array]
"""A run of rows in stored form: for each role of the layout, one array row per stripe."""


class Part(NamedTuple):
    """One tensor of a layout.

    Its bytes are equal stripes, one for each ``stripe`` rows of the weight. With no ``stripe``
    it is a constant of the whole layer.
    """

    dtype: str
    shape: Shape
    stripe: int | None = 1

    @property
    def nbytes(self) -> int:
        return byte_count(self.dtype, self.shape)

    def span(self, rows: range, height: int) -> tuple[int, int, int]:
        """The first byte, the end and the number of the stripes for ``rows`` out of ``height``."""
        if self.stripe is None:
            return 0, self.nbytes, 1
        size = self.nbytes // -(-height // self.stripe)
        first, last = rows.start // self.stripe, -(-rows.stop // self.stripe)
        return first * size, last * size, last - first


class LayerSettings(NamedTuple):
    """What is settled for a whole layer before its rows are encoded."""

    best: bool = False
    """Whether to search for the scales with the least error."""
    amax: float | None = None
    codebook: Array | None = None
    gptq: Gptq | None = None
    """With one, the loss that ``encode`` gives is not against the values that it was given."""

    def choose(
        self, values: Values, rotation: int, rows: Array, candidates: Candidates, backend: Backend
    ) -> tuple[Values, Array]:
        """The values to encode, and each group's best pick."""
        if self.gptq:
            return self.gptq.round(values, rotation, rows, candidates, backend)
        return values, backend.search(values, rows, candidates)


class Matmul(Enum):
    """The kinds of matrix multiplication that ComfyUI has GPU kernels for."""

    FP8, MXFP8, NVFP4, INT8, INT4, GROUPED_INT8 = range(6)


class Support(NamedTuple):
    since: tuple[int, ...]
    """The first release of ComfyUI that loads it."""
    matmul: Matmul | None
    """None if every GPU decodes the weight before it multiplies."""


class Format(ABC):
    """Roles are named as ComfyUI names the tensors: ``weight``, ``weight_scale`` and so on."""

    @property
    @abstractmethod
    def id(self) -> str:
        """The same for all variants. For a format that we write, it is the key in ``FORMATS``."""

    @property
    def variant(self) -> str:
        """How it differs from the form that we write, in words, or empty if it does not."""
        return ""

    @property
    def name(self) -> str:
        """For people to read."""
        return f"{self.id} {self.variant}".rstrip()

    @property
    def quantized(self) -> bool:
        return True

    @property
    def bits(self) -> int:
        """The size of one code. Below 8, the stored weight is narrower than the matrix."""
        return 8

    @property
    def column_multiple(self) -> int:
        """What the number of columns must be a multiple of, for the layer to be stored at all."""
        return 1

    @property
    def kernel_multiples(self) -> tuple[int, int]:
        """What comfy-kitchen's GPU kernels need the rows and the columns to be multiples of."""
        return 1, 1

    @property
    def needs_amax(self) -> bool:
        """Whether encoding needs the whole layer's largest magnitude first."""
        return False

    @property
    def can_use_calibration(self) -> bool:
        """Whether a calibration can guide the rounding of the weights."""
        return True

    @property
    def best_by_default(self) -> bool:
        """Whether searching for scales gains so much that it is worth its time."""
        return False

    @property
    def fits_codebook(self) -> bool:
        """Whether the best effort may give a layer a codebook of its own."""
        return False

    @property
    def fallback(self) -> str | None:
        """The next wider format that the same GPUs run, for a layer that cannot take this one."""
        return None

    @property
    def support(self) -> Support | None:
        """Where ComfyUI loads and runs it, or None if ComfyUI has no such format."""
        return None

    @property
    def input_bits(self) -> int:
        """The number of bits that the native matmul rounds the layer's input to."""
        return 8

    @property
    def input_range(self) -> float | None:
        """The largest input that an ``input_scale`` of 1 holds, if the matmul takes one."""
        return None

    @property
    def packed(self) -> bool:
        return self.bits < 8

    @property
    def declaration(self) -> dict[str, Any] | None:
        """How ComfyUI is told of it; None if ComfyUI has no such format."""
        return None

    @abstractmethod
    def layout(self, shape: Shape) -> dict[str, Part]: ...

    @abstractmethod
    def decode(self, parts: Arrays, out: Array, backend: Backend) -> Loss:
        """Fill ``out`` with the values; the loss is that of rounding to its dtype."""

    def for_width(self, columns: int) -> Format:
        """The variant for a layer of this width, which is a multiple of ``column_multiple``."""
        return self

    def fit_codebook(self, sample: Array, layer: Iterable[Array], backend: Backend) -> Array | None:
        """A codebook better than the usual one. ``layer`` gives all rows, and is read lazily."""
        return None

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        """Fill ``parts``. Formats that are only read leave this out."""
        raise NotImplementedError(f"{self.name} is only read")

    def rounded(self, values: Array, settings: LayerSettings, backend: Backend) -> Array:
        """What a whole matrix becomes when it is encoded and decoded."""
        parts = {}
        for role, part in self.layout(values.shape).items():
            _, size, stripes = part.span(range(len(values)), len(values))
            parts[role] = np.empty((stripes, size // stripes), np.uint8).view(NUMPY[part.dtype])
        out = np.empty(values.shape, np.float32)
        self.encode(values, settings, parts, backend)
        self.decode(parts, out, backend)
        return out


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Any tensor as rows along its last axis; a vector is a column."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)
