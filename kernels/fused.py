"""Kernels that take each row through all of a format's steps while it is in the cache.

They are shortcuts. Each gives the same bytes as its format does with the backend's single
operations, which GPTQ and the other backends use. All scales are amax / the largest code, as
``scale_for`` gives them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from .numbers import Array, Integer, Loss, Packing


class RowCoding(NamedTuple):
    """Integers with one scale for each row."""

    element: Integer
    packing: Packing
    rotation: int
    clipping: tuple[float, ...]
    """The ratios to the default scale that a search tries. With none, there is no search."""


class LevelCoding(NamedTuple):
    """The codes of ``Levels``, with a pick for each 16 columns and one scale for each row."""

    table: Array
    top_level: float
    steps: tuple[int, ...]
    """As in ``Neighbours``. With none, there is no search."""
    rotation: int
    planes: tuple[int, ...]
    """The number of bits in each plane, from the lowest bits on."""


class FusedKernels(ABC):
    @abstractmethod
    def rows(self, values: Array, coding: RowCoding, row_scales: Array, out: Array) -> Loss:
        """Rotate, and write the rows' scales and the packed codes."""

    @abstractmethod
    def levels(
        self, values: Array, coding: LevelCoding, row_scales: Array, picks: Array, out: Array
    ) -> Loss:
        """Rotate, and write the rows' scales, the groups' picks and the planes of codes."""

    @abstractmethod
    def fp4(
        self, values: Array, layer_scale: Array, steps: tuple[int, ...], picks: Array, out: Array
    ) -> Loss:
        """Write the picks of NVFP4, not yet swizzled, and its packed codes."""

    @abstractmethod
    def unrotate(self, codes: Array, row_scales: Array, rotation: int, out: Array) -> Loss:
        """Decode INT8 codes, undo their rotation, and round to the dtype of ``out``."""
