"""LoRA changes that are computed from the weight itself: DoRA, OFT and GLoRA."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import Shape
from ..disk.tensors import overlaps
from ..weights.weights import Weight
from ..weights.workers import Worker
from .matrices import Matrix, channels_of

_EPSILON = np.finfo(np.float32).eps


@dataclass(frozen=True, eq=False)
class Channels(Matrix):
    """The output channels of the model that a module of the LoRA refers to, before the change."""

    pieces: Sequence[tuple[Weight, range]]

    def rows(self, rows: range, worker: Worker) -> Array:
        out = worker.empty((len(rows), self.shape[1]), "f4")
        start = 0
        for number, part in overlaps([span for _, span in self.pieces], rows.start, rows.stop):
            with worker.borrowing():
                out[start : start + len(part)] = channels_of(self.pieces[number][0], part, worker)
            start += len(part)
        return out


@dataclass(frozen=True, eq=False)
class Sum(Matrix):
    first: Matrix
    second: Matrix
    factor: float
    """The factor of the second matrix."""

    def rows(self, rows: range, worker: Worker) -> Array:
        out = self.first.rows(rows, worker)
        with worker.borrowing():
            out += np.float32(self.factor) * self.second.rows(rows, worker)
        return out


@dataclass(frozen=True, eq=False)
class MixedInputs(Matrix):
    """GLoRA's ``weight @ left @ right``. In a convolution, it may mix only the input channels."""

    weight: Matrix
    left: Matrix
    right: Matrix

    def rows(self, rows: range, worker: Worker) -> Array:
        inputs = self.left.shape[0]
        weight = self.weight.rows(rows, worker).reshape(len(rows), inputs, -1).swapaxes(1, 2)
        mixed = weight.reshape(-1, inputs) @ self.left.whole(worker) @ self.right.whole(worker)
        return mixed.reshape(weight.shape).swapaxes(1, 2).reshape(len(rows), -1)


class _Solved:
    """The rotations of one layer's blocks. Each is solved by the first thread that needs it."""

    def __init__(self, shape: Shape) -> None:
        self.rotations = np.empty((math.prod(shape[:-2]), *shape[-2:]), np.float32)
        self.missing = np.ones(len(self.rotations), bool)
        self.lock = threading.Lock()


_LOCK = threading.Lock()
_SOLVED: WeakValueDictionary[tuple[Weight, float, float], _Solved] = WeakValueDictionary()
_IN_USE: WeakKeyDictionary[Worker, deque[_Solved]] = WeakKeyDictionary()
"""Keeps alive the rotations that each thread used last. All others are freed."""
_KEPT_BY_A_THREAD = 3


