"""Searching for scales. The plain choice is tried first and wins ties, so nothing gets worse."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ...kernels.backend import Backend, Scales, Values
from ...kernels.numbers import Array, Element

_LARGEST = 0x7E


def neighbours(codes: Array, steps: Iterable[int]) -> Array:
    """``codes``, and then the E4M3 codes that lie so many steps from them."""
    moved = (
        codes.clip(max(-step, 0), _LARGEST - max(step, 0)) + np.uint8(step % 256) for step in steps
    )
    return np.stack([codes, *moved])


def clipped_rows(
    values: Values, plain: Array, element: Element, ratios: Iterable[float], backend: Backend
) -> Array:
    """Each row's scale, cut so that its largest values saturate where that lowers the error."""
    grids = np.stack([plain * np.float32(ratio) for ratio in (1, *ratios)])
    errors = [backend.errors(values, Scales(grid, (1, values.shape[1])), element) for grid in grids]
    return np.take_along_axis(grids, np.argmin(errors, 0, keepdims=True), 0)[0]
