"""Stored tensors: a dtype, a shape, and a way to get a span of the bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import BITS, Shape, byte_count, to_float32
from .reader import Extent, InputFile, Reader


@dataclass(frozen=True)
class Tensor(ABC):
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return byte_count(self.dtype, self.shape)

    @property
    def path(self) -> Path | None:
        """The file to name in an error."""
        return None

    @property
    def extents(self) -> list[Extent]:
        """What to read ahead for it."""
        return []

    @abstractmethod
    def read(self, start: int, stop: int, reader: Reader) -> Array:
        """Those bytes as ``uint8``, borrowed from ``reader``: do not keep or change them."""

    def whole(self, reader: Reader) -> bytes:
        with reader.borrowing():
            return self.read(0, self.nbytes, reader).tobytes()


@dataclass(frozen=True)
class FileTensor(Tensor):
    file: InputFile
    offset: int

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def extents(self) -> list[Extent]:
        return [Extent(self.file, self.offset, self.nbytes)]

    @property
    def row_bytes(self) -> int:
        """The size of one step along the first axis, or zero for a vector or a scalar."""
        return self.nbytes // self.shape[0] if len(self.shape) > 1 and self.nbytes else 0

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        return reader.read(self.file, self.offset + start, stop - start)


@dataclass(frozen=True)
class BytesTensor(Tensor):
    data: bytes

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        return np.frombuffer(self.data[start:stop], np.uint8).copy()


@dataclass(frozen=True)
class MappedTensor(Tensor):
    """Another tensor in another form: ``function`` turns runs of its bytes into runs of these.

    ``runs`` gives the length of a run, there and here. The source's last run may be short.
    """

    source: Tensor
    runs: tuple[int, int]
    function: Callable[[Array], Array]

    @property
    def path(self) -> Path | None:
        return self.source.path

    @property
    def extents(self) -> list[Extent]:
        return self.source.extents

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        there, here = self.runs
        first, last = start // here, -(-stop // here)
        stored = self.source.read(first * there, min(last * there, self.source.nbytes), reader)
        mapped = np.ascontiguousarray(self.function(stored)).ravel().view(np.uint8)
        return mapped[start - first * here : stop - first * here]


@dataclass(frozen=True)
class FilledTensor(Tensor):
    """One element's bytes, over and over."""

    element: bytes
    origin: Path | None = None

    @property
    def path(self) -> Path | None:
        return self.origin

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        size = len(self.element)
        whole = np.tile(np.frombuffer(self.element, np.uint8), (stop - start) // size + 2)
        return whole[start % size :][: stop - start]


def scalar(value: float) -> Tensor:
    return BytesTensor("F32", (), np.float32(value).tobytes())


def as_float32(tensor: Tensor, dtype: str | None = None) -> Tensor:
    """A floating-point tensor widened; ``dtype`` says what its bytes are if its own does not."""
    stored = dtype or tensor.dtype
    if stored == "F32":
        return tensor
    runs = BITS[stored] // 8, 4
    return MappedTensor("F32", tensor.shape, tensor, runs, lambda data: to_float32(data, stored))
