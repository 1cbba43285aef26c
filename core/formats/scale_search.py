"""Searching for scales. The default scale is tried first and wins ties, so no error grows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ...kernels.backend import Backend, Scales, Values
from ...kernels.numbers import Array, Element

_LARGEST_E4M3_CODE = 0x7E


def neighbours(codes: Array, steps: Sequence[int]) -> Array:
    """Stack the E4M3 ``codes`` and ``codes + step`` for each step, as candidates for a search.

    Where a step leaves the range of finite, non-negative codes, the original code is used.
    """
    moved = codes + np.array([0, *steps], np.int8).view(np.uint8)[:, None, None]
    np.copyto(moved, codes, where=moved > _LARGEST_E4M3_CODE)
    return moved


def clipped_rows(
    values: Values,
    default_scales: Array,
    element: Element,
    ratios: Iterable[float],
    backend: Backend,
) -> Array:
    """Return for each row the scale with the least error: its default, or that times a ratio.

    A smaller scale clips the row's largest values, but rounds all the others more finely.
    """
    grids = np.stack([default_scales * np.float32(ratio) for ratio in (1, *ratios)])
    errors = [backend.errors(values, Scales(grid, (1, values.shape[1])), element) for grid in grids]
    return np.take_along_axis(grids, np.argmin(errors, 0, keepdims=True), 0)[0]
