"""Running sums for the Hessian H of one layer input, in the form that ``Hessian`` stores.

The low-rank part comes from a Nystrom sketch: H times a fixed random matrix. A Nystrom
approximation never exceeds H in any direction, so the remaining blocks are positive semidefinite.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from .statistics import InputStatistics, as_tensor

MOST_ROWS = 2048
"""The most rows to use from one call, so that a video needs no more memory than an image."""
_STRUCTURES = ((128, 128), (64, 128), (64, 64), (32, 64), (32, 32), (16, 16), (4, 8), (1, 1))


def structure_for(columns: int, memory: int) -> tuple[int, int]:
    """The largest (block size, rank) at which the sums for ``columns`` inputs fit in ``memory``."""
    fitting = (s for s in _STRUCTURES if 4 * columns * sum(s) <= memory)
    return next(fitting, _STRUCTURES[-1])


def some_rows(x: Tensor, turn: int = 0) -> Tensor:
    """At most ``MOST_ROWS`` evenly spaced rows of a layer's input or output, in float32.

    ``turn`` shifts the first row, so that successive calls sample different positions.
    """
    rows = x.detach().reshape(-1, x.shape[-1])
    # The stride is made odd, because an even one would always hit the same columns of an image.
    stride = -(-len(rows) // MOST_ROWS) | 1
    return rows[turn % stride :: stride].float()


@lru_cache(maxsize=8)
def _sketch(width: int, rank: int) -> Tensor:
    return torch.randn(width, rank, generator=torch.Generator().manual_seed(0), device="cpu")


class InputSums:
    """The sums for one input. Products are computed on its device, and added up in main memory."""

    def __init__(self, width: int, side: int, rank: int) -> None:
        self._blocks = torch.zeros(-(-width // side), side, side, device="cpu")
        self._sketched = torch.zeros(width, rank, device="cpu")
        self._scale: Tensor | None = None
        self._calls = self._samples = 0

    def add(self, x: Tensor) -> None:
        rows = some_rows(x, self._calls)
        if self._scale is None:
            # The sketch normalizes the channels, or a few large ones would use up all of its rank.
            energy = rows.square().mean(0).cpu()
            self._scale = (energy + energy.median() + 1e-6 * energy.mean() + 1e-20).rsqrt()
        count, side, _ = self._blocks.shape
        width = rows.shape[1]
        runs = torch.nn.functional.pad(rows, (0, count * side - width)) if width % side else rows
        runs = runs.reshape(len(rows), count, side).transpose(0, 1)
        blocks = runs.mT @ runs
        sketched = rows.T @ (rows @ self._test_matrix().to(rows.device))
        self._blocks += blocks.cpu()
        self._sketched += sketched.cpu()
        self._calls += 1
        self._samples += len(rows)

    def statistics(self) -> InputStatistics:
        sketched = self._sketched.double() / self._samples
        core = self._test_matrix().double().T @ sketched
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        # Drop the smallest eigenvalues, which are only rounding errors of the float32 sums.
        weights = torch.where(values > 1e-4 * values[-1].abs(), values.rsqrt(), 0)
        factor = (sketched @ (vectors * weights)).float()
        count, side, _ = self._blocks.shape
        runs = torch.nn.functional.pad(factor, (0, 0, 0, count * side - len(factor)))
        runs = runs.reshape(count, side, -1)
        blocks = self._blocks / self._samples - runs @ runs.mT
        return InputStatistics(as_tensor(blocks.numpy()), as_tensor(factor.numpy()), self._samples)

    def _test_matrix(self) -> Tensor:
        assert self._scale is not None
        return _sketch(*self._sketched.shape) * self._scale[:, None]
