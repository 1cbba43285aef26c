"""Searching for scales. The plain choice is tried first and wins ties, so nothing gets worse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...kernels.backend import Backend, Scales, Values
from ...kernels.numbers import Array, Element

_LARGEST_E4M3_CODE = 0x7E


def least_error(plain: Array, others: Iterable[Array], errors: Callable[[Array], Array]) -> Array:
    """For each block, the candidate whose error is least."""
    chosen, least = plain.copy(), errors(plain)
    bits = chosen.view(f"u{chosen.itemsize}")
    for candidate in others:
        error = errors(candidate)
        bits ^= (bits ^ candidate.view(bits.dtype)) * (error < least)  # np.where, with no branch
        np.fmin(least, error, out=least)
    return chosen


def neighbours(codes: Array, steps: Iterable[int]) -> Iterator[Array]:
    """The E4M3 codes that lie so many steps from ``codes``."""
    for step in steps:
        yield (codes.astype(np.int16) + step).clip(0, _LARGEST_E4M3_CODE).astype(np.uint8)


def clipped_rows(
    values: Values, plain: Array, element: Element, ratios: Iterable[float], backend: Backend
) -> Array:
    """Each row's scale, cut so that its largest values saturate where that lowers the error."""
    block = 1, values.shape[1]
    others = (plain * np.float32(ratio) for ratio in ratios)
    return least_error(
        plain, others, lambda grid: backend.errors(values, Scales(grid, block), element)
    )
