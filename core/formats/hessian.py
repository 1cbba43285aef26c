"""The Hessian of a layer's output error, H = mean(x x^T) over its inputs x, in a compact form.

It is stored as H = B + U U^T. B is block diagonal. U has a few columns, for the strongest
correlations across all channels. An error e in a row of the weight adds e^T H e to the squared
error of the layer's output.

A recording takes the largest block size and rank, up to 128, that fit its memory. For Flux and the
default of 1 GB, both are 64, and 24 sample tokens are kept.
"""

from __future__ import annotations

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

    def wide_block(self, index: int, size: int) -> Array:
        """Return one block of B, as if its blocks had ``size`` columns, a multiple of their own."""
        old_size = self.blocks.shape[1]
        ratio = size // old_size
        block = np.zeros((size, size), np.float32)
        for position, old_block in enumerate(self.blocks[index * ratio : (index + 1) * ratio]):
            span = slice(position * old_size, (position + 1) * old_size)
            block[span, span] = old_block
        return block

    def energies(self, rows: Array) -> Array:
        """Return e^T H e for each row e. For a row of errors, that is the squared output error."""
        count, block_size = self.blocks.shape[:2]
        padded = np.pad(rows, ((0, 0), (0, count * block_size - rows.shape[1])))
        runs = padded.reshape(len(rows), count, block_size).transpose(1, 0, 2)
        from_blocks = (runs @ self.blocks * runs).sum((0, 2), "f8")
        return from_blocks + np.square(rows @ self.factor).sum(1, "f8")
