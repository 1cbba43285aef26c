"""The base class of formats. A format defines a weight's tensors, and how to encode and decode."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...kernels.backend import Backend, Decoder, Neighbours, Values
from ...kernels.numbers import Array, Loss
from ..base.dtypes import NUMPY, Shape, byte_count
from .gptq import Gptq

Arrays = dict[str, Array]
"""Some rows of a weight in stored form: one array per role, with one array row per stripe."""


@dataclass(frozen=True)
class Part:
    """One of the tensors that store a weight, such as its codes or its scales.

    The tensor's bytes divide into stripes of equal size, and each stripe belongs to ``stripe`` rows
    of the weight. If ``stripe`` is None, the tensor belongs to the whole layer.
    """

    dtype: str
    shape: Shape
    stripe: int | None = 1
    expert_rows: int | None = None
    """In a bank of experts, the rows of each. The tensor's first axis then counts the experts."""

    @cached_property
    def nbytes(self) -> int:
        return byte_count(self.dtype, self.shape)

    def span(self, rows: range, height: int) -> tuple[int, int, int]:
        """Return the start, the end (both in bytes) and the number of the stripes for ``rows``.

        ``height`` is the number of rows in the whole weight.
        """
        if self.expert_rows:
            expert, row = divmod(rows.start, self.expert_rows)
            one = Part(self.dtype, self.shape[1:], self.stripe)
            start, stop, stripes = one.span(range(row, row + len(rows)), self.expert_rows)
            return expert * one.nbytes + start, expert * one.nbytes + stop, stripes
        if self.stripe is None:
            return 0, self.nbytes, 1
        size = self.nbytes // -(-height // self.stripe)
        first, last = rows.start // self.stripe, -(-rows.stop // self.stripe)
        return first * size, last * size, last - first


class LayerSettings(NamedTuple):
    """What is decided once for a whole layer, before its rows are encoded."""

    best: bool = False
    """Whether to search for the scales with the least error."""
    amax: float | None = None
    """The amax that sets the scale, for a format that has a scale per layer."""
    codebook: Array | None = None
    gptq: Gptq | None = None
    """If set, see ``Format.measures_gptq`` for what the loss from ``encode`` means."""

    def choose(
        self,
        values: Values,
        rotation: int,
        row_scales: Array,
        neighbours: Neighbours,
        backend: Backend,
    ) -> tuple[Values, Array]:
        """Choose each group's scale among its neighbours, with GPTQ or by the least error.

        Returns the values to encode, which GPTQ changes, and the chosen pick of each group.
        """
        if self.gptq:
            return self.gptq.round(values, rotation, row_scales, neighbours.candidates(), backend)
        return values, backend.search(values, row_scales, neighbours)


class Matmul(Enum):
    """The kinds of matrix multiplication that ComfyUI has GPU kernels for."""

    FP8, MXFP8, NVFP4, INT8, INT4, GROUPED_INT8 = range(6)


class Support(NamedTuple):
    """Which releases of ComfyUI load a format, and which GPU kernel multiplies it."""

    since: tuple[int, ...]
    """The first release of ComfyUI that loads the format."""
    matmul: Matmul | None
    """None if every GPU decodes the weight before it multiplies."""


