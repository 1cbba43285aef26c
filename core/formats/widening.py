"""The INT8 layer that a layer of W3A8 to W6A8 expands to, which has exactly the same values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import NUMPY
from ..disk.reader import Reader
from ..disk.tensors import Tensor
from .w4a8 import Grouped


@dataclass(frozen=True, eq=False)
class ExpandedCodes(Tensor):
    """The INT8 codes of such a layer, computed from its stored ``tensors`` when they are read."""

    format: Grouped
    tensors: Mapping[str, Tensor]

    @property
    def path(self) -> Path | None:
        return self.tensors["weight"].path

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        height, width = self.shape
        rows = range(start // width, -(-stop // width))
        parts = {}
        for role, part in self.format.layout(self.shape).items():
            first, last, stripes = part.span(rows, height)
            stored = self.tensors[role].read(first, last, reader)
            parts[role] = stored.view(NUMPY[part.dtype]).reshape(stripes, -1)
        codes = self.format.int8_codes(parts).ravel().view(np.uint8)
        return codes[start % width :][: stop - start]
