"""Layers with a ``pre_quant_scale``. It multiplies the input, which equals scaling the columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.backend import Decoder
from ...kernels.numbers import Array, Loss
from ..base.dtypes import Shape
from .base import Arrays, Format, Part, Support
from .nvfp4 import Nvfp4

ROLE = "pre_quant_scale"


@dataclass(frozen=True)
class Smoothed(Format):
    """A weight in the format ``inner``, times one more float32 scale per column."""

    inner: Format

    @property
    def id(self) -> str:
        return self.inner.id

    @property
    def variant(self) -> str:
        return f"{self.inner.variant} with {ROLE}".lstrip()

    @property
    def packed(self) -> bool:
        return self.inner.packed

    @property
    def support(self) -> Support | None:
        return self.inner.support

    @property
    def declaration(self) -> dict[str, Any] | None:
        """Only NVFP4 can be declared, since ComfyUI ignores ``pre_quant_scale`` elsewhere."""
        return self.inner.declaration if isinstance(self.inner, Nvfp4) else None

    def layout(self, shape: Shape) -> dict[str, Part]:
        return self.inner.layout(shape) | {ROLE: Part("F32", shape[-1:], None)}

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        stored = backend.scratch(out.shape, np.float32)
        self.inner.decode(parts, stored, backend)
        with np.errstate(all="ignore"):
            stored *= parts[ROLE]
        return backend.cast(stored, out)
