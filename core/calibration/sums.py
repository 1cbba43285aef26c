"""Running sums for the second moments of one input.

The low-rank part is a Nystrom sketch: H times a fixed random matrix. What it gives never exceeds
H in any direction, so the blocks that remain are positive too.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from .statistics import InputStatistics, as_tensor

MOST_ROWS = 2048
"""Of one call. The rest are left out, so that a video needs no more memory than an image."""
_STRUCTURES = ((128, 128), (64, 128), (64, 64), (32, 64), (32, 32), (16, 16), (4, 8), (1, 1))


def structure_for(columns: int, memory: int) -> tuple[int, int]:
    """The largest side of a block and rank at which so many columns fit in ``memory``."""
    fitting = (s for s in _STRUCTURES if 4 * columns * sum(s) <= memory)
    return next(fitting, _STRUCTURES[-1])


def some_rows(x: Tensor, turn: int = 0) -> Tensor:
    """A layer's input or output as at most ``MOST_ROWS`` rows of float32, evenly spread."""
    rows = x.detach().reshape(-1, x.shape[-1])
    stride = -(-len(rows) // MOST_ROWS) | 1  # An even one would keep to some columns of an image.
    return rows[turn % stride :: stride].float()


@lru_cache(maxsize=8)
def _sketch(width: int, rank: int) -> Tensor:
    return torch.randn(width, rank, generator=torch.Generator().manual_seed(0), device="cpu")


class InputSums:
    """Products are made on the input's device, and summed in main memory."""

    def __init__(self, width: int, side: int, rank: int) -> None:
        self._blocks = torch.zeros(-(-width // side), side, side, device="cpu")
        self._sketched = torch.zeros(width, rank, device="cpu")
        self._scale: Tensor | None = None
        self._calls = self._samples = 0

    def add(self, x: Tensor) -> None:
        rows = some_rows(x, self._calls)
        if self._scale is None:  # Else a few large channels would use up the rank.
            energy = rows.square().mean(0).cpu()
            self._scale = (energy + energy.median() + 1e-6 * energy.mean() + 1e-20).rsqrt()
        (count, side, _), width = self._blocks.shape, rows.shape[1]
        runs = torch.nn.functional.pad(rows, (0, count * side - width)) if width % side else rows
        runs = runs.reshape(len(rows), count, side).transpose(0, 1)
        blocks, sketched = runs.mT @ runs, rows.T @ (rows @ self._test().to(rows.device))
        self._blocks += blocks.cpu()
        self._sketched += sketched.cpu()
        self._calls, self._samples = self._calls + 1, self._samples + len(rows)

    def statistics(self) -> InputStatistics:
        sketched = self._sketched.double() / self._samples
        core = self._test().double().T @ sketched
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        # The sums are float32, so directions this weak are rounding errors.
        weights = torch.where(values > 1e-4 * values[-1].abs(), values.rsqrt(), 0)
        factor = (sketched @ (vectors * weights)).float()
        count, side, _ = self._blocks.shape
        runs = torch.nn.functional.pad(factor, (0, 0, 0, count * side - len(factor)))
        runs = runs.reshape(count, side, -1)
        blocks = self._blocks / self._samples - runs @ runs.mT
        return InputStatistics(as_tensor(blocks.numpy()), as_tensor(factor.numpy()), self._samples)

    def _test(self) -> Tensor:
        assert self._scale is not None
        return _sketch(*self._sketched.shape) * self._scale[:, None]
