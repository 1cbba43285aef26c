"""The second moments of a layer's input, H = mean(x x^T), in a form that stays small.

H = B + U U^T. U has a few columns, for the directions in which all channels move together, and B
has square blocks along its diagonal. A row's error e adds e^T H e to the layer's output.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array


class Hessian(NamedTuple):
    blocks: Array
    """B, as [count, side, side]; the last is padded with zeros."""
    factor: Array
    """U, as [width, rank]."""

    @classmethod
    def white(cls, width: int) -> Hessian:
        """Of channels that are equal and unrelated."""
        return cls(np.ones((width, 1, 1), np.float32), np.zeros((width, 1), np.float32))

    @property
    def diagonal(self) -> Array:
        own = np.einsum("bii->bi", self.blocks).ravel()[: len(self.factor)]
        return own + np.square(self.factor).sum(1)

    def damped(self, samples: int) -> Hessian:
        """Scaled to a mean diagonal of 1, and trusted less the fewer samples there were."""
        scale = abs(float(self.diagonal.mean(dtype="f8"))) or 1.0
        count, side = self.blocks.shape[:2]
        diagonal = np.zeros(count * side)
        diagonal[: len(self.factor)] = self.diagonal / scale
        share = 0.05 + 4 * min((side + self.factor.shape[1]) / max(samples, 1), 1)
        floor = max(float(np.median(diagonal[: len(self.factor)])), 1e-6)
        added = (share * (diagonal + floor)).reshape(count, side, 1) * np.eye(side)
        return Hessian((self.blocks / scale + added).astype("f4"), self.factor / scale**0.5)

    def widened(self, side: int) -> Hessian:
        """The same H in blocks of at least ``side``, which is a power of two like their own."""
        count, own = self.blocks.shape[:2]
        if (each := side // own) <= 1:
            return self
        blocks = np.zeros((-(-count // each), side, side), np.float32)
        for at in range(each):
            some, span = self.blocks[at::each], slice(at * own, (at + 1) * own)
            blocks[: len(some), span, span] = some
        return Hessian(blocks, self.factor)

    def rotated(self, rotate: Callable[[Array], Array]) -> Hessian:
        """Those of the rotated input. ``rotate`` works on rows, in runs within one block."""
        blocks, side = self.blocks, self.blocks.shape[1]
        for _ in range(2):
            blocks = rotate(blocks.reshape(-1, side)).reshape(-1, side, side).transpose(0, 2, 1)
        return Hessian(blocks, rotate(self.factor.T).T)

    def energies(self, rows: Array) -> Array:
        """e^T H e for each row e."""
        count, side = self.blocks.shape[:2]
        padded = np.pad(rows, ((0, 0), (0, count * side - rows.shape[1])))
        runs = padded.reshape(len(rows), count, side).transpose(1, 0, 2)
        own = (runs @ self.blocks * runs).sum((0, 2), "f8")
        return own + np.square(rows @ self.factor).sum(1, "f8")
