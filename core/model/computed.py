"""Weights that are worked out in float32, such as a layer plus a LoRA, and rounded only once."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from ...kernels.numbers import Array, Loss
from ..base.dtypes import COMPUTE, NUMPY
from ..formats.base import Arrays, Format
from ..formats.plain import Plain
from .encoded import Encoded
from .weights import Weight
from .workers import Worker


@dataclass(frozen=True)
class Decoded(Plain):
    """What a quantized layer becomes once it has new values, until a later step gives it a format.

    It remembers the range of the layer's input scale, so that this can carry over.
    """

    was: str
    input_range: float | None = None


def plain_after(format: Format) -> Plain:
    """The format of new values for a tensor: its own float dtype, or BF16 if it was quantized."""
    if isinstance(format, Plain) and format.dtype in (*COMPUTE.values(), "F64"):
        return Plain("F32") if format.dtype == "F64" else format
    return Decoded("BF16", format.name, format.input_range)


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(Weight):
    """Later steps get its float32 values. Its format counts only if it is saved as it is."""

    @property
    @abstractmethod
    def patched(self) -> bool:
        """Whether a LoRA or a merge changed it."""

    @abstractmethod
    def float32(self, rows: range, worker: Worker) -> Array: ...

    @abstractmethod
    def unpatched(self, rows: range, worker: Worker) -> Array:
        """Those rows in float32, without the LoRAs and merges."""

    def values(self, rows: range, worker: Worker) -> Array:
        return self.float32(rows, worker)

    def decode_into(self, out: Array, rows: range, worker: Worker) -> Loss:
        with worker.borrowing(), np.errstate(over="ignore"):
            return worker.backend.cast(self.float32(rows, worker), out)

    def parts(self, rows: range, worker: Worker) -> Arrays:
        out = worker.empty((len(rows), self.matrix[1]), NUMPY[self.layout["weight"].dtype])
        self.decode_into(out, rows, worker)
        return {"weight": out}


def unpatched(weight: Weight, rows: range, worker: Worker) -> Array:
    original = weight.original
    if isinstance(original, Computed) and original.patched:
        return original.unpatched(rows, worker)
    return weight.float32(rows, worker)


def is_patched(weight: Weight) -> bool:
    return isinstance(weight.original, Computed) and weight.original.patched


def rounded(weight: Weight) -> Weight:
    """The weight as a file can hold it: with its rounding, if that is still to come, as a step."""
    if not isinstance(weight, Computed):
        return weight
    plain = Plain(weight.layout["weight"].dtype)
    return Encoded(name=weight.name, shape=weight.shape, format=plain, source=weight)
