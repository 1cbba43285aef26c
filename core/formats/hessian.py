"""The Hessian of a layer's output error, H = mean(x x^T) over its inputs x, in a compact form.

It is stored as H = B + U U^T. B is block diagonal. U has a few columns, for the strongest
correlations across all channels. An error e in a row of the weight adds e^T H e to the squared
error of the layer's output.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array

_LEAST_VARIANCE = 0.3
"""Damping treats each column as having at least this share of the mean variance.

A column that was nearly silent in the calibration may not be so on another prompt. With no such
floor, GPTQ would move the error of the large columns into it.
"""


class Hessian(NamedTuple):
    blocks: Array
    """The blocks of B, as [count, block size, block size]. The last one is padded with zeros."""
    factor: Array
    """U, as [width, rank]."""

    @classmethod
    def identity(cls, width: int) -> Hessian:
        """Return the identity, which stands for uncorrelated channels of equal size."""
        return cls(np.ones((width, 1, 1), np.float32), np.zeros((width, 1), np.float32))

    @property
    def diagonal(self) -> Array:
        from_blocks = np.einsum("bii->bi", self.blocks).ravel()[: len(self.factor)]
        return from_blocks + np.square(self.factor).sum(1)

    def damping_for(self, samples: int) -> float:
        """A damping that goes only by the number of inputs that H was made of."""
        return 0.05 + 4 * min((self.blocks.shape[1] + self.factor.shape[1]) / max(samples, 1), 1)

    def damped(self, damping: float) -> Hessian:
        """Scale H to a mean diagonal of 1, and raise the diagonal to weaken its correlations."""
        diagonal = self.diagonal
        scale = abs(float(diagonal.mean(dtype="f8"))) or 1.0
        count, block_size = self.blocks.shape[:2]
        padded = np.zeros(count * block_size)
        padded[: len(diagonal)] = diagonal / scale
        added = damping * (padded + max(float(np.median(diagonal / scale)), _LEAST_VARIANCE))
        on_diagonal = added.reshape(count, block_size, 1) * np.eye(block_size)
        return Hessian((self.blocks / scale + on_diagonal).astype("f4"), self.factor / scale**0.5)

    def widened(self, block_size: int) -> Hessian:
        """Return the same H in blocks of at least ``block_size``. All sizes are powers of two."""
        count, old_size = self.blocks.shape[:2]
        ratio = block_size // old_size
        if ratio <= 1:
            return self
        blocks = np.zeros((-(-count // ratio), block_size, block_size), np.float32)
        for position in range(ratio):
            old_blocks = self.blocks[position::ratio]
            span = slice(position * old_size, (position + 1) * old_size)
            blocks[: len(old_blocks), span, span] = old_blocks
        return Hessian(blocks, self.factor)

    def rotated(self, rotate: Callable[[Array], Array]) -> Hessian:
        """Return the Hessian of the rotated input.

        ``rotate`` rotates each row of a matrix, in groups of columns no wider than a block.
        """
        blocks = np.empty_like(self.blocks)
        for block, out in zip(self.blocks, blocks, strict=True):  # One at a time, to save memory.
            out[:] = rotate(rotate(block).T).T
        return Hessian(blocks, rotate(self.factor.T).T)

    def energies(self, rows: Array) -> Array:
        """Return e^T H e for each row e. For a row of errors, that is the squared output error."""
        count, block_size = self.blocks.shape[:2]
        padded = np.pad(rows, ((0, 0), (0, count * block_size - rows.shape[1])))
        runs = padded.reshape(len(rows), count, block_size).transpose(1, 0, 2)
        from_blocks = (runs @ self.blocks * runs).sum((0, 2), "f8")
        return from_blocks + np.square(rows @ self.factor).sum(1, "f8")
