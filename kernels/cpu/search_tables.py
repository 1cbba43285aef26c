"""The tables that the kernel ``searches.search`` reads and fills."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from ..backend import Neighbours
from ..numbers import E4M3, Array
from .searches import PICKS, TRIES

_MAGNITUDE_BINS, _SIGNED_BINS = 256, 1024
"""With this many bins, a search's error is within 0.1% of an exact search's."""


class SearchTables(NamedTuple):
    arrays: tuple[Array, ...]
    """The kernel's arguments from ``tried`` to ``is_ready``."""
    bins: int


class _Latest(threading.local):
    """The tables of a thread's last search. The next chunk can usually use their costs too."""

    key: object = None
    levels: Array | None = None
    tables: SearchTables


_LATEST = _Latest()


def tables_for(top_level: float, steps: tuple[int, ...], levels: Array | None) -> SearchTables:
    """The arguments are those of ``Neighbours``. Without a table of levels, codes are E2M1."""
    if (top_level, steps) != _LATEST.key or levels is not _LATEST.levels:
        bins = _MAGNITUDE_BINS if levels is None else _SIGNED_BINS
        arrays = (
            _tried(steps),
            E4M3.values if levels is None else levels,
            _densities(top_level, bins if levels is None else bins // 2),
            np.empty((PICKS, bins, TRIES), np.uint16),
            np.zeros(PICKS, np.uint8),
        )
        _LATEST.key, _LATEST.levels = (top_level, steps), levels
        _LATEST.tables = SearchTables(arrays, bins)
    return _LATEST.tables


def _tried(steps: tuple[int, ...]) -> Array:
    """The picks that a search tries for each default pick. Spare places repeat the default."""
    defaults = np.arange(PICKS, dtype=np.uint8)[None]
    padded = (*steps, *[0] * (TRIES - 1 - len(steps)))
    tried = Neighbours(defaults, 1, padded, E4M3).candidates().picks
    return tried.reshape(TRIES, PICKS).T.copy()


def _densities(top_level: float, bins: int) -> Array:
    """For each default pick, how many bins make a unit, if ``bins`` are to reach a group's amax."""
    scales = np.append(E4M3.values[: PICKS - 1], [480, 512])  # The ladder, continued.
    largest_amax = top_level * (scales[:-1] + scales[1:]) / 2
    return ((bins - 1) / largest_amax).astype(np.float32)
