"""GPTQ (Frantar et al., 2022): rounding that minimizes the error in a layer's output.

Columns are rounded one after another, and the remaining columns are adjusted to cancel the error.
The Hessian has the form H = B + U U^T (see ``hessian.py``), so a block of columns depends on the
earlier blocks only through the sum of their errors times U. The work per weight therefore grows
with the block size and the rank of U, and not with the layer's width.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from ...kernels.backend import Backend, Candidates, GptqStep, Values
from ...kernels.numbers import Array, Element
from ..disk.tensors import Tensor
from .hessian import Hessian

_KEPT_LAYERS = 3
"""Factors are kept for the layer that is being rounded, and for those before and after it."""


class LayerInput(Hashable, Protocol):
    """The statistics that a calibration has recorded of one layer's input."""

    def hessian(self) -> Hessian: ...

    @property
    def tensors(self) -> Sequence[Tensor]:
        """The tensors that the Hessian is made of."""

    @property
    def settings(self) -> object:
        """Plain values that, together with those tensors, determine the Hessian."""


class Gptq(NamedTuple):
    """GPTQ rounding for one layer."""

    input: LayerInput
    compensate: bool
    """If false, no error is passed on, and the Hessian's diagonal only weights the scale search."""

    def round(
        self,
        values: Values,
        rotation: int,
        row_scales: Array,
        candidates: Candidates,
        backend: Backend,
    ) -> tuple[Array, Array]:
        """Return rounded values, which the format holds exactly, and each group's chosen pick.

        ``values`` must be rotated already. ``row_scales`` has one scale per row, or one for all.
        """
        steps = _factors(self, rotation, candidates.group_size(values.shape[1]), backend).steps()
        rounded = _float32(values, backend)
        return rounded, backend.gptq_round(rounded, row_scales, steps, candidates)


def row_candidates(height: int, element: Element) -> Candidates:
    """Return a single candidate of scale 1, for a format that has no scales per group."""
    return Candidates(np.zeros((1, height, 1), np.uint8), np.ones(1, np.float32), element)


def forget_factors() -> None:
    """Free the memory of the last layers' factors, at the end of a job."""
    _factors.cache_clear()


class _Factors:
    """One layer's GPTQ steps. The first thread to need them computes them, and others wait."""

    def __init__(self, compute: Callable[[], Sequence[GptqStep]]) -> None:
        self._compute, self._lock = cache(compute), threading.Lock()

    def steps(self) -> Sequence[GptqStep]:
        with self._lock:
            return self._compute()


@lru_cache(maxsize=_KEPT_LAYERS)
def _factors(gptq: Gptq, rotation: int, group: int, backend: Backend) -> _Factors:
    return _Factors(partial(_steps, gptq, rotation, group, backend))


def _float32(values: Values, backend: Backend) -> Array:
    out = backend.scratch(values.shape, np.float32)
    backend.cast(values, out)
    return out


def _steps(gptq: Gptq, rotation: int, group: int, backend: Backend) -> Sequence[GptqStep]:
    """Precompute the steps for a layer, in the order in which they run.

    The blocks with the largest inputs run first. Each step depends on those after it, so they are
    computed last to first. ``group`` is the number of columns per scale, or 0 for a whole row.
    """

    def rotate(rows: Array) -> Array:
        if not rotation:
            return rows
        return _float32(backend.rotate(np.ascontiguousarray(rows), rotation), backend)

    def block_at(start: int) -> Array:
        """Compute a block of the rotated B. Doing that twice costs less than keeping all blocks."""
        return rotate(rotate(hessian.wide_block(start // block_size, block_size)).T).T

    hessian = gptq.input.hessian()
    (width, rank), block_size = hessian.factor.shape, max(hessian.blocks.shape[1], rotation, group)
    whole_factor, starts = rotate(hessian.factor.T).T, range(0, width, block_size)
    diagonal = np.concatenate([block_at(start).diagonal().copy() for start in starts])[:width]
    diagonal += np.square(whole_factor).sum(1)
    orders = [
        start + _strongest_first(diagonal[start : start + block_size], group) for start in starts
    ]
    steps = []
    # A carried error c costs c^T carried_cost c, once the later blocks have cancelled their part.
    carried_cost = np.eye(rank)
    for columns in sorted(orders, key=lambda columns: diagonal[columns[0]]):
        factor, inner = whole_factor[columns], columns % block_size
        start = int(columns[0] - inner[0])
        if gptq.compensate:
            coupling = factor @ carried_cost
            block = block_at(start)[np.ix_(inner, inner)]
            inverse = np.linalg.inv(block + coupling @ factor.T)
            correction = inverse @ coupling
            upper = np.linalg.cholesky((inverse + inverse.T) / 2).T
            carried_cost = carried_cost - coupling.T @ correction
        else:
            correction = 0 * factor
            upper = np.diag(diagonal[columns] ** -0.5)
        pivots = upper.diagonal()
        matrices = -upper.T / pivots, pivots**-2, -correction, factor.T
        steps.append(GptqStep(start, inner.astype(np.int32), *_mapped(matrices)))
    return steps[::-1]


def _mapped(matrices: Sequence[Array]) -> list[Array]:
    """Copy the matrices as float32 into pages that return to the system when they are dropped.

    The C allocator would keep that memory for each thread that has ever computed factors.
    """
    ends = np.cumsum([matrix.size for matrix in matrices])
    memory = np.frombuffer(mmap.mmap(-1, 4 * int(ends[-1])), np.float32)
    np.concatenate(matrices, axis=None, out=memory)
    parts = np.split(memory, ends[:-1])
    return [part.reshape(matrix.shape) for part, matrix in zip(parts, matrices, strict=True)]


def _strongest_first(diagonal: Array, group: int) -> Array:
    """Order columns by falling Hessian diagonal, and keep the columns of each group together.

    The important columns go first because then the most columns remain to cancel their error.
    """
    groups = diagonal.reshape(-1, group or len(diagonal))
    group_starts = np.arange(0, groups.size, groups.shape[1])[:, None]
    within = np.argsort(-groups, 1, kind="stable") + group_starts
    return within[np.argsort(-groups.max(1), kind="stable")].ravel()
