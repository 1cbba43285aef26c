"""What is measured while a weight is encoded."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from ...kernels.numbers import Array, Loss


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
class Measured:
    """The measurements from encoding one weight."""

    loss: Loss = field(default_factory=Loss)
    amax: float = 0.0
    """The weight's real amax. It is measured only if an artefact gave one to check against."""
    survival: LoraSurvival = LoraSurvival()
