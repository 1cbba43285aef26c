"""A weight with changes added to some or all of its output channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array
from ..disk.reader import Extent
from ..disk.tensors import Tensor
from ..weights.computed import Computed, unpatched
from ..weights.weights import Weight
from ..weights.workers import Worker
from .matrices import Matrix, channels_of


class Patch(NamedTuple):
    """Rows of ``matrix`` times ``factor``, to add to some output channels of a weight."""

    matrix: Matrix
    factor: float
    channels: range
    """The indexes to change along the weight's first axis."""
    first: int
    """The row of ``matrix`` that is added to the first of those channels."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Patched(Computed):
    source: Weight
    patches: tuple[Patch, ...]

    @property
    def patched(self) -> bool:
        return True

    @property
    def path(self) -> Path | None:
        return self.source.path

    @property
    def extents(self) -> list[Extent]:
        return self.source.extents

    @property
    def source_tensors(self) -> Sequence[Tensor]:
        return self.source.source_tensors

    @property
    def fingerprint(self) -> object:
        patches = [(patch.factor, patch.channels, patch.first) for patch in self.patches]
        return patches, self.source.fingerprint

    @property
    def row_multiple(self) -> int:
        return self.source.row_multiple

    def unpatched(self, rows: range, worker: Worker) -> Array:
        return unpatched(self.source, rows, worker)

    def float32(self, rows: range, worker: Worker) -> Array:
        out = self.source.float32(rows, worker)
        rows_per_channel = math.prod(self.shape[1:-1])  # This is above 1 only for a convolution.
        for matrix, factor, channels, first in self.patches:
            start = max(rows.start, channels.start * rows_per_channel)
            stop = min(rows.stop, channels.stop * rows_per_channel)
            if start >= stop:
                continue
            shift = first - channels.start
            wanted = range(start // rows_per_channel + shift, -(-stop // rows_per_channel) + shift)
            with worker.borrowing(), np.errstate(all="ignore"):  # Encoding reports any overflow.
                change = matrix.rows(wanted, worker).reshape(-1, self.matrix[1])
                change = change[start % rows_per_channel :][: stop - start]
                change *= np.float32(factor)
                out[start - rows.start : stop - rows.start] += change
        return out


@dataclass(frozen=True, eq=False, kw_only=True)
class Widened(Patched):
    """A weight with more input channels than its source. The new ones are zero."""

    @property
    def row_multiple(self) -> int:
        return 1

    def unpatched(self, rows: range, worker: Worker) -> Array:
        return self.float32(rows, worker)

    def float32(self, rows: range, worker: Worker) -> Array:
        rows_per_channel = math.prod(self.shape[1:-1])
        channels = range(rows.start // rows_per_channel, -(-rows.stop // rows_per_channel))
        out = np.zeros((len(channels), math.prod(self.shape[1:])), np.float32)
        with worker.borrowing():
            narrow = channels_of(self.source, channels, worker)
            out[:, : narrow.shape[1]] = narrow
        return out.reshape(-1, self.matrix[1])[rows.start % rows_per_channel :][: len(rows)]
