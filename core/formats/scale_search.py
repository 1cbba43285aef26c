"""Searching for a row's scale. The default is tried first and wins ties, so no error grows."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ...kernels.backend import Backend, Values
from ...kernels.numbers import Array, Integer


def clipped_rows(
    values: Values,
    default_scales: Array,
    element: Integer,
    ratios: Iterable[float],
    backend: Backend,
) -> Array:
    """Return for each row the scale with the least error: its default, or that times a ratio.

    A smaller scale clips the row's largest values, but rounds all the others more finely.
    """
    tried = default_scales * np.array([1, *ratios], np.float32)
    errors = backend.errors(values, tried, element)
    return np.take_along_axis(tried, errors.argmin(1, keepdims=True), 1)
