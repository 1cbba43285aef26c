"""The weights of a checkpoint: tensors as the model sees them, in any format, read by rows."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from ...kernels.numbers import Array, Loss
from ..base import limits
from ..base.dtypes import COMPUTE, FLOATS, NUMPY, Shape
from ..disk.reader import Extent
from ..disk.tensors import Tensor
from ..formats.base import Arrays, Format, Part, is_bank, matrix_shape, row_multiple_of
from ..formats.ggml import Ggml
from ..formats.plain import Plain
from .workers import Worker

_PIECE_BYTES = 1 << 20


@lru_cache(maxsize=1024)
def _layout(format: Format, shape: Shape) -> Mapping[str, Part]:
    """The layout is cached, because thousands of weights share a few formats and shapes."""
    return format.layout(shape)


@cache
def _plain(dtype: str) -> Plain:
    """One format object serves all the weights of a dtype."""
    return Plain(dtype)


@dataclass(frozen=True, slots=True)
class Inputs:
    """How ComfyUI should treat a quantized layer's input: its scale, and which matmul to use."""

    scale: float | None = None
    native_matmul: bool | None = None
    """If this is None, the native matmul is used unless it would clip the inputs."""


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Weight(ABC):
    """One tensor of a model.

    If it is quantized, it is stored as several, such as codes and scales.
    """

    name: str
    shape: Shape
    format: Format
    inputs: Inputs = Inputs()
    layout: Mapping[str, Part] = field(init=False, repr=False)
    matrix: tuple[int, int] = field(init=False, repr=False)
    """The shape as (rows, columns), with the last axis as the columns. A vector is one column."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", _layout(self.format, self.shape))
        object.__setattr__(self, "matrix", matrix_shape(self.shape))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.layout.values())

    @property
    def floating(self) -> bool:
        return not isinstance(self.format, Plain) or self.format.dtype in FLOATS

    @property
    def row_multiple(self) -> int:
        """A range of rows that is read must start at a multiple of this."""
        return row_multiple_of(self.layout)

    @property
    def original(self) -> Weight:
        """The weight before any change of format. It includes any LoRAs that were merged."""
        return self

    @property
    @abstractmethod
    def path(self) -> Path | None: ...

    @property
    def extents(self) -> list[Extent]:
        """The byte ranges of the input files that this weight reads, for reading ahead."""
        return []

    @property
    @abstractmethod
    def source_tensors(self) -> Sequence[Tensor]:
        """The tensors that this weight's bytes are made from, apart from those of LoRAs."""

    @property
    @abstractmethod
    def fingerprint(self) -> object:
        """Plain values that say how those tensors become this weight's bytes."""

    @abstractmethod
    def parts(self, rows: range, worker: Worker) -> Arrays:
        """The rows in stored form. The arrays are borrowed from ``worker``."""

    def values(self, rows: range, worker: Worker) -> Array:
        """The rows in a dtype that backends read: as stored if BF16, FP16 or FP32, else float32."""
        if isinstance(self.format, Plain) and self.format.dtype in COMPUTE.values():
            return self.parts(rows, worker)["weight"]
        return self.float32(rows, worker)

    def float32(self, rows: range, worker: Worker) -> Array:
        out = worker.empty((len(rows), self.matrix[1]), "f4")
        self.decode_into(out, rows, worker)
        return out

    def decode_into(self, out: Array, rows: range, worker: Worker) -> Loss:
        with worker.borrowing():
            return self.format.decode(self.parts(rows, worker), out, worker.decoder)

    def aligned(self, rows: range) -> range:
        """The smallest range around ``rows`` that can be read, given ``row_multiple``."""
        start = rows.start - rows.start % self.row_multiple
        return range(start, min(rows.stop + -rows.stop % self.row_multiple, self.matrix[0]))

    def chunks(self, elements: int, row_multiple: int = 1) -> list[range]:
        """Divide the rows into ranges of about ``elements`` values each."""
        height, width = self.matrix
        if not width:
            return []
        limits.check(width, limits.ROW_LENGTH, "values in a row", self.path, self.name)
        if 0 < 2 * height * width <= elements and not is_bank(self.shape):
            return [range(height)]  # It fits in one step, however that is rounded down.
        multiple = math.lcm(self.row_multiple, row_multiple)
        step = max(elements // (width * multiple), 1) * multiple
        # Each expert has scales of its own, so no range spans two of them.
        span = self.shape[1] if is_bank(self.shape) else max(height, 1)
        return [
            range(start, min(start + step, first + span))
            for first in range(0, height, span)
            for start in range(first, first + span, step)
        ]


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Stored(Weight):
    """A weight that exists as stored bytes: one tensor for each role of its format's layout."""

    tensors: Mapping[str, Tensor]

    @classmethod
    def plain(cls, name: str, tensor: Tensor) -> Stored:
        tensors = {"weight": tensor}
        return cls(name=name, shape=tensor.shape, format=_plain(tensor.dtype), tensors=tensors)

    @property
    def path(self) -> Path | None:
        return self.tensors["weight"].path

    @property
    def extents(self) -> list[Extent]:
        return [extent for tensor in self.tensors.values() for extent in tensor.extents]

    @property
    def source_tensors(self) -> Sequence[Tensor]:
        return [self.tensors[role] for role in self.layout]

    @property
    def fingerprint(self) -> object:
        return self.shape, self.format.name, self.format.declaration

    def parts(self, rows: range, worker: Worker) -> Arrays:
        arrays = {}
        for role, part in self.layout.items():
            start, stop, stripes = part.span(rows, self.matrix[0])
            stored = worker.read_source(self.tensors[role], start, stop)
            arrays[role] = stored.view(NUMPY[part.dtype]).reshape(stripes, -1)
        return arrays


def pieces_of(weight: Weight, tensor: Tensor) -> Iterator[range]:
    """Divide the bytes of one of a weight's tensors, without cutting one of GGUF's blocks."""
    block = weight.format.block_bytes if isinstance(weight.format, Ggml) else 1
    step = _PIECE_BYTES - _PIECE_BYTES % block
    for start in range(0, tensor.nbytes, step):
        yield range(start, min(start + step, tensor.nbytes))
