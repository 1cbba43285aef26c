"""The change that a LoRA adds to a tensor, as a lazy matrix with one row per output channel."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array
from ..base.errors import WeightpressError
from ..weights.weights import Weight
from ..weights.workers import Worker

_TILE = 32
"""Products are computed in fixed tiles of rows, because BLAS's rounding depends on the size."""


@dataclass(frozen=True)
class Matrix(ABC):
    shape: tuple[int, int]
    path: Path | None

    @abstractmethod
    def rows(self, rows: range, worker: Worker) -> Array:
        """The rows in float32. The array is borrowed from ``worker``, and may be modified."""

    def whole(self, worker: Worker) -> Array:
        return self.rows(range(self.shape[0]), worker)

    def tiles(self) -> list[range]:
        """Ranges of rows that are small enough to hold in memory."""
        height, step = self.shape[0], 4 * _TILE
        return [range(start, min(start + step, height)) for start in range(0, height, step)]

    def square_sum(self, worker: Worker) -> float:
        total = 0.0
        for tile in self.tiles():
            with worker.borrowing():
                total += float(np.square(self.rows(tile, worker)).sum())
        return total


def channels_of(weight: Weight, channels: range, worker: Worker) -> Array:
    """Some output channels of a weight in float32, with all other axes flattened into columns."""
    rows_per_channel = weight.matrix[0] // (weight.shape or (1,))[0]
    rows = range(channels.start * rows_per_channel, channels.stop * rows_per_channel)
    aligned = weight.aligned(rows)
    values = weight.float32(aligned, worker)[rows.start - aligned.start :][: len(rows)]
    return values.reshape(len(channels), -1)


@dataclass(frozen=True)
class Dense(Matrix):
    """A stored tensor, with all axes after the first flattened into columns."""

    weight: Weight

    @classmethod
    def of(cls, weight: Weight) -> Dense:
        shape = weight.shape or (1,)
        return cls((shape[0], math.prod(shape[1:])), weight.path, weight)

    def rows(self, rows: range, worker: Worker) -> Array:
        values = channels_of(self.weight, rows, worker)
        if not np.isfinite(values).all():
            remedy = "The LoRA is damaged: download or train it again."
            raise WeightpressError("it holds NaN or infinity.", remedy, self.path, self.weight.name)
        return values


@dataclass(frozen=True)
class Product(Matrix):
    """The low-rank product ``up @ down`` of a plain LoRA."""

    up: Matrix
    down: Matrix

    def rows(self, rows: range, worker: Worker) -> Array:
        skipped = rows.start % _TILE
        tiles = range(rows.start - skipped, min(rows.stop + -rows.stop % _TILE, self.shape[0]))
        out = worker.empty((len(tiles), self.shape[1]), "f4")
        with worker.borrowing():
            up, down = self.up.rows(tiles, worker), self.down.whole(worker)
            for start in range(0, len(tiles), _TILE):
                np.matmul(up[start : start + _TILE], down, out=out[start : start + _TILE])
        return out[skipped:][: len(rows)]

    def square_sum(self, worker: Worker) -> float:
        with worker.borrowing():
            up, down = self.up.whole(worker), self.down.whole(worker)
            return float(np.sum((up.T @ up) * (down @ down.T)))


@dataclass(frozen=True)
class Transposed(Matrix):
    """A Tucker factor, or the change for a layer that is stored as [inputs, outputs]."""

    source: Matrix

    @classmethod
    def of(cls, matrix: Matrix) -> Matrix:
        shape = matrix.shape[1], matrix.shape[0]
        if isinstance(matrix, Product):  # Transpose the small factors, not the large product.
            return Product(shape, matrix.path, cls.of(matrix.down), cls.of(matrix.up))
        return cls(shape, matrix.path, matrix)

    def rows(self, rows: range, worker: Worker) -> Array:
        return self.source.whole(worker)[:, rows.start : rows.stop].T.copy()


@dataclass(frozen=True)
class Kernel(Matrix):
    """A 1x1 convolution ``down`` followed by the convolution ``middle``, combined into one."""

    middle: Matrix
    down: Matrix

    def rows(self, rows: range, worker: Worker) -> Array:
        middle = self.middle.rows(rows, worker).reshape(len(rows), self.down.shape[0], -1)
        joined: Array = np.matmul(self.down.whole(worker).T, middle)
        return joined.reshape(len(rows), -1)


@dataclass(frozen=True)
class Hadamard(Matrix):
    """The elementwise product of two matrices, as in a LoHa."""

    first: Matrix
    second: Matrix

    def rows(self, rows: range, worker: Worker) -> Array:
        out = self.first.rows(rows, worker)
        with worker.borrowing():
            out *= self.second.rows(rows, worker)
        return out


@dataclass(frozen=True)
class Kronecker(Matrix):
    """The Kronecker product of two matrices, as in a LoKr."""

    outer: Matrix
    inner: Matrix

    def rows(self, rows: range, worker: Worker) -> Array:
        height, width = self.inner.shape
        out = worker.empty((len(rows), self.outer.shape[1], width), "f4")
        for block in range(rows.start // height, -(-rows.stop // height)):
            top = block * height
            start, stop = max(rows.start, top), min(rows.stop, top + height)
            with worker.borrowing():
                factors = self.outer.rows(range(block, block + 1), worker)
                inner = self.inner.rows(range(start - top, stop - top), worker)
                place = out[start - rows.start : stop - rows.start]
                np.multiply(factors[:, :, None], inner[:, None, :], out=place)
        return out.reshape(len(rows), -1)
