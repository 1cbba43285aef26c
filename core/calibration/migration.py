"""Filling in the damping and the sample of rows that a calibration of version 1 lacks.

A file of version 2 lacks them too if it is a saved copy of such a calibration.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array
from ..disk.reader import Reader
from ..disk.tensors import Tensor
from ..formats.hessian import Hessian

_DRAWN_ROWS = 32


@dataclass(frozen=True, slots=True)
class DrawnRows(Tensor):
    """Random rows with the variances of a recorded input. They are drawn when they are read."""

    blocks: Tensor
    factor: Tensor

    @property
    def path(self) -> Path | None:
        return self.blocks.path

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        blocks, factor = (
            np.frombuffer(tensor.whole(reader), "<f4").reshape(tensor.shape)
            for tensor in (self.blocks, self.factor)
        )
        with np.errstate(all="ignore"):
            deviations = np.sqrt(np.abs(Hessian(blocks, factor).diagonal))
            rows = np.random.default_rng(0).standard_normal(self.shape, np.float32) * deviations
        return rows.reshape(-1).view(np.uint8)[start:stop]


def migrated(
    blocks: Tensor, factor: Tensor, samples: int, damping: float | None, rows: Tensor | None
) -> tuple[float, Tensor]:
    """An input's damping and rows: those that the file has, or else estimates from its Hessian."""
    side, (width, rank) = blocks.shape[1], factor.shape
    if damping is None:
        # The fewer samples the Hessian was made of, the less it is trusted.
        damping = 0.05 + 4 * min((side + rank) / max(samples, 1), 1)
    return damping, rows or DrawnRows("F32", (_DRAWN_ROWS, width), blocks, factor)
