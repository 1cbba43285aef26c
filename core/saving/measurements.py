"""What is measured while a weight is encoded."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from ...kernels.numbers import Array, Loss


@dataclass(frozen=True)
class LoraSurvival:
    """Sums that tell how much of a patch is left in rounded weights."""

    change: float = 0.0
    """The patch's squared length."""
    along: float = 0.0
    """The inner product of the patch with what the result differs by from the unpatched source."""
    error: float = 0.0
    """The squared length of the rounding error."""

    @classmethod
    def of(cls, before: Array, exact: Array, result: Array) -> LoraSurvival:
        """``before`` and ``result`` are overwritten."""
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
        """1 if all of the patch is there and 0 if none is; None if it changes nothing."""
        return _finite(self.along / self.change) if self.change else None

    @property
    def noise(self) -> float | None:
        """The rounding error, in multiples of the patch."""
        return _finite(math.sqrt(self.error / self.change)) if self.change else None


def _inner(a: Array, b: Array) -> float:
    return float(np.vdot(a, b))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass
class Measured:
    """What encoding one weight showed."""

    loss: Loss = field(default_factory=Loss)
    amax: float = 0.0
    survival: LoraSurvival = field(default_factory=LoraSurvival)
