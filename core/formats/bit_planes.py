"""How W3A8 to W6A8 store a row of codes: as one or two bit planes, one after the other.

| bits | first plane    | second plane   |
|------|----------------|----------------|
| 3    | the low 2 bits | the top bit    |
| 4    | all 4 bits     |                |
| 5    | the low 4 bits | the top bit    |
| 6    | the low 4 bits | the top 2 bits |

In each plane, the first column is in the lowest bits of the first byte.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from ...kernels.backend import Backend
from ...kernels.numbers import Array

PLANE_BITS = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}


def pack(codes: Array, bits: int, out: Array, backend: Backend) -> None:
    """Pack rows of ``codes``, one code per byte, into the rows of bytes ``out``."""
    for width, shift, columns in _planes(bits, codes.shape[1]):
        backend.pack_plane(codes, width, shift, columns.start, out)


def unpack(packed: Array, bits: int, codes: Array) -> Array:
    """Unpack rows of bytes into ``codes``, one code per byte, and return that array."""
    codes[:] = 0
    for width, shift, columns in _planes(bits, codes.shape[1]):
        codes |= _spread(width, shift).take(packed[:, columns]).view(np.uint8)
    return codes


def _planes(bits: int, length: int) -> Iterator[tuple[int, int, slice]]:
    """For each plane of a row of this length: its bits per code, their shift, and its bytes."""
    shift = 0
    for width in PLANE_BITS[bits]:
        yield width, shift, slice(length * shift // 8, length * (shift + width) // 8)
        shift += width


@cache
def _spread(width: int, shift: int) -> Array:
    """For each byte of a plane, a word that has each of its fields in a byte of its own."""
    fields = (np.arange(256)[:, None] >> np.arange(0, 8, width)) & (2**width - 1)
    return (fields << shift).astype(np.uint8).view(f"<u{8 // width}").ravel()
