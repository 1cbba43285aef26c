"""Reading a view that was saved as it was, such as a transposed matrix.

Each row of such a view is spread over the whole storage. So a band of many rows is gathered at
once, and the threads that work on those rows share it.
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
    """How many elements lie from a view's first to its last."""
    return 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True, eq=False)
class StridedTensor(Tensor):
    storage: Tensor
    start: int
    """The place of the first element in ``storage``, in bytes."""
    item: int
    """The size of an element, in bytes."""
    sides: Shape
    strides: Shape
    """These count elements."""
    _bands: WeakValueDictionary[int, Array] = field(default_factory=WeakValueDictionary, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def path(self) -> Path | None:
        return self.storage.path

    @cached_property
    def _spacing(self) -> int:
        """How far apart the nearest elements lie. Short gaps are read too, which saves calls."""
        used = zip(self.sides, self.strides, strict=True)
        return min(min((stride for side, stride in used if side > 1 and stride), default=1), 256)

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        out, at = reader.empty((stop - start,)), start
        while at < stop:
            first, band = self._band_at(at, reader)
            piece = band[at - first : stop - first]
            out[at - start :][: len(piece)] = piece
            at += len(piece)
        return out

    def _band_at(self, place: int, reader: Reader) -> tuple[int, Array]:
        """The band that holds the byte at ``place``, and the place of its first byte."""
        sides, strides = (1, *self.sides), (0, *self.strides)
        steps = [self.item * math.prod(sides[axis + 1 :]) for axis in range(len(sides))]
        # A band is a range along the first axis whose steps are small enough.
        size = max(_BAND_BYTES // self._spacing, self.item)
        axis = next(axis for axis, step in enumerate(steps) if step <= size)
        count = size // steps[axis]
        index = [place // step % side for step, side in zip(steps, sides, strict=True)][: axis + 1]
        index[axis] -= index[axis] % count
        first = sum(at * step for at, step in zip(index, steps, strict=False))
        with self._lock:
            if (band := self._bands.get(first)) is None:
                reader.held = None
                offset = sum(at * stride for at, stride in zip(index, strides, strict=False))
                shape = (min(count, sides[axis] - index[axis]), *sides[axis + 1 :])
                band = self._bands[first] = self._gather(offset, shape, strides[axis:], reader)
        reader.held = band
        return first, band

    def _gather(self, offset: int, shape: Shape, strides: Shape, reader: Reader) -> Array:
        """Read a smaller view as runs of nearly adjacent elements, and put it in order."""
        axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        sides, steps = tuple(shape[a] for a in axes), tuple(strides[a] for a in axes)
        inner = next(
            at
            for at in range(len(axes) + 1)
            if extent_of(sides[at:], steps[at:]) <= 2 * self._spacing * math.prod(sides[at:])
        )
        starts = np.array([self.start + offset * self.item])
        for side, step in zip(sides[:inner], steps[:inner], strict=True):
            starts = (starts[:, None] + np.arange(side) * step * self.item).ravel()
        length = extent_of(sides[inner:], steps[inner:]) * self.item
        # Runs that lie a power of two apart would compete for a few places in the CPU's cache.
        runs = np.empty((*sides[:inner], length + _CACHE_LINE * (length > 1000)), np.uint8)
        self._read_runs(starts.tolist(), runs.reshape(len(starts), -1)[:, :length], reader)
        byte_steps = (*runs.strides[:inner], *(step * self.item for step in steps[inner:]))
        view = np.ndarray(sides, f"u{self.item}", runs, strides=byte_steps)
        return np.ascontiguousarray(view.transpose(np.argsort(axes))).ravel().view(np.uint8)

    def _read_runs(self, starts: list[int], runs: Array, reader: Reader) -> None:
        storage = self.storage
        if isinstance(storage, FileTensor):
            reader.read_runs(storage.file, (storage.offset + start for start in starts), runs)
            return
        for start, run in zip(starts, runs, strict=True):
            run[:] = storage.read(start, start + len(run), reader)