class Format(ABC):
    """A way to store a weight as one or more tensors.

    Each tensor has a role, which is the name that ComfyUI gives it: ``weight``, ``weight_scale``
    and so on.
    """

    measures_gptq: ClassVar[bool] = False
    """Whether the loss from ``encode`` includes GPTQ's rounding. If not, the rows are decoded."""

    @property
    @abstractmethod
    def id(self) -> str:
        """The name that all variants share. For a writable format, it is the key in ``FORMATS``."""

    @property
    def variant(self) -> str:
        """How this differs from the format in ``FORMATS``, such as ``per row``. May be empty."""
        return ""

    @cached_property
    def name(self) -> str:
        """The name that reports and messages show."""
        return f"{self.id} {self.variant}".rstrip()

    @property
    def quantized(self) -> bool:
        return True

    @property
    def bits(self) -> int:
        """The bits in one code. Below 8, the stored weight has fewer columns than the matrix."""
        return 8

    @property
    def column_multiple(self) -> int:
        """A layer can be stored only if its number of columns is a multiple of this."""
        return 1

    @property
    def kernel_multiples(self) -> tuple[int, int]:
        """comfy-kitchen's GPU kernels need the rows and the columns to be multiples of these."""
        return 1, 1

    @property
    def needs_amax(self) -> bool:
        """Whether the amax of the whole layer must be known before any row is encoded."""
        return False

    @property
    def can_use_calibration(self) -> bool:
        """Whether ``encode`` can round with GPTQ, given a calibration."""
        return True

    @property
    def best_by_default(self) -> bool:
        """Whether effort ``auto`` searches for scales, because the gain is worth the time."""
        return False

    @property
    def fits_codebook(self) -> bool:
        """Whether effort ``best`` tries a codebook that is fitted to the layer."""
        return False

    @property
    def fallback(self) -> str | None:
        """The id of the format for layers that cannot take this one. The same GPUs run it."""
        return None

    @property
    def support(self) -> Support | None:
        """Where ComfyUI loads and runs the format, or None if ComfyUI does not have it."""
        return None

    @property
    def input_bits(self) -> int:
        """The number of bits that the native matmul rounds the layer's input to."""
        return 8

    @property
    def input_range(self) -> float | None:
        """The largest input that fits with an ``input_scale`` of 1, or None if none is used."""
        return None

    @property
    def packed(self) -> bool:
        """Whether several codes share a byte."""
        return self.bits < 8

    @property
    def declaration(self) -> dict[str, Any] | None:
        """The JSON that declares the format to ComfyUI, or None if ComfyUI does not have it."""
        return None

    @abstractmethod
    def layout(self, shape: Shape) -> dict[str, Part]:
        """Return the tensors that store a weight of this shape, by role."""

    @abstractmethod
    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        """Write the decoded values to ``out``, and return the loss of rounding to its dtype."""

    def for_width(self, columns: int) -> Format:
        """Return the variant for a layer with ``columns``, a multiple of ``column_multiple``."""
        return self

    def fit_codebook(self, sample: Array, layer: Iterable[Array], backend: Backend) -> Array | None:
        """Fit a codebook to ``sample``. Return it if it beats the default one on the whole layer.

        ``layer`` yields all rows in chunks, and is read only if the sample shows a gain.
        """
        return None

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        """Encode rows into ``parts``, and return the loss. Read-only formats do not define this."""
        raise NotImplementedError(f"{self.name} is only read")

    def encoded(self, values: Array, settings: LayerSettings, backend: Backend) -> Arrays:
        """Encode a whole matrix into new arrays."""
        parts = {}
        for role, part in self.layout(values.shape).items():
            _, size, stripes = part.span(range(len(values)), len(values))
            parts[role] = np.empty((stripes, size // stripes), np.uint8).view(NUMPY[part.dtype])
        with np.errstate(all="ignore"):  # Encoders expect to divide by a scale of zero.
            self.encode(values, settings, parts, backend)
        return parts

    def rounded(self, values: Array, settings: LayerSettings, backend: Backend) -> Array:
        """Encode a whole matrix and decode it again, to float32."""
        out = np.empty(values.shape, np.float32)
        with np.errstate(all="ignore"):
            self.decode(self.encoded(values, settings, backend), out, backend)
        return out


def supports_of(formats: Iterable[Format]) -> list[Support]:
    """ComfyUI's support for each of these formats, leaving out those that it does not have."""
    return [format.support for format in formats if format.support and format.declaration]


def row_multiple_of(layout: Mapping[str, Part]) -> int:
    """A range of rows that is read must start at a multiple of this."""
    return math.lcm(*(part.stripe or 1 for part in layout.values()))


def narrowed(
    parts: Arrays, layout: Mapping[str, Part], height: int, rows: range, wanted: range
) -> Arrays:
    """Narrow ``parts``, which hold ``rows`` of a weight, to the stripes of the rows ``wanted``."""
    arrays = {}
    for role, part in layout.items():
        first = part.span(rows, height)[0]
        start, stop, stripes = part.span(wanted, height)
        data = parts[role].reshape(-1).view(np.uint8)[start - first : stop - first]
        arrays[role] = data.view(NUMPY[part.dtype]).reshape(stripes, -1)
    return arrays


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Return a shape as (rows, columns). The last axis is the columns; a vector is one column."""
    if len(shape) == 2:
        return shape
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def is_bank(shape: Shape) -> bool:
    """Whether the shape is that of a stack of matrices, such as a bank of experts."""
    return len(shape) == 3 and min(shape[1:]) >= 16


def bank_layout(parts: dict[str, Part], shape: Shape, per_expert: bool = False) -> dict[str, Part]:
    """The layout for ``shape``, given that of one matrix. A bank repeats it for each expert.

    The experts share what belongs to the whole layer, unless ``per_expert`` is set.
    """
    if len(shape) == 2:
        return parts
    experts, rows, _ = shape
    return {
        role: Part(part.dtype, (experts, *part.shape), part.stripe, rows)
        if part.stripe or per_expert
        else part
        for role, part in parts.items()
    }
