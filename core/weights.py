"""A checkpoint's entries: each a tensor as the model sees it, in some format, read by rows."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from ..kernels.numbers import Array, Loss, widen
from . import limits
from .dtypes import COMPUTE, FLOATS, NUMPY
from .files import Extent
from .formats.base import Arrays, Format, Part, Tuning, matrix_shape
from .formats.compensation import Guide
from .formats.plain import Plain
from .messages import WeightpressError
from .tensors import Shape, Tensor
from .workers import Worker

_SAMPLE_ELEMENTS = 1 << 16
_LARGEST_FP16 = 65504.0
_SAFE_IN_FP16 = 65280.0
"""This leaves room for a decoder that rounds its scales to float16."""
_CLIPPING_ATTEMPTS = 20
_GUIDED_ROWS = 128
"""Guided rounding has its vectors across the rows, so it needs many at once."""


@lru_cache(maxsize=1024)
def _layout(format: Format, shape: Shape) -> Mapping[str, Part]:
    """Thousands of weights share a few."""
    return format.layout(shape)


@dataclass(frozen=True)
class Inputs:
    """How the loader is to treat a quantized layer's input."""

    scale: float | None = None
    native_matmul: bool | None = None
    """None leaves the choice to the writer, which turns it off where inputs could clip."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Weight(ABC):
    name: str
    shape: Shape
    format: Format
    inputs: Inputs = Inputs()

    @cached_property
    def layout(self) -> Mapping[str, Part]:
        return _layout(self.format, self.shape)

    @cached_property
    def matrix(self) -> tuple[int, int]:
        return matrix_shape(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.layout.values())

    @property
    def floating(self) -> bool:
        return not isinstance(self.format, Plain) or self.format.dtype in FLOATS

    @property
    def row_multiple(self) -> int:
        """Runs of rows start at multiples of this."""
        return math.lcm(*(part.stripe or 1 for part in self.layout.values()))

    @property
    def original(self) -> Weight:
        """The weight as it was opened, before any step."""
        return self

    @property
    @abstractmethod
    def path(self) -> Path | None: ...

    @property
    def extents(self) -> list[Extent]:
        """What to read ahead for it."""
        return []

    @abstractmethod
    def parts(self, rows: range, worker: Worker) -> Arrays:
        """Those rows in stored form, borrowed from ``worker``."""

    def values(self, rows: range, worker: Worker) -> Array:
        """Those rows as values that a backend reads: as they are stored, or else float32."""
        if isinstance(self.format, Plain) and self.format.dtype in COMPUTE.values():
            return self.parts(rows, worker)["weight"]
        return self.float32(rows, worker)

    def float32(self, rows: range, worker: Worker) -> Array:
        out = worker.empty((len(rows), self.matrix[1]), "f4")
        self.decode_into(out, rows, worker)
        return out

    def decode_into(self, out: Array, rows: range, worker: Worker) -> Loss:
        with worker.borrowing():
            return self.format.decode(self.parts(rows, worker), out, worker.backend)

    def chunks(self, elements: int, row_multiple: int = 1) -> list[range]:
        height, width = self.matrix
        if not width:
            return []
        limits.check(width, limits.ROW_LENGTH, "values in a row", self.path, self.name)
        multiple = math.lcm(self.row_multiple, row_multiple)
        step = max(elements // (width * multiple), 1) * multiple
        return [range(start, min(start + step, height)) for start in range(0, height, step)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Stored(Weight):
    """A weight whose bytes exist: one tensor for each role of its format's layout."""

    tensors: Mapping[str, Tensor]

    @classmethod
    def plain(cls, name: str, tensor: Tensor) -> Stored:
        tensors = {"weight": tensor}
        return cls(name=name, shape=tensor.shape, format=Plain(tensor.dtype), tensors=tensors)

    @property
    def path(self) -> Path | None:
        return self.tensors["weight"].path

    @property
    def extents(self) -> list[Extent]:
        return [extent for tensor in self.tensors.values() for extent in tensor.extents]

    def parts(self, rows: range, worker: Worker) -> Arrays:
        arrays = {}
        for role, part in self.layout.items():
            start, stop, stripes = part.span(rows, self.matrix[0])
            stored = self.tensors[role].read(start, stop, worker)
            arrays[role] = stored.view(NUMPY[part.dtype]).reshape(stripes, -1)
        return arrays


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoded(Weight):
    """Another weight's values in another format, computed whenever rows are asked for."""

    source: Weight
    amax: float | None = None
    """Sets the scale, in place of the measured one."""
    best: bool = False
    guide: Guide | None = None

    @property
    def path(self) -> Path | None:
        return self.source.path

    @property
    def extents(self) -> list[Extent]:
        return self.source.extents

    @property
    def original(self) -> Weight:
        return self.source.original

    @property
    def row_multiple(self) -> int:
        return math.lcm(
            super().row_multiple, self.source.row_multiple, _GUIDED_ROWS if self.guide else 1
        )

    def parts(self, rows: range, worker: Worker) -> Arrays:
        return self.encode(rows, worker)[0]

    def encode(self, rows: range, worker: Worker) -> tuple[Arrays, Loss]:
        """Those rows in stored form, and what this step lost."""
        parts = {}
        for role, part in self.layout.items():
            start, stop, stripes = part.span(rows, self.matrix[0])
            parts[role] = worker.empty((stripes, (stop - start) // stripes)).view(NUMPY[part.dtype])
        with worker.borrowing():
            if isinstance(self.format, Plain):
                loss = self.source.decode_into(parts["weight"], rows, worker)
            else:
                loss = self._quantize(rows, parts, worker)
            return parts, loss if loss.finite else self._explain(rows, parts, worker)

    def _quantize(self, rows: range, parts: Arrays, worker: Worker) -> Loss:
        # A layer in one chunk is measured where it is read, which saves a tenth on many small ones.
        needs_amax, whole = self.format.needs_amax, len(rows) == self.matrix[0]
        amax = self.measured_amax(worker) if needs_amax and not whole else None
        codebook = self._codebook(worker) if self.best and self.format.fits_codebook else None
        values = self.source.values(rows, worker)
        amax = self._peak(values, rows, worker) if needs_amax and whole else amax
        amax = self.amax or amax
        amax = _SAFE_IN_FP16 if amax and _SAFE_IN_FP16 < amax <= _LARGEST_FP16 else amax
        tuning = Tuning(self.best, amax, codebook, self.guide)
        with np.errstate(all="ignore"):  # The loss shows it, and the error names the place.
            loss = self.format.encode(values, tuning, parts, worker.backend)
            loss = self._distance(values, parts, worker) if self.guide else loss
            if loss.finite and loss.signal > (_LARGEST_FP16 / 2) ** 2:
                return self._keep_within_fp16(values, tuning, parts, worker) or loss
            return loss

    def _keep_within_fp16(
        self, values: Array, tuning: Tuning, parts: Arrays, worker: Worker
    ) -> Loss | None:
        """Encode again if rounding took a row beyond float16, in which ComfyUI may decode it.

        Such rows are clipped a little more each time, until they fit. None means that all did.
        """
        clipped, rounded = widen(values), worker.empty(values.shape, "f4")
        fitted = np.abs(clipped).max(1) <= _LARGEST_FP16
        for attempt in range(_CLIPPING_ATTEMPTS):
            self.format.decode(parts, rounded, worker.backend)
            over = fitted & (np.abs(rounded).max(1) > _SAFE_IN_FP16 + 1)
            if not over.any():
                break
            ceiling = _SAFE_IN_FP16 * 0.99 ** (attempt * attempt)
            clipped[over] = clipped[over].clip(-ceiling, ceiling)
            self.format.encode(clipped, tuning, parts, worker.backend)
        return self._distance(values, parts, worker) if attempt else None

    def measured_amax(self, worker: Worker) -> float:
        def peak(rows: range) -> float:
            return self._peak(self.source.values(rows, worker), rows, worker)

        elements = worker.backend.chunk_elements
        return worker.scan(self.source, lambda: self.source.chunks(elements), peak, max)

    def _peak(self, values: Array, rows: range, worker: Worker) -> float:
        amax = float(worker.backend.peaks(values, (values.shape[0], values.shape[1]))[0, 0])
        if not math.isfinite(amax):
            self._check_source(widen(values), rows)
        return amax

    def _distance(self, values: Array, parts: Arrays, worker: Worker) -> Loss:
        exact, rounded = (worker.empty(values.shape, "f4") for _ in range(2))
        worker.backend.cast(values, exact)
        self.format.decode(parts, rounded, worker.backend)
        return worker.backend.distance(exact, rounded)

    def _codebook(self, worker: Worker) -> Array | None:
        def layer() -> Iterator[Array]:
            for rows in self.source.chunks(worker.backend.chunk_elements):
                with worker.borrowing():
                    yield self.source.values(rows, worker)

        def middle() -> list[range]:
            chunks = self.source.chunks(_SAMPLE_ELEMENTS)
            return [chunks[(len(chunks) - 1) // 2]]

        def fit(rows: range) -> Array | None:
            with np.errstate(all="ignore"):
                sample = self.source.values(rows, worker)
                return self.format.fit_codebook(sample, layer(), worker.backend)

        return worker.scan((self, "codebook"), middle, fit, lambda fitted: fitted[0])

    def _explain(self, rows: range, parts: Arrays, worker: Worker) -> Loss:
        """Name the value that made the loss infinite, or sum huge ones again in float64."""
        exact = self.source.float32(rows, worker)
        rounded = worker.empty(exact.shape, "f4")
        with np.errstate(all="ignore"):
            self.format.decode(parts, rounded, worker.backend)
        if not self.format.quantized and self.source.format.name in COMPUTE:
            masked = np.isinf(exact)  # A mask's infinities survive a plain cast.
            exact[masked] = rounded[masked] = 0
        self._check_source(exact, rows)
        if not np.isfinite(rounded).all():
            cause = f"it holds {np.abs(exact).max():g}, which is too large for {self.format.name}."
            remedy = "Name it in {keep}." if self.format.quantized else "Choose bf16 or fp32."
            raise WeightpressError(cause, remedy, self.path, self.name)
        return exact_loss(exact, rounded)

    def _check_source(self, values: Array, rows: range) -> None:
        bad = np.flatnonzero(~np.isfinite(values))
        if bad.size:
            place = np.unravel_index(rows.start * self.matrix[1] + int(bad[0]), self.shape or (1,))
            what = "NaN" if np.isnan(values.flat[bad[0]]) else "infinity"
            step = "quantizing" if self.format.quantized else "converting"
            raise WeightpressError(
                f"found {what} at {[int(i) for i in place]} while {step} to {self.format.name}.",
                "The model is damaged: download or export it again."
                + (" To copy the tensor as it is, name it in {keep}." * self.format.quantized),
                self.path,
                self.name,
            )


def unquantized(weight: Weight, dtype: str | None) -> Weight:
    """In ``dtype``, a key of ``COMPUTE``. With none, BF16 if it is quantized and else unchanged."""
    plain = Plain(COMPUTE[dtype or "bf16"])
    if weight.format.quantized or (dtype and weight.floating and weight.format != plain):
        return Encoded(name=weight.name, shape=weight.shape, format=plain, source=weight)
    return weight


def mostly_searching(weights: Iterable[Weight]) -> bool:
    """Whether a GPU would win. Plain encoding waits for the disk, and a guide for the CPU."""
    encoded = [weight for weight in weights if isinstance(weight, Encoded)]
    return any(w.best and w.format.packed for w in encoded) and not any(w.guide for w in encoded)


def exact_loss(reference: Array, other: Array) -> Loss:
    """The slow way, for values whose squares overflow float32."""
    wide = reference.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return Loss(float(np.square(other - wide).sum()), float(np.square(wide).sum()))


def distance(reference: Array, other: Array, worker: Worker) -> Loss:
    loss = worker.backend.distance(reference, other)
    return loss if loss.finite else exact_loss(reference, other)
