"""GPTQ (Frantar et al., 2022): rounding that minimizes the error in a layer's output.

Columns are rounded one after another, and the remaining columns are adjusted to cancel the error.
The Hessian has the form H = B + U U^T (see ``hessian.py``), so a block of columns depends on the
earlier blocks only through the sum of their errors times U. The work per weight therefore grows
with the block size and the rank of U, and not with the layer's width.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from ...kernels.backend import Backend, Candidates, ErrorFeedback, Values
from ...kernels.numbers import Array, Element
from .hessian import Hessian

_PLANNING = threading.Lock()


class _Step(NamedTuple):
    """What is precomputed to round one block of columns."""

    columns: Array
    """The indexes of the block's columns, in the order in which they are rounded."""
    feedback: ErrorFeedback
    factor: Array
    """The rows of U for these columns."""
    correction: Array
    """This matrix times the earlier blocks' carried error is subtracted from the columns."""


class LayerInput(Hashable, Protocol):
    """The statistics that a calibration has recorded of one layer's input."""

    def hessian(self) -> Hessian: ...

    @property
    def identity(self) -> object:
        """A fingerprint of the statistics, so that a resumed job can tell if they changed."""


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
        width, groups = values.shape[1], candidates.picks.shape[2]
        group_size = width // groups if groups > 1 else 0
        with _PLANNING:  # The threads share a layer, so one computes the plan and the rest wait.
            steps = _plan(self, rotation, group_size, backend)
        columns = _transposed(_float32(values, backend) / row_scales)
        tried = _transposed(candidates.picks)
        picks = tried[0].copy()
        carried = np.zeros((steps[0].factor.shape[1], columns.shape[1]), np.float32)
        for step in steps:
            original = columns[step.columns]
            step_groups = step.columns[::group_size] // group_size if group_size else [0]
            rounded = original - step.correction @ carried
            picks[step_groups] = backend.gptq_round(
                rounded, step.feedback, candidates._replace(picks=tried.take(step_groups, 1))
            )
            carried += step.factor.T @ (rounded - original)
            columns[step.columns] = rounded
        return _transposed(columns) * row_scales, _transposed(picks)


def row_candidates(height: int, element: Element) -> Candidates:
    """Return a single candidate of scale 1, for a format that has no scales per group."""
    return Candidates(np.zeros((1, height, 1), np.uint8), np.ones(1, np.float32), element)


def _transposed(array: Array) -> Array:
    return np.ascontiguousarray(array.swapaxes(-1, -2))


def _float32(values: Values, backend: Backend) -> Array:
    out = np.empty(values.shape, np.float32)
    backend.cast(values, out)
    return out


@lru_cache(maxsize=4)
def _plan(gptq: Gptq, rotation: int, group: int, backend: Backend) -> Sequence[_Step]:
    """Precompute the steps for a layer, in the order in which they run.

    The blocks with the largest inputs run first. Each step depends on those after it, so they are
    computed last to first. ``group`` is the number of columns per scale, or 0 for a whole row.
    """

    def rotate(rows: Array) -> Array:
        return _float32(backend.rotate(np.ascontiguousarray(rows), rotation), backend)

    hessian = gptq.input.hessian().widened(max(rotation, group))
    if rotation:
        hessian = hessian.rotated(rotate)
    diagonal = hessian.diagonal
    block_size, rank = hessian.blocks.shape[1], hessian.factor.shape[1]
    orders = [
        start + _strongest_first(diagonal[start : start + block_size], group)
        for start in range(0, len(diagonal), block_size)
    ]
    steps = []
    # A carried error c costs c^T carried_cost c, once the later blocks have cancelled their part.
    carried_cost = np.eye(rank)
    for columns in sorted(orders, key=lambda columns: diagonal[columns[0]]):
        factor, inner = hessian.factor[columns], columns % block_size
        if gptq.compensate:
            coupling = factor @ carried_cost
            block = hessian.blocks[columns[0] // block_size][np.ix_(inner, inner)]
            inverse = np.linalg.inv(block + coupling @ factor.T)
            correction = inverse @ coupling
            upper = np.linalg.cholesky((inverse + inverse.T) / 2).T
            carried_cost = carried_cost - coupling.T @ correction
        else:
            correction = 0 * factor
            upper = np.diag(diagonal[columns] ** -0.5)
        pivots = upper.diagonal()
        feed = np.ascontiguousarray(upper / pivots[:, None], np.float32)
        feedback = ErrorFeedback(feed, (pivots**-2).astype("f4"))
        steps.append(_Step(columns, feedback, factor, correction.astype("f4")))
    return steps[::-1]


def _strongest_first(diagonal: Array, group: int) -> Array:
    """Order columns by falling Hessian diagonal, and keep the columns of each group together.

    The important columns go first because then the most columns remain to cancel their error.
    """
    groups = diagonal.reshape(-1, group or len(diagonal))
    group_starts = np.arange(0, groups.size, groups.shape[1])[:, None]
    within = np.argsort(-groups, 1, kind="stable") + group_starts
    return within[np.argsort(-groups.max(1), kind="stable")].ravel()
