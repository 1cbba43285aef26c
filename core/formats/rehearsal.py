"""Trying an encoder on random values, whose error is known in advance.

A kernel that chooses bad scales gives a file that is consistent with its own report, but has far
too much error. On a real layer, that cannot be told from weights that are hard to quantize.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from ...kernels.backend import Backend
from ...kernels.numbers import Array, exact_loss, widen
from ...kernels.plain import PLAIN
from ..disk.tensors import Tensor
from .base import Format, LayerSettings, narrowed, row_multiple_of
from .gptq import Gptq
from .hessian import Hessian
from .typical import typical_weight_error

_TOLERANCE = 1.3
"""Sound encoders stay below this many times the typical error."""
_TOLERANCE_WITHOUT_SEARCH = 1.7
"""The tolerance at the fast effort, for formats whose typical error assumes a search."""
_WIDEST = 4096
"""With one scale per row, the error grows with the width, so wider rows are cut to about this."""
_JUDGED_VALUES = 1 << 14
_GPTQ_SHAPE = 64, 512
_GPTQ_BLOCK = 128


def failed_rehearsal(
    format: Format, settings: LayerSettings, like: Array, backend: Backend
) -> str | None:
    """Encode noise of the shape and dtype of ``like``. Return what went wrong, or None."""
    if (typical := typical_weight_error(format)) is None:
        return None
    gptq = settings.gptq and Gptq(_WeaklyCorrelated(), settings.gptq.compensate)
    height, width = _GPTQ_SHAPE if gptq else like.shape
    width = min(width, _WIDEST + width % _WIDEST)
    lacks_search = format.best_by_default and not settings.best
    limit = typical * (_TOLERANCE_WITHOUT_SEARCH if lacks_search else _TOLERANCE)
    judged = -(-_JUDGED_VALUES // width)
    height = max(height, judged)
    values = np.resize(_noise(like.dtype), (height, width))
    amax = float(backend.block_amax(values, (height, width))[0, 0]) if format.needs_amax else None
    parts = format.encoded(values, LayerSettings(settings.best, amax, None, gptq), backend)
    layout = format.layout(values.shape)
    stripe = row_multiple_of(layout)
    for start in {0, (height - judged) // stripe * stripe}:
        rows = range(start, start + judged)
        decoded = np.empty((judged, width), np.float32)
        format.decode(narrowed(parts, layout, height, range(height), rows), decoded, PLAIN)
        error = exact_loss(widen(values[rows.start : rows.stop]), decoded).relative
        if not error <= limit:
            return f"it gives {format.name} an error of {error:.1%}, where {typical:.1%} is usual"
    return None


@cache
def _noise(dtype: np.dtype[np.generic]) -> Array:
    """Return fixed noise. Its length is a prime, so that repeating it makes no two rows equal."""
    noise = 0.02 * np.random.default_rng(0).standard_normal((1, 65521), np.float32)
    out = np.empty(noise.shape, dtype)
    PLAIN.cast(noise, out)
    return out


@dataclass(frozen=True)
class _WeaklyCorrelated:
    """Statistics that exercise GPTQ, but so weakly that the weights' error stays low."""

    tensors: tuple[Tensor, ...] = ()
    settings: object = None

    def hessian(self) -> Hessian:
        width = _GPTQ_SHAPE[1]
        blocks = np.tile(np.eye(_GPTQ_BLOCK, dtype=np.float32), (width // _GPTQ_BLOCK, 1, 1))
        return Hessian(blocks, np.full((width, 1), 0.1, np.float32))
