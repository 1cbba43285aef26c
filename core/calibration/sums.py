"""Running sums for the Hessian H of one layer input, in the form that ``Hessian`` stores.

The low-rank part comes from a Nystrom sketch: H times a fixed random matrix. A Nystrom
approximation never exceeds H in any direction, so the remaining blocks are positive semidefinite.
"""

from __future__ import annotations

import random
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..disk.tensors import BytesTensor
from ..formats.hessian import Hessian
from .damping import CAUTIOUS, best_damping
from .statistics import InputStatistics, as_tensor

MOST_ROWS = 2048
"""The most rows to use from one call, so that a video needs no more memory than an image."""


class Structure(NamedTuple):
    """How much is kept of each input."""

    side: int
    """The size of the Hessian's blocks."""
    rank: int
    rows: int
    """The number of sample rows."""

    @property
    def bytes_per_column(self) -> int:
        return 4 * (self.side + self.rank) + 2 * self.rows


_STRUCTURES = (
    Structure(128, 128, 64),
    Structure(64, 128, 64),
    Structure(64, 64, 24),
    Structure(32, 64, 24),
    Structure(32, 32, 16),
    Structure(16, 16, 16),
    Structure(4, 4, 8),
    Structure(1, 1, 2),
)


def structure_for(columns: int, memory: int) -> Structure:
    """The largest structure at which the sums for ``columns`` inputs fit in ``memory``."""
    fitting = (s for s in _STRUCTURES if columns * s.bytes_per_column <= memory)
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


class RowSample:
    """A fixed number of rows, each drawn with equal chance from all that were offered."""

    def __init__(self, count: int, width: int) -> None:
        self.rows = torch.zeros(count, width, dtype=torch.bfloat16, device="cpu")
        self._random = random.Random(0)
        self._offered = 0

    def restart(self) -> None:
        """Let the next rows replace all of the present ones."""
        self._offered = 0

    def offer(self, rows: Tensor) -> None:
        self._offered += len(rows)
        chance = len(rows) / self._offered
        slots = [slot for slot in range(len(self.rows)) if self._random.random() < chance]
        if slots:
            drawn = self._random.choices(range(len(rows)), k=len(slots))
            self.rows[slots] = rows[drawn].to(self.rows)


class InputSums:
    """The sums for one input. Products are computed on its device, and added up in main memory."""

    def __init__(self, width: int, structure: Structure) -> None:
        side, rank, rows = structure
        self._blocks = torch.zeros(-(-width // side), side, side, device="cpu")
        self._sketched = torch.zeros(width, rank, device="cpu")
        self._sample = RowSample(rows, width)
        self._sample_is_held_out = False
        self._scale: Tensor | None = None
        self._calls = self._samples = self._tokens = 0

    def add(self, x: Tensor, held_out: bool) -> None:
        """Record an input. If it is held out, it goes to the sample of rows and not to the sums.

        Until an input is held out, the sample is taken from the others.
        """
        rows = x.detach().reshape(-1, x.shape[-1])
        self._tokens += len(rows)
        # A layer that first runs on a held-out prompt needs sums all the same.
        held_out = held_out and self._samples > 0
        if held_out and not self._sample_is_held_out:
            self._sample_is_held_out = True
            self._sample.restart()
        if held_out == self._sample_is_held_out:
            self._sample.offer(rows)
        if not held_out:
            self._add_to_sums(some_rows(rows, self._calls))

    def _add_to_sums(self, rows: Tensor) -> None:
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
        hessian, rows = Hessian(blocks.numpy(), factor.numpy()), self._sample.rows
        damping = best_damping(hessian, rows) if self._sample_is_held_out else CAUTIOUS
        return InputStatistics(
            blocks=as_tensor(hessian.blocks),
            factor=as_tensor(hessian.factor),
            samples=self._samples,
            tokens=self._tokens,
            damping=damping,
            rows=BytesTensor("BF16", tuple(rows.shape), rows.view(torch.int16).numpy().tobytes()),
            held_out=self._sample_is_held_out,
        )

    def _test_matrix(self) -> Tensor:
        assert self._scale is not None
        return _sketch(*self._sketched.shape) * self._scale[:, None]
