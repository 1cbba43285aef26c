"""Formats that store a rotated weight. Rotation spreads outliers, and changes no L2 error."""

from __future__ import annotations

import numpy as np

from ...kernels.backend import Backend, Scales, Values
from ...kernels.numbers import Array, Loss

USUAL_ROTATION = 256
ROTATIONS = (4, 16, 64, 256, 1024, 4096)


def rotation_for(columns: int) -> int:
    return next(size for size in (USUAL_ROTATION, 64, 16) if not columns % size)


def rotated(values: Array, rotation: int, backend: Backend) -> Values:
    return backend.rotate(values, rotation) if rotation else backend.resident(values)


def decode_rotated(
    codes: Array, scales: Scales, table: Array, rotation: int, out: Array, backend: Backend
) -> Loss:
    if not rotation:
        return backend.decode(codes, scales, table, out)
    stored = backend.scratch(out.shape, np.float32)
    backend.decode(codes, scales, table, stored)
    return backend.cast(backend.rotate(stored, rotation), out)
