"""The tiled order in which tensor cores read block scales.

A table of R x C is padded with zeros to multiples of 128 x 4. With T = ceil(C / 4), entry (r, c)
lies at ``((r // 128) * T + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4``.
"""

from __future__ import annotations

import numpy as np

from ...kernels.numbers import Array

TILE_ROWS = 128


def padded_shape(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // TILE_ROWS) * TILE_ROWS, -(-columns // 4) * 4


def swizzle(table: Array) -> Array:
    """Put a table of bytes in tiled order. The result has one row per 128 rows of the table."""
    padded = np.zeros(padded_shape(*table.shape), np.uint8)
    padded[: table.shape[0], : table.shape[1]] = table
    # Four neighbouring columns stay together, so they are moved as one uint32.
    words = padded.view(np.uint32).reshape(-1, 4, 32, padded.shape[1] // 4)
    return np.ascontiguousarray(words.transpose(0, 3, 2, 1)).reshape(len(words), -1).view(np.uint8)


def unswizzle(tiled: Array, rows: int, columns: int) -> Array:
    height, width = padded_shape(rows, columns)
    words = tiled.view(np.uint32).reshape(-1, width // 4, 32, 4).transpose(0, 3, 2, 1)
    return np.ascontiguousarray(words).reshape(height, -1).view(np.uint8)[:rows, :columns]
