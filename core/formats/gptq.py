"""Rounding that minds the layer's input, in the manner of GPTQ (Frantar et al., 2022).

Columns are rounded in turn, and those still to come move so as to cancel the error in the output.
With H = B + U U^T, all that a block needs to know of the blocks before it is the sum of their
errors times U. So the work grows with the block's side and the rank, not with the layer's width.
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
    columns: Array
    """Those of one block, in the order in which they are rounded."""
    feedback: ErrorFeedback
    factor: Array
    """Their rows of U."""
    pull: Array
    """How far they move for the errors of the blocks before."""


class LayerInput(Hashable, Protocol):
    """What a calibration knows about one layer's input."""

    def hessian(self) -> Hessian: ...

    @property
    def identity(self) -> object:
        """Plain values that are equal only for equal statistics."""


class Gptq(NamedTuple):
    """Rounding that is guided by a calibration."""

    input: LayerInput
    compensate: bool
    """Without this, the moments only weight the search for scales."""

    def round(
        self, values: Values, rotation: int, rows: Array, candidates: Candidates, backend: Backend
    ) -> tuple[Array, Array]:
        """Values that the format holds exactly, and each group's pick.

        ``values`` are rotated already, and ``rows`` has a scale for each row, or one for all.
        """
        width, groups = values.shape[1], candidates.picks.shape[2]
        group = width // groups if groups > 1 else 0
        with _PLANNING:  # The threads work on one layer, and would all plan it at once.
            steps = _plan(self, rotation, group, backend)
        exact = _transposed(_float32(values, backend) / rows)
        tried = _transposed(candidates.picks)
        picks = tried[0].copy()
        carried = np.zeros((steps[0].factor.shape[1], exact.shape[1]), np.float32)
        for step in steps:
            wanted, some = exact[step.columns], step.columns[::group] // group if group else [0]
            rounded = wanted - step.pull @ carried
            picks[some] = backend.gptq_round(
                rounded, step.feedback, candidates._replace(picks=tried.take(some, 1))
            )
            carried += step.factor.T @ (rounded - wanted)
            exact[step.columns] = rounded
        return _transposed(exact) * rows, _transposed(picks)


def row_candidates(height: int, element: Element) -> Candidates:
    """For a format with no scales but those of its rows."""
    return Candidates(np.zeros((1, height, 1), np.uint8), np.ones(1, np.float32), element)


def _transposed(array: Array) -> Array:
    return np.ascontiguousarray(array.swapaxes(-1, -2))


def _float32(values: Values, backend: Backend) -> Array:
    out = np.empty(values.shape, np.float32)
    backend.cast(values, out)
    return out


@lru_cache(maxsize=4)
def _plan(gptq: Gptq, rotation: int, group: int, backend: Backend) -> Sequence[_Step]:
    def rotate(rows: Array) -> Array:
        return _float32(backend.rotate(np.ascontiguousarray(rows), rotation), backend)

    hessian = gptq.input.hessian().widened(max(rotation, group))
    hessian = hessian.rotated(rotate) if rotation else hessian
    diagonal, side, rank = hessian.diagonal, hessian.blocks.shape[1], hessian.factor.shape[1]
    orders = [
        start + _strongest_first(diagonal[start : start + side], group)
        for start in range(0, len(diagonal), side)
    ]
    steps, slack = [], np.eye(rank)  # What the carried error costs, once later blocks have moved.
    for columns in sorted(orders, key=lambda columns: diagonal[columns[0]]):
        factor, inner = hessian.factor[columns], columns % side
        if gptq.compensate:
            reach = factor @ slack
            own = hessian.blocks[columns[0] // side][np.ix_(inner, inner)] + reach @ factor.T
            inverse = np.linalg.inv(own)
            pull, upper = inverse @ reach, np.linalg.cholesky((inverse + inverse.T) / 2).T
            slack = slack - reach.T @ pull
        else:
            pull, upper = 0 * factor, np.diag(diagonal[columns] ** -0.5)
        pivots = upper.diagonal()
        feed = np.ascontiguousarray(upper / pivots[:, None], np.float32)
        feedback = ErrorFeedback(feed, (pivots**-2).astype("f4"))
        steps.append(_Step(columns, feedback, factor, pull.astype("f4")))
    return steps[::-1]


def _strongest_first(energies: Array, group: int) -> Array:
    """Late columns have few others left to cancel their error. Groups stay together."""
    runs = energies.reshape(-1, group or len(energies))
    within = np.argsort(-runs, 1, kind="stable") + np.arange(0, runs.size, runs.shape[1])[:, None]
    return within[np.argsort(-runs.max(1), kind="stable")].ravel()
