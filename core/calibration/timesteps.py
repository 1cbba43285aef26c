"""Computing the input of the layers that only the timestep drives, with no torch and no prompt.

As the timestep runs through its range, that input traces a curve which spans few directions. So
GPTQ can move nearly all rounding error into directions that the layer never sees.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array, widen
from ...kernels.plain import PLAIN
from ..architectures.timesteps import Embedder
from ..base.dtypes import NUMPY
from ..base.errors import WeightpressError
from ..disk.tensors import Tensor
from ..formats.hessian import Hessian
from ..weights.weights import Weight
from ..weights.workers import Pool, Worker

TIMESTEPS = 1025
"""The curve is computed at this many evenly spaced timesteps, with both ends included."""
_DAMPING = 1e-2
"""Relative to the mean variance. Less would gain little beside the rounding of 8-bit inputs."""
_MOST_RANK = 256
_BLOCK = 32
_SAMPLE_ROWS = 32
_CHUNK_VALUES = 1 << 20


def curve_of(embedder: Embedder, shares: Array) -> Array:
    """The modulation's input in float32, with one row for each share of the timestep's range.

    If the model has a table of offsets, the rows take them in turn.
    """
    embedding, tensors = embedder.embedding, embedder.tensors
    count = tensors[f"{embedding.first}.weight"].shape[1] // 2
    frequencies = (embedding.longest_period ** -(np.arange(count) / count)).astype("f4")[None]
    if embedding.has_bf16_frequencies:
        rounded = np.empty(frequencies.shape, NUMPY["BF16"])
        PLAIN.cast(frequencies, rounded)
        frequencies = widen(rounded)
    angles = embedding.last_timestep * shares[:, None] * frequencies
    x = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype("f4")
    with closing(Worker(Pool("auto"))) as worker, worker.decoding_plainly():
        x = _silu(_linear(x, embedder, embedding.first, worker))
        x = _linear(x, embedder, embedding.second, worker)
        if table := tensors.get(embedding.offsets):
            for index, offset in enumerate(_finite(table, range(table.shape[0]), worker)):
                x[index :: table.shape[0]] += offset
    return _silu(x)


def _linear(x: Array, embedder: Embedder, name: str, worker: Worker) -> Array:
    weight = embedder.tensors[f"{name}.weight"]
    out = np.empty((len(x), weight.shape[0]), np.float32)
    for rows in weight.chunks(_CHUNK_VALUES):
        with worker.borrowing(), np.errstate(all="ignore"):
            out[:, rows.start : rows.stop] = x @ _finite(weight, rows, worker).T
    if bias := embedder.tensors.get(f"{name}.bias"):
        out += _finite(bias, range(bias.shape[0]), worker).ravel()
    if not np.isfinite(out).all():
        raise _damaged(weight, "its output overflows")
    return out


def _finite(weight: Weight, rows: range, worker: Worker) -> Array:
    values = weight.float32(rows, worker)
    if not np.isfinite(values).all():
        raise _damaged(weight, "it holds NaN or infinity")
    return values


def _damaged(weight: Weight, fault: str) -> WeightpressError:
    cause = f"{fault}, so the input of the modulation layers cannot be computed."
    remedy = "The model is damaged: download or export it again."
    return WeightpressError(cause, remedy, weight.path, weight.name)


def _silu(x: Array) -> Array:
    """This overwrites ``x``, a row at a time to save memory."""
    with np.errstate(over="ignore"):
        for row in x:
            row /= 1 + np.exp(-row)
    return x


def principal_directions(curve: Array, count: int) -> tuple[Array, Array]:
    """The curve's largest mean squares along orthogonal directions, and those directions as rows.

    Directions that hold nothing but rounding noise are left out.
    """
    exact = curve.astype("f8")
    squares, mixtures = np.linalg.eigh(exact @ exact.T)
    squares, mixtures = squares[::-1][:count], mixtures.T[::-1][:count]
    is_real = squares > 1e-14 * squares[0]
    squares, mixtures = squares[is_real], mixtures[is_real]
    return squares / len(curve), mixtures @ exact / np.sqrt(squares)[:, None]


class _Statistics(NamedTuple):
    hessian: Hessian
    rows: Array


class TimestepInput:
    """The statistics of the curve, for GPTQ. They are computed when they are first needed."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._lock = threading.Lock()
        self._statistics: _Statistics | None = None

    @property
    def tensors(self) -> Sequence[Tensor]:
        weights = self.embedder.tensors.values()
        return [tensor for weight in weights for tensor in weight.source_tensors]

    @property
    def settings(self) -> object:
        weights = [weight.fingerprint for weight in self.embedder.tensors.values()]
        return self.embedder.embedding, TIMESTEPS, _DAMPING, _MOST_RANK, weights

    def hessian(self) -> Hessian:
        return self._computed().hessian

    def rows(self) -> Array:
        """A sample of the input, at timesteps that the Hessian was not made of."""
        return self._computed().rows

    def _computed(self) -> _Statistics:
        with self._lock:
            if self._statistics is None:
                unseen = (np.arange(_SAMPLE_ROWS) + 1 / 3) / _SAMPLE_ROWS
                curve = curve_of(self.embedder, np.append(np.linspace(0, 1, TIMESTEPS), unseen))
                rows = curve[TIMESTEPS:].copy()
                self._statistics = _Statistics(_hessian(curve[:TIMESTEPS]), rows)
            return self._statistics


def _hessian(curve: Array) -> Hessian:
    """The damped Hessian, scaled to a mean diagonal of 1."""
    width = curve.shape[1]
    variance = float(np.einsum("ij,ij->", curve, curve, dtype="f8")) / curve.size
    if not variance:
        return Hessian.identity(width)
    squares, directions = principal_directions(curve, _MOST_RANK)
    # A direction that is weaker than the damping would cost time, and change nothing.
    rank = int((squares > _DAMPING * variance).sum())
    factor = directions[:rank].T * np.sqrt(squares[:rank] / variance)
    remainder = max(1 - float(np.square(factor).sum()) / width, 0)
    block = np.eye(_BLOCK, dtype=np.float32) * np.float32(_DAMPING + remainder)
    return Hessian(np.tile(block, (-(-width // _BLOCK), 1, 1)), factor.astype("f4"))
