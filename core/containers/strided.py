"""Reading a pickled tensor that is not contiguous, such as a transposed matrix.

Each row of such a tensor is spread over its whole storage, so reading row by row would be slow.
Instead, a band of many rows is gathered at once, and the threads that need those rows share it.
"""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import Shape
from ..disk.reader import Reader
from ..disk.tensors import FileTensor, Tensor

_BAND_BYTES = 32 << 20
_CACHE_LINE = 64


def extent_of(shape: Shape, strides: Shape) -> int:
    """Count the storage elements from a view's first element to its last, including both."""
    return 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True, eq=False)
class StridedTensor(Tensor):
    """A strided view of ``storage``, whose bytes are read in row-major order."""

    storage: Tensor
    start: int
    """The offset of the first element in ``storage``, in bytes."""
    item_size: int
    """The size of an element, in bytes."""
    sides: Shape
    """The shape as torch counts it. It differs from ``shape`` only for pairs of 4-bit floats."""
    strides: Shape
    """The stride of each axis, in elements."""
    _bands: WeakValueDictionary[int, Array] = field(default_factory=WeakValueDictionary, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def path(self) -> Path | None:
        return self.storage.path

    @cached_property
    def _spacing(self) -> int:
        """The smallest stride, capped at 256. Gaps this small are read through, to save calls."""
        used = zip(self.sides, self.strides, strict=True)
        return min(min((stride for side, stride in used if side > 1 and stride), default=1), 256)

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        out = reader.empty((stop - start,))
        position = start
        while position < stop:
            first, band = self._band_at(position, reader)
            piece = band[position - first : stop - first]
            out[position - start :][: len(piece)] = piece
            position += len(piece)
        return out

    def _band_at(self, position: int, reader: Reader) -> tuple[int, Array]:
        """Return the offset and the bytes of the band that holds the byte at ``position``."""
        sides, strides = (1, *self.sides), (0, *self.strides)
        steps = [self.item_size * math.prod(sides[axis + 1 :]) for axis in range(len(sides))]
        # A band is a range of indexes on one axis: the first axis on which one index fits a band.
        size = max(_BAND_BYTES // self._spacing, self.item_size)
        axis = next(axis for axis, step in enumerate(steps) if step <= size)
        count = size // steps[axis]
        index = [position // steps[i] % sides[i] for i in range(axis + 1)]
        index[axis] -= index[axis] % count
        first = sum(i * step for i, step in zip(index, steps, strict=False))
        with self._lock:
            if (band := self._bands.get(first)) is None:
                reader.held = None
                offset = sum(i * stride for i, stride in zip(index, strides, strict=False))
                shape = (min(count, sides[axis] - index[axis]), *sides[axis + 1 :])
                band = self._bands[first] = self._gather(offset, shape, strides[axis:], reader)
        reader.held = band
        return first, band

    def _gather(self, offset: int, shape: Shape, strides: Shape, reader: Reader) -> Array:
        """Read a part of the view in runs of nearby elements, and return it in row-major order."""
        axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        sides, steps = tuple(shape[a] for a in axes), tuple(strides[a] for a in axes)
        # The axes from ``inner`` on are dense enough to be read as one run.
        inner = next(
            i
            for i in range(len(axes) + 1)
            if extent_of(sides[i:], steps[i:]) <= 2 * self._spacing * math.prod(sides[i:])
        )
        starts = np.array([self.start + offset * self.item_size])
        for side, step in zip(sides[:inner], steps[:inner], strict=True):
            starts = (starts[:, None] + np.arange(side) * step * self.item_size).ravel()
        length = extent_of(sides[inner:], steps[inner:]) * self.item_size
        # Without padding, runs that lie a power of two apart would evict each other from the cache.
        padding = _CACHE_LINE if length > 1000 else 0
        runs = np.empty((*sides[:inner], length + padding), np.uint8)
        self._read_runs(starts.tolist(), runs.reshape(len(starts), -1)[:, :length], reader)
        byte_steps = (*runs.strides[:inner], *(step * self.item_size for step in steps[inner:]))
        view = np.ndarray(sides, f"u{self.item_size}", runs, strides=byte_steps)
        return np.ascontiguousarray(view.transpose(np.argsort(axes))).ravel().view(np.uint8)

    def _read_runs(self, starts: list[int], runs: Array, reader: Reader) -> None:
        storage = self.storage
        if isinstance(storage, FileTensor):
            reader.read_runs(storage.file, (storage.offset + start for start in starts), runs)
            return
        for start, run in zip(starts, runs, strict=True):
            run[:] = storage.read(start, start + len(run), reader)
