"""Lazy tensors: each has a dtype, a shape, and a method that reads a range of its bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import BITS, Shape, byte_count, to_float32
from .reader import Extent, InputFile, Reader


@dataclass(frozen=True, slots=True)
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
        """The ranges of input files that reading ahead should fetch for this tensor."""
        return []

    @abstractmethod
    def read(self, start: int, stop: int, reader: Reader) -> Array:
        """Return a range of the bytes as ``uint8``.

        The array may be a buffer of ``reader``, so do not keep it or change it.
        """

    def whole(self, reader: Reader) -> bytes:
        with reader.borrowing():
            return self.read(0, self.nbytes, reader).tobytes()


@dataclass(frozen=True, slots=True)
class FileTensor(Tensor):
    """A tensor whose bytes lie in one piece in a file."""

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
        """The bytes per index of the first axis, or zero for a vector or a scalar."""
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
    """A tensor whose bytes ``function`` computes from those of ``source`` when they are read.

    ``runs`` is a pair (m, n): every m bytes of the source give n bytes of this tensor. ``function``
    gets a whole number of such runs, except that the source's last run may be short.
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
        source_run, run = self.runs
        first, last = start // run, -(-stop // run)
        source_stop = min(last * source_run, self.source.nbytes)
        stored = self.source.read(first * source_run, source_stop, reader)
        mapped = np.ascontiguousarray(self.function(stored)).ravel().view(np.uint8)
        return mapped[start - first * run : stop - first * run]


@dataclass(frozen=True)
class FilledTensor(Tensor):
    """A tensor whose bytes are ``element``, repeated."""

    element: bytes
    origin: Path | None = None

    @property
    def path(self) -> Path | None:
        return self.origin

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        size = len(self.element)
        whole = np.tile(np.frombuffer(self.element, np.uint8), (stop - start) // size + 2)
        return whole[start % size :][: stop - start]


def overlaps(spans: Sequence[range], start: int, stop: int) -> list[tuple[int, range]]:
    """The parts of ``spans`` that fall in ``start:stop`` if the spans are laid end to end.

    Each part comes with the index of its span.
    """
    found = []
    for number, span in enumerate(spans):
        if part := span[max(start, 0) : max(stop, 0)]:
            found.append((number, part))
        start, stop = start - len(span), stop - len(span)
    return found


@dataclass(frozen=True)
class JoinedTensor(Tensor):
    """A tensor made of byte ranges of other tensors."""

    spans: tuple[tuple[Tensor, range], ...]

    @property
    def path(self) -> Path | None:
        return self.spans[0][0].path

    @property
    def extents(self) -> list[Extent]:
        return [extent for tensor, _ in self.spans for extent in tensor.extents]

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        parts = overlaps([span for _, span in self.spans], start, stop)
        read = [self.spans[number][0].read(part.start, part.stop, reader) for number, part in parts]
        return read[0] if len(read) == 1 else np.concatenate([np.empty(0, np.uint8), *read])


def scalar(value: float) -> Tensor:
    return BytesTensor("F32", (), np.float32(value).tobytes())


def as_float32(tensor: Tensor, dtype: str | None = None) -> Tensor:
    """Return a lazy float32 form of a tensor. ``dtype``, if given, overrides its stored dtype."""
    stored = dtype or tensor.dtype
    if stored == "F32":
        return tensor
    runs = BITS[stored] // 8, 4
    return MappedTensor("F32", tensor.shape, tensor, runs, lambda data: to_float32(data, stored))
