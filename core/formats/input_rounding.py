"""How a GPU's native matmul rounds a layer's input.

It encodes the input in one of the formats that we use for weights, with a row for each token.

Tests compare this with comfy-kitchen's CPU kernels, which ignore a request for INT8 inputs in W4A4.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...kernels.backend import Backend
from ...kernels.numbers import Array
from .base import Format, LayerSettings


class InputRounding(NamedTuple):
    format: Format
    amax: float | None = None
    """The amax that sets the scale of all tokens, if the format has one. None measures it."""

    def apply(self, rows: Array, backend: Backend) -> Array:
        """The values that the matmul sees in place of these float32 rows."""
        amax = self.amax
        if self.format.needs_amax and amax is None:
            amax = float(np.abs(rows).max(initial=0))
        rounded = np.empty(rows.shape, np.float32)
        step = max(backend.chunk_elements // rows.shape[1], 1)
        for start in range(0, len(rows), step):
            some = np.ascontiguousarray(rows[start : start + step])
            rounded[start : start + step] = self.format.rounded(
                some, LayerSettings(amax=amax), backend
            )
        return rounded
