"""Choosing how far to trust a layer's Hessian, from inputs that it was not made of."""

from __future__ import annotations

import torch
from torch import Tensor

from ..formats.hessian import Hessian

_DAMPINGS = (0.1, 0.3, 1.0, 3.0, 10.0)
CAUTIOUS = 2.0
"""The damping if no input was held out."""
_COLUMNS = 256
"""Only this many columns are tried, so that the time does not depend on the layer's width."""


def best_damping(hessian: Hessian, held_out: Tensor) -> float:
    """The damping with which each column of the held-out rows is best predicted from the others.

    GPTQ cancels a column's rounding error as far as the later columns predict its input, so what
    they fail to predict is what reaches the layer's output.
    """
    rows = torch.nn.functional.normalize(held_out.float(), dim=1)[:, :_COLUMNS].T
    part = Hessian(hessian.blocks[: _COLUMNS // hessian.blocks.shape[1]], hessian.factor[:_COLUMNS])
    # Each column counts in relation to its size, or a few large ones would decide alone.
    variances = torch.from_numpy(part.diagonal).abs()
    sizes = variances + variances.median() + 1e-6 * variances.mean() + 1e-30

    def unpredicted(damping: float) -> float:
        blocks, factor = map(torch.from_numpy, part.damped(damping))
        dense = torch.block_diag(*blocks)[: len(rows), : len(rows)] + factor @ factor.T
        lower, failed = torch.linalg.cholesky_ex(dense)
        if failed:
            return float("inf")
        residuals = torch.linalg.solve_triangular(lower / lower.diagonal(), rows, upper=False)
        return float((residuals.square().mean(1) / sizes).sum())

    # Of equal results, the first wins, so the most cautious comes first.
    return min(reversed(_DAMPINGS), key=unpredicted)
