"""Checking what a backend has encoded, by decoding some of its rows in plain numpy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from ...kernels.numbers import Array, Loss, exact_loss, widen
from ...kernels.plain import PLAIN
from ..base.dtypes import NUMPY
from ..formats.base import Arrays
from .weights import Stored, Weight
from .workers import KernelError, Worker

_SAMPLE_VALUES = 4096
_SMALL_LAYER = 4 * _SAMPLE_VALUES
_ROW_SPREAD = 1.5
"""A sample whose relative error is at most this many times its chunk's needs no closer look."""
_TOLERANCE = 1.1
_FLOAT32_NOISE = 1e-5
"""The relative error by which two correct decoders may differ."""


def check_chunk(
    weight: Weight,
    source: Weight,
    rows: range,
    claimed: Loss,
    stored: Callable[[range], Arrays],
    worker: Worker,
) -> None:
    """Raise a ``KernelError`` if these rows of ``weight`` are not those of ``source``.

    ``claimed`` is the loss that the backend gave for them, and ``stored`` returns the bytes of any
    of them. Only the layer's first, middle and last rows are looked at, unless those are suspect.
    """

    def errors(sample: range) -> tuple[float, float]:
        """The sample's relative error, and the error that it should have."""
        with worker.borrowing():
            exact = plain_values(source, sample, rows, worker)
            decoded = np.empty(exact.shape, np.float32)
            weight.format.decode(stored(sample), decoded, PLAIN)
            if weight.format.quantized:
                return exact_loss(exact, decoded).relative, claimed.relative
            return _errors_of_cast(exact, decoded, weight.layout["weight"].dtype)

    for sample in _samples(weight, rows):
        found, expected = errors(sample)
        if found <= _ROW_SPREAD * expected + _FLOAT32_NOISE:
            continue
        found, expected = errors(rows)
        if found <= _TOLERANCE * expected + _FLOAT32_NOISE:
            return
        fault = f"its result has an error of {found:.2%}, and not {expected:.2%}"
        raise KernelError(worker.backend, fault, weight.path, weight.name)


def plain_values(weight: Weight, rows: range, chunk: range, worker: Worker) -> Array:
    """Some rows of a chunk in float32, decoded with no kernel."""
    # Stored rows can be decoded without the rest of their stripe, unless they share its bytes.
    is_divisible = isinstance(weight, Stored) and weight.layout["weight"].stripe == 1
    count = len(rows) + (0 if is_divisible else -len(rows) % weight.row_multiple)
    whole = range(rows.start, min(rows.start + count, chunk.stop))
    with worker.decoding_plainly():
        return weight.float32(whole, worker)[: len(rows)]


def _errors_of_cast(exact: Array, decoded: Array, dtype: str) -> tuple[float, float]:
    masked = np.isinf(exact) & (decoded == exact)  # An attention mask may hold infinities.
    exact[masked] = decoded[masked] = 0
    nearest = np.empty(exact.shape, NUMPY[dtype])
    PLAIN.cast(exact, nearest)
    return exact_loss(exact, decoded).relative, exact_loss(exact, widen(nearest)).relative


def _samples(weight: Weight, chunk: range) -> Iterator[range]:
    """The ranges of rows to check in a chunk. Most chunks have none."""
    height, width = weight.matrix
    count = math.ceil(_SAMPLE_VALUES / width)
    for row in {height - 1} if height * width <= _SMALL_LAYER else {0, height // 2, height - 1}:
        if row in chunk:
            offset = max(row + 1 - count - chunk.start, 0)
            start = chunk.start + offset - offset % weight.row_multiple
            # A sample begins with a stripe, so it reaches that row only if the stripe is small.
            is_near = (row - start) * width < _SMALL_LAYER
            yield range(start, min(max(start + count, row + 1 if is_near else 0), chunk.stop))
