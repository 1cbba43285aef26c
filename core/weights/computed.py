"""Weights that are computed in float32, such as a layer plus a LoRA, and rounded only once."""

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
    """The format of a layer that was quantized and now has new values, as after a LoRA.

    A later step may quantize it again. ``was`` is the name of the old format. ``input_range`` is
    that of the old format, and lets the layer's input scale be converted to a new one.
    """

    was: str
    input_range: float | None = None


def plain_after(format: Format) -> Plain:
    """The format for a tensor whose values change.

    BF16, FP16 and FP32 stay as they are, and FP64 becomes FP32. Any other format becomes BF16.
    """
    if isinstance(format, Plain) and format.dtype in (*COMPUTE.values(), "F64"):
        return Plain("F32") if format.dtype == "F64" else format
    return Decoded("BF16", format.name, format.input_range)


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(Weight):
    """A weight that is computed in float32.

    Later steps read the float32 values. It is rounded to its own format only if no step follows.
    """

    @property
    @abstractmethod
    def patched(self) -> bool:
        """Whether a LoRA or a model merge changed the weight."""

    @abstractmethod
    def float32(self, rows: range, worker: Worker) -> Array: ...

    @abstractmethod
    def unpatched(self, rows: range, worker: Worker) -> Array:
        """The rows in float32, without the LoRAs and merges."""

    def values(self, rows: range, worker: Worker) -> Array:
        return self.float32(rows, worker)

    def decode_into(self, out: Array, rows: range, worker: Worker) -> Loss:
        with worker.borrowing(), np.errstate(over="ignore"):
            return worker.decoder.cast(self.float32(rows, worker), out)

    def parts(self, rows: range, worker: Worker) -> Arrays:
        out = worker.empty((len(rows), self.matrix[1]), NUMPY[self.layout["weight"].dtype])
        self.decode_into(out, rows, worker)
        return {"weight": out}


def unpatched(weight: Weight, rows: range, worker: Worker) -> Array:
    """Rows of any weight in float32, without its LoRAs and merges."""
    original = weight.original
    if isinstance(original, Computed) and original.patched:
        return original.unpatched(rows, worker)
    return weight.float32(rows, worker)


def is_patched(weight: Weight) -> bool:
    original = weight.original
    return isinstance(original, Computed) and original.patched


def rounded(weight: Weight) -> Weight:
    """The weight in a form that can be written.

    A computed weight is wrapped in an ``Encoded``, so that its rounding error is measured.
    """
    if not isinstance(weight, Computed):
        return weight
    plain = Plain(weight.layout["weight"].dtype)
    return Encoded(name=weight.name, shape=weight.shape, format=plain, source=weight)
