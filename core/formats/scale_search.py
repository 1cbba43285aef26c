"""Searching for scales. The plain choice is tried first and wins ties, so nothing gets worse."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ...kernels.backend import Backend, Scales, Values
from ...kernels.numbers import Array, Element

_LARGEST = 0x7E


def neighbours(codes: Array, steps: Sequence[int]) -> Array:
    """``codes``, and then the E4M3 codes that lie so many steps from them, where those exist."""
    moved = codes + np.array([0, *steps], np.int8).view(np.uint8)[:, None, None]
    np.copyto(moved, codes, where=moved > _LARGEST)
    return moved


def clipped_rows(
    values: Values, plain: Array, element: Element, ratios: Iterable[float], backend: Backend
) -> Array:
    """Each row's scale, cut so that its largest values saturate where that lowers the error."""
    grids = np.stack([plain * np.float32(ratio) for ratio in (1, *ratios)])
    errors = [backend.errors(values, Scales(grid, (1, values.shape[1])), element) for grid in grids]
    return np.take_along_axis(grids, np.argmin(errors, 0, keepdims=True), 0)[0]
