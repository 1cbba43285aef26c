"""Helpers for the formats that store a weight after a Hadamard rotation.

The rotation spreads an outlier over its group of columns. It is orthogonal, so the L2 error is the
same before and after it. A ``rotation`` is the size of such a group, or 0 for none.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...kernels.backend import Backend, Decoder, Values
from ...kernels.numbers import Array, Loss

USUAL_ROTATION = 256
ROTATIONS = (4, 16, 64, 256, 1024, 4096)


def rotation_for(columns: int) -> int:
    """Return the largest of the rotations 256, 64 and 16 that divides ``columns``."""
    return next(size for size in (USUAL_ROTATION, 64, 16) if not columns % size)


def rotated(values: Array, rotation: int, backend: Backend) -> Values:
    return backend.rotate(values, rotation) if rotation else backend.resident(values)


def decode_rotated(
    decode: Callable[[Array], Loss], rotation: int, out: Array, backend: Decoder
) -> Loss:
    """Fill ``out`` with what ``decode`` writes to an array, and undo the rotation if any."""
    if not rotation:
        return decode(out)
    stored = backend.scratch(out.shape, np.float32)
    decode(stored)
    return backend.cast(backend.rotate(stored, rotation), out)