@dataclass(frozen=True, eq=False)
class Rotation(Matrix):
    """What OFT or BOFT adds to a weight by rotating blocks of its output channels.

    OFT has one stage. BOFT has several, and each pairs channels that are twice as far apart.
    """

    weight: Matrix
    blocks: Weight
    """The generators, as [block, side, side] for OFT and [stage, block, side, side] for BOFT."""
    limit: float
    """If it is above 0, the generators are scaled down to have at most this norm."""
    rescale: Matrix | None
    strength: float

    def rows(self, rows: range, worker: Worker) -> Array:
        # Each wanted row is a sum of the weight's rows. Its coefficients are found backwards.
        identity = np.eye(len(rows), self.shape[0], rows.start, np.float32)
        mixture = identity.copy()
        for stage in reversed(range(math.prod(self.blocks.shape[:-3]))):
            channels = self._channels(stage)
            used = np.flatnonzero(mixture[:, channels].any((0, 2)))
            blocks = range(used[0], used[-1] + 1)
            channels = channels[blocks.start : blocks.stop]
            rotated = mixture[:, channels].swapaxes(0, 1) @ self._rotations(stage, blocks, worker)
            mixture[:, channels] = rotated.swapaxes(0, 1)
        if self.rescale:
            mixture *= self.rescale.rows(rows, worker)
        mixture -= identity
        out = np.zeros((len(rows), self.shape[1]), np.float32)
        for tile in self.weight.tiles():
            if (coefficients := mixture[:, tile.start : tile.stop]).any():
                with worker.borrowing():
                    out += coefficients @ self.weight.rows(tile, worker)
        return out

    def _channels(self, stage: int) -> Array:
        """The output channels of each block of a stage."""
        side, channels = self.blocks.shape[-1], np.arange(self.shape[0])
        if len(self.blocks.shape) == 4:
            return channels.reshape(-1, 2, 2**stage * (side // 2)).swapaxes(1, 2).reshape(-1, side)
        return channels.reshape(-1, side)

    def _rotations(self, stage: int, blocks: range, worker: Worker) -> Array:
        """The rotations of some blocks of a stage. They are shared, so do not change them."""
        first, solved = stage * self.blocks.shape[-3], self._solved(worker)
        start, stop = first + blocks.start, first + blocks.stop
        with solved.lock:
            if (missing := start + np.flatnonzero(solved.missing[start:stop])).size:
                new = range(missing[0], missing[-1] + 1)
                solved.rotations[missing] = self._solve(new, worker)[missing - new.start]
                solved.missing[missing] = False
        return solved.rotations[start:stop]

    def _solved(self, worker: Worker) -> _Solved:
        with _LOCK:
            key = self.blocks, self.limit, self.strength
            solved = _SOLVED.get(key) or _SOLVED.setdefault(key, _Solved(self.blocks.shape))
            in_use = _IN_USE.setdefault(worker, deque(maxlen=_KEPT_BY_A_THREAD))
            if solved not in in_use:
                in_use.append(solved)
            return solved

    def _solve(self, blocks: range, worker: Worker) -> Array:
        """The Cayley transform of each generator, mixed with the identity by the strength."""
        skew = self._skew(blocks, worker)
        if self.limit > 0:
            skew *= min(self.limit / (self._norm(worker) + 1e-8), 1)
        identity = np.eye(skew.shape[-1], dtype=np.float32)
        rotations = np.linalg.solve(identity - skew, identity + skew)
        if len(self.blocks.shape) == 3:
            rotations = rotations.swapaxes(1, 2)
        return identity + np.float32(self.strength) * (rotations - identity)

    def _skew(self, blocks: range, worker: Worker) -> Array:
        side = self.blocks.shape[-1]
        with worker.borrowing():
            values = self.blocks.float32(range(blocks.start * side, blocks.stop * side), worker)
            values = values.reshape(-1, side, side)
            return values - values.swapaxes(1, 2)

    def _norm(self, worker: Worker) -> float:
        def square_sum(blocks: range) -> float:
            return float(np.square(self._skew(blocks, worker), dtype=np.float64).sum())

        count = math.prod(self.blocks.shape[:-2])
        parts = [range(start, min(start + 16, count)) for start in range(0, count, 16)]
        return math.sqrt(worker.scan(self, lambda: parts, square_sum, sum))


Norm = Literal["old rows", "new rows", "new columns"]
"""What DoRA divides by. ComfyUI takes a row's norm before the change, and PEFT after it."""


@dataclass(frozen=True, eq=False)
class Decomposed(Matrix):
    """What DoRA adds: the changed weight is scaled to a trained magnitude for each channel."""

    weight: Matrix
    change: Matrix
    factor: float
    magnitudes: Matrix
    norm: Norm

    def rows(self, rows: range, worker: Worker) -> Array:
        magnitudes = self.magnitudes.whole(worker).ravel()
        old, new = self._old_and_new(rows, worker)
        if self.norm == "new columns":
            factors = magnitudes / (self._column_norms(len(magnitudes), worker) + _EPSILON)
            new *= factors.repeat(self.shape[1] // len(magnitudes))
        else:
            norms = np.linalg.norm(old if self.norm == "old rows" else new, axis=1)
            new *= (magnitudes[rows.start : rows.stop] / (norms + _EPSILON))[:, None]
        new -= old
        return new

    def _old_and_new(self, rows: range, worker: Worker) -> tuple[Array, Array]:
        old, new = self.weight.rows(rows, worker), self.change.rows(rows, worker)
        new *= np.float32(self.factor)
        new += old
        return old, new

    def _column_norms(self, inputs: int, worker: Worker) -> Array:
        def square_sums(rows: range) -> Array:
            new = self._old_and_new(rows, worker)[1].reshape(len(rows), inputs, -1)
            return np.square(new).sum((0, 2))

        return np.sqrt(worker.scan(self, self.tiles, square_sums, lambda sums: np.sum(sums, 0)))
