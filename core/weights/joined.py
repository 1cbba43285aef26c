"""Weights that are made by stacking rows of other weights, as when q, k and v are fused."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array
from ..disk.reader import Extent
from ..disk.tensors import JoinedTensor, Tensor, overlaps
from ..formats.plain import Plain
from .computed import Computed, is_patched, plain_after, unpatched
from .weights import Stored, Weight
from .workers import Worker


def stacked(pieces: Sequence[tuple[Weight, range]]) -> Weight:
    """One weight made of the given rows of each piece, in order.

    Stored pieces with the same plain dtype are joined as bytes. Any others are decoded first.
    """
    first = pieces[0][0]
    shape = (sum(len(rows) for _, rows in pieces), *first.shape[1:])
    stored = [(w.tensors["weight"], rows) for w, rows in pieces if isinstance(w, Stored)]
    alike = len(stored) == len(pieces) and all(w.format == first.format for w, _ in pieces)
    if alike and not first.format.quantized:
        size = first.nbytes // first.shape[0]
        spans = tuple(
            (tensor, range(rows.start * size, rows.stop * size)) for tensor, rows in stored
        )
        return Stored.plain(first.name, JoinedTensor(stored[0][0].dtype, shape, spans))
    formats = {plain_after(weight.format) for weight, _ in pieces}
    format = formats.pop() if len(formats) == 1 else Plain("BF16")
    return _JoinedWeight(name=first.name, shape=shape, format=format, pieces=pieces)


def flattened(weight: Weight) -> Weight:
    """A small weight as a vector."""
    shape = (math.prod(weight.shape),)
    if isinstance(weight, Stored) and not weight.format.quantized:
        tensor = weight.tensors["weight"]
        whole = JoinedTensor(tensor.dtype, shape, ((tensor, range(tensor.nbytes)),))
        return Stored.plain(weight.name, whole)
    pieces = [(weight, range(weight.matrix[0]))]
    return _Vector(name=weight.name, shape=shape, format=plain_after(weight.format), pieces=pieces)


@dataclass(frozen=True, eq=False, kw_only=True)
class _JoinedWeight(Computed):
    """A weight made of rows of other weights, which are decoded to float32 first."""

    pieces: Sequence[tuple[Weight, range]]

    @property
    def path(self) -> Path | None:
        return self.pieces[0][0].path

    @property
    def extents(self) -> list[Extent]:
        return [extent for weight, _ in self.pieces for extent in weight.extents]

    @property
    def source_tensors(self) -> Sequence[Tensor]:
        return [tensor for weight, _ in self.pieces for tensor in weight.source_tensors]

    @property
    def fingerprint(self) -> object:
        return [(weight.fingerprint, rows) for weight, rows in self.pieces]

    @property
    def patched(self) -> bool:
        return any(is_patched(weight) for weight, _ in self.pieces)

    def float32(self, rows: range, worker: Worker) -> Array:
        return self._join(rows, lambda weight, part: weight.float32(part, worker))

    def unpatched(self, rows: range, worker: Worker) -> Array:
        return self._join(rows, lambda weight, part: unpatched(weight, part, worker))

    def _join(self, rows: range, values: Callable[[Weight, range], Array]) -> Array:
        read = []
        for number, part in overlaps([span for _, span in self.pieces], rows.start, rows.stop):
            weight = self.pieces[number][0]
            aligned = weight.aligned(part)
            read.append(values(weight, aligned)[part.start - aligned.start :][: len(part)])
        return np.concatenate(read)


class _Vector(_JoinedWeight):
    """All values of its one piece, in order."""

    def _join(self, rows: range, values: Callable[[Weight, range], Array]) -> Array:
        return values(*self.pieces[0]).reshape(-1, 1)[rows.start : rows.stop]
