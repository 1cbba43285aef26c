"""A weight in a new format, whose rows are encoded when they are asked for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array, Loss, widen
from ..base.dtypes import COMPUTE, NUMPY
from ..base.errors import WeightpressError
from ..disk.reader import Extent
from ..formats.base import Arrays, LayerSettings
from ..formats.gptq import Gptq
from ..formats.plain import Plain
from .weights import Weight
from .workers import Worker

_SAMPLE_ELEMENTS = 1 << 16
_LARGEST_FP16 = 65504.0
_SAFE_IN_FP16 = 65280.0
"""This leaves room for a decoder that rounds its scales to float16."""
_CLIPPING_ATTEMPTS = 20
_GPTQ_ROWS = 128
"""Guided rounding has its vectors across the rows, so it needs many at once."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoded(Weight):
    """Another weight's values in another format, computed whenever rows are asked for."""

    source: Weight
    amax: float | None = None
    """Sets the scale, in place of the measured one."""
    best: bool = False
    gptq: Gptq | None = None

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
    def fingerprint(self) -> object:
        gptq = self.gptq and (self.gptq.input.identity, self.gptq.compensate)
        return self.format, self.amax, self.best, gptq, self.source.fingerprint

    @property
    def row_multiple(self) -> int:
        return math.lcm(
            super().row_multiple, self.source.row_multiple, _GPTQ_ROWS if self.gptq else 1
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
        settings = LayerSettings(self.best, amax, codebook, self.gptq)
        with np.errstate(all="ignore"):  # The loss shows it, and the error names the place.
            loss = self.format.encode(values, settings, parts, worker.backend)
            loss = self._distance(values, parts, worker) if self.gptq else loss
            if loss.finite and loss.signal > (_LARGEST_FP16 / 2) ** 2:
                return self._keep_within_fp16(values, settings, parts, worker) or loss
            return loss

    def _keep_within_fp16(
        self, values: Array, settings: LayerSettings, parts: Arrays, worker: Worker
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
            self.format.encode(clipped, settings, parts, worker.backend)
        return self._distance(values, parts, worker) if attempt else None

    def measured_amax(self, worker: Worker) -> float:
        def peak(rows: range) -> float:
            return self._peak(self.source.values(rows, worker), rows, worker)

        elements = worker.backend.chunk_elements
        return worker.scan(self.source, lambda: self.source.chunks(elements), peak, max)

    def _peak(self, values: Array, rows: range, worker: Worker) -> float:
        amax = float(worker.backend.block_amax(values, (values.shape[0], values.shape[1]))[0, 0])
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
        if not self.format.quantized and self.source.format.id in COMPUTE:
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
    """Whether a GPU would win. Plain encoding waits for the disk, and a gptq for the CPU."""
    encoded = [weight for weight in weights if isinstance(weight, Encoded)]
    return any(w.best and w.format.packed for w in encoded) and not any(w.gptq for w in encoded)


def exact_loss(reference: Array, other: Array) -> Loss:
    """The slow way, for values whose squares overflow float32."""
    wide = reference.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return Loss(float(np.square(other - wide).sum()), float(np.square(wide).sum()))


def distance(reference: Array, other: Array, worker: Worker) -> Loss:
    loss = worker.backend.distance(reference, other)
    return loss if loss.finite else exact_loss(reference, other)
