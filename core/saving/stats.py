"""What is measured while a file's weights are written."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field

import numpy as np

from ...kernels.numbers import Array, Loss
from ..conventions.writer import Entry
from ..formats.base import Arrays
from ..weights.computed import is_patched, unpatched
from ..weights.encoded import Encoded, distance
from ..weights.not_finite import not_finite_in
from ..weights.workers import Worker


@dataclass(frozen=True)
class LoraSurvival:
    """Sums that measure how much of a LoRA's change is left after the weights are rounded."""

    change: float = 0.0
    """The squared L2 norm of the LoRA's change."""
    along: float = 0.0
    """The inner product of the change with the rounded result minus the unpatched source."""
    error: float = 0.0
    """The squared L2 norm of the rounding error."""

    @classmethod
    def of(cls, before: Array, exact: Array, result: Array) -> LoraSurvival:
        """The sums for some rows. This overwrites the arrays ``before`` and ``result``.

        ``before`` is without the LoRA, ``exact`` is with it, and ``result`` is ``exact`` after
        rounding.
        """
        with np.errstate(all="ignore"):
            change = np.subtract(exact, before, out=before)
            error = np.subtract(result, exact, out=result)
        size = _inner(change, change)
        return cls(size, size + _inner(change, error), _inner(error, error))

    def __add__(self, other: LoraSurvival) -> LoraSurvival:
        return LoraSurvival(
            self.change + other.change, self.along + other.along, self.error + other.error
        )

    @property
    def share(self) -> float | None:
        """The share of the change that survives: 1 is all of it. None if nothing changed."""
        return _finite(self.along / self.change) if self.change else None

    @property
    def noise(self) -> float | None:
        """The norm of the rounding error, divided by the norm of the change."""
        return _finite(math.sqrt(self.error / self.change)) if self.change else None


def _inner(a: Array, b: Array) -> float:
    return float(np.vdot(a, b))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass(slots=True)
class LayerStats:
    """The measurements of one weight that was encoded."""

    loss: Loss = field(default_factory=Loss)
    amax: float = 0.0
    """The weight's real amax. It is measured only if an artefact gave one to check against."""
    survival: LoraSurvival = LoraSurvival()


class EncodingStats:
    """The measurements of a file's weights, which several threads add to."""

    def __init__(self) -> None:
        self.layers: dict[str, LayerStats] = {}
        self.not_finite: dict[str, str] = {}
        """For each weight that holds NaN or infinity, which of them and where."""
        self._lock = threading.Lock()

    def update(self, other: EncodingStats) -> None:
        self.layers |= other.layers
        self.not_finite |= other.not_finite

    def look_at(self, entry: Entry, role: str, start: int, data: Array) -> None:
        """Record any NaN or infinity in these bytes of an entry's tensor."""
        if found := not_finite_in(entry.weight, role, start, data):
            with self._lock:  # The result must not depend on which thread came first.
                self.not_finite[entry.name] = min(found, self.not_finite.get(entry.name, found))

    def add(
        self, entry: Entry, rows: range, parts: Arrays, loss: Loss | None, worker: Worker
    ) -> Loss:
        """Record some encoded rows. If ``loss`` is None, it is measured for all steps together."""
        weight, survival = entry.weight, None
        assert isinstance(weight, Encoded)
        if loss is None:
            result = worker.empty((len(rows), weight.matrix[1]), "f4")
            weight.format.decode(parts, result, worker.backend)
            exact = weight.original.float32(rows, worker)
            loss = distance(exact, result, worker)
            if not loss.finite:  # A cast keeps the infinities of an attention mask.
                masked = np.isinf(exact) & (result == exact)
                exact[masked] = result[masked] = 0
                loss = distance(exact, result, worker)
            if is_patched(weight):
                survival = LoraSurvival.of(unpatched(weight, rows, worker), exact, result)
        if not (weight.format.quantized or weight.source.format.quantized):
            start = weight.layout["weight"].span(rows, weight.matrix[0])[0]
            self.look_at(entry, "weight", start, parts["weight"])
        layer = self.layers[entry.name]
        with self._lock:
            layer.loss += loss
            if survival:
                layer.survival += survival
        if weight.amax and rows.start == 0:
            layer.amax = weight.measured_amax(worker)
        return loss
