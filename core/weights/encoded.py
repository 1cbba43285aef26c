"""A weight in a new format, whose rows are encoded when they are asked for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array, Loss, exact_loss, widen
from ...kernels.plain import PLAIN
from ..base.dtypes import COMPUTE, NUMPY
from ..base.errors import WeightpressError
from ..disk.reader import Extent
from ..disk.tensors import Tensor
from ..formats.base import Arrays, LayerSettings, narrowed
from ..formats.gptq import Gptq
from ..formats.plain import Plain
from ..formats.rehearsal import failed_rehearsal
from .checks import check_chunk, plain_values
from .not_finite import not_finite_value
from .weights import Weight
from .workers import KernelError, Worker

_SAMPLE_ELEMENTS = 1 << 16
_LARGEST_FP16 = 65504.0
_SAFE_IN_FP16 = 65280.0
"""A little below FP16's maximum, to leave room for a decoder that rounds its scales to FP16."""
_CLIPPING_ATTEMPTS = 20
_GPTQ_ROWS = 64
"""GPTQ reads all of a layer's factors for each chunk, so a chunk needs many rows."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoded(Weight):
    """Another weight's values in a new format. Rows are encoded each time that they are read."""

    source: Weight
    amax: float | None = None
    """If this is set, the scale comes from it and not from the weight's measured amax."""
    best: bool = False
    """Whether to search for the scales with the least error."""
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
    def source_tensors(self) -> Sequence[Tensor]:
        return [*self.source.source_tensors, *(self.gptq.input.tensors if self.gptq else ())]

    @property
    def fingerprint(self) -> object:
        gptq = (self.gptq.input.settings, self.gptq.compensate) if self.gptq else None
        return self.format.name, self.amax, self.best, gptq, self.source.fingerprint

    @property
    def row_multiple(self) -> int:
        return math.lcm(
            super().row_multiple, self.source.row_multiple, _GPTQ_ROWS if self.gptq else 1
        )

    def parts(self, rows: range, worker: Worker) -> Arrays:
        parts, loss = self.encode(rows, worker)
        stored = partial(narrowed, parts, self.layout, self.matrix[0], rows)
        check_chunk(self, self.source, rows, loss, stored, worker)
        return parts

    def encode(self, rows: range, worker: Worker) -> tuple[Arrays, Loss]:
        """Return the rows in stored form, and the loss against the source's values.

        The caller must pass both to ``check_chunk``.
        """
        parts = {}
        for role, part in self.layout.items():
            start, stop, stripes = part.span(rows, self.matrix[0])
            parts[role] = worker.empty((stripes, (stop - start) // stripes)).view(NUMPY[part.dtype])
        with worker.borrowing():
            if isinstance(self.format, Plain):
                loss = self.source.decode_into(parts["weight"], rows, worker)
            else:
                loss = self._quantize(rows, parts, worker)
            if not loss.finite or (loss.is_tiny and self.source.values(rows, worker).any()):
                loss = self._exact_loss(rows, parts, worker)
            return parts, loss

    def _quantize(self, rows: range, parts: Arrays, worker: Worker) -> Loss:
        # If the layer is one chunk, its amax comes from the values that are read anyway. Skipping
        # the separate pass saves a tenth of the time on a model with many small layers.
        is_whole_layer = len(rows) == self.matrix[0]
        amax = None
        if self.format.needs_amax and not is_whole_layer:
            amax = self.measured_amax(worker)
        codebook = self._codebook(worker) if self.best and self.format.fits_codebook else None
        values = self.source.values(rows, worker)
        if self.format.needs_amax and is_whole_layer:
            amax = self._amax_of(values, rows, worker)
        if self.amax:
            amax = self.amax
        if amax and _SAFE_IN_FP16 < amax <= _LARGEST_FP16:
            amax = _SAFE_IN_FP16
        settings = LayerSettings(self.best, amax, codebook, self.gptq)
        self._rehearse(values, settings, worker)
        with np.errstate(all="ignore"):  # An overflow shows in the loss, and is reported later.
            loss = self.format.encode(values, settings, parts, worker.backend)
            if self.gptq and not self.format.measures_gptq:
                loss = self._distance(values, parts, worker)
            if loss.finite and loss.signal > (_LARGEST_FP16 / 2) ** 2:
                return self._keep_within_fp16(values, settings, parts, worker) or loss
            return loss

    def _rehearse(self, values: Array, settings: LayerSettings, worker: Worker) -> None:
        backend, gptq = worker.backend, self.gptq and self.gptq.compensate
        shape = None if self.gptq else values.shape
        key = backend.name, self.format, self.best, gptq, shape, values.dtype
        if fault := worker.once(
            key, lambda: failed_rehearsal(self.format, settings, values, backend)
        ):
            raise KernelError(backend, fault)

    def prepare_factors(self, worker: Worker) -> None:
        """Have GPTQ's factors ready for the first chunk.

        Only the format knows how it uses GPTQ, so they are made by rounding a row of ones.
        """
        row = np.ones((1, self.matrix[1]), np.float32)
        self.format.rounded(row, LayerSettings(amax=1.0, gptq=self.gptq), worker.backend)

    def _keep_within_fp16(
        self, values: Array, settings: LayerSettings, parts: Arrays, worker: Worker
    ) -> Loss | None:
        """Encode again if rounding pushed a row beyond FP16, the dtype that ComfyUI may decode to.

        Such rows are clipped a little more on each attempt, until they fit. Returns the new loss,
        or None if no row had to be clipped.
        """
        clipped = widen(values)
        rounded = worker.empty(values.shape, "f4")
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
        """The amax of the whole source. It is measured once per job, by all threads together."""

        def chunk_amax(rows: range) -> float:
            return self._amax_of(self.source.values(rows, worker), rows, worker)

        elements = worker.backend.chunk_elements
        return worker.scan(self.source, lambda: self.source.chunks(elements), chunk_amax, max)

    def _amax_of(self, values: Array, rows: range, worker: Worker) -> float:
        amax = float(worker.backend.block_amax(values, (values.shape[0], values.shape[1]))[0, 0])
        if not math.isfinite(amax):
            self._check_source(plain_values(self.source, rows, rows, worker), rows)
            raise KernelError(worker.backend, f"it finds {amax} among finite values")
        return amax

    def _distance(self, values: Array, parts: Arrays, worker: Worker) -> Loss:
        rounded = worker.backend.scratch(values.shape, np.float32)
        self.format.decode(parts, rounded, worker.backend)
        return worker.backend.distance(values, rounded)

    def _codebook(self, worker: Worker) -> Array | None:
        """A codebook fitted to the layer's middle rows, or None to use the default one."""

        def layer() -> Iterator[Array]:
            for rows in self.source.chunks(worker.backend.chunk_elements):
                with worker.borrowing():
                    yield self.source.values(rows, worker)

        def fit() -> Array | None:
            chunks = self.source.chunks(_SAMPLE_ELEMENTS)
            with np.errstate(all="ignore"):
                sample = self.source.values(chunks[(len(chunks) - 1) // 2], worker)
                return self.format.fit_codebook(sample, layer(), worker.backend)

        return worker.once((self, "codebook"), fit)

    def _exact_loss(self, rows: range, parts: Arrays, worker: Worker) -> Loss:
        """The loss in float64, for rows whose sums in float32 are not finite or are too small.

        If a value is at fault, this raises an error that names it.
        """
        exact = plain_values(self.source, rows, rows, worker)
        rounded = worker.empty(exact.shape, "f4")
        with np.errstate(all="ignore"):
            self.format.decode(parts, rounded, PLAIN)
        if not self.format.quantized and self.source.format.id in COMPUTE:
            masked = np.isinf(exact)  # A plain cast may keep infinities, as in an attention mask.
            exact[masked] = rounded[masked] = 0
        self._check_source(exact, rows)
        if not np.isfinite(rounded).all():
            if (largest := np.abs(exact).max()) < _LARGEST_FP16 / 4:
                fault = "it turns finite values into NaN or infinity"
                raise KernelError(worker.backend, fault, self.path, self.name)
            cause = f"it holds {largest:g}, which is too large for {self.format.name}."
            remedy = "Name it in {keep}." if self.format.quantized else "Choose bf16 or fp32."
            raise WeightpressError(cause, remedy, self.path, self.name)
        loss = exact_loss(exact, rounded)
        if loss.relative > 0.5 and not loss.is_tiny and np.abs(exact).max() < _LARGEST_FP16:
            # Sound kernels would have summed values of this size, so these saw other values.
            fault = f"its result has an error of {loss.relative:.0%}"
            raise KernelError(worker.backend, fault, self.path, self.name)
        return loss

    def _check_source(self, values: Array, rows: range) -> None:
        if found := not_finite_value(self, rows, values):
            step = "quantizing" if self.format.quantized else "converting"
            cause = f"found {found} while {step} to {self.format.name}."
            remedy = "The model is damaged: download or export it again."
            if self.format.quantized:
                remedy += " To copy the tensor as it is, name it in {keep}."
            raise WeightpressError(cause, remedy, self.path, self.name)


def unquantized(weight: Weight, dtype: str | None) -> Weight:
    """The weight cast to ``dtype``, which is a key of ``COMPUTE``. Integer tensors are not cast.

    If ``dtype`` is None, a quantized weight is decoded to BF16 and any other is left unchanged.
    """
    plain = Plain(COMPUTE[dtype or "bf16"])
    if weight.format.quantized or (dtype and weight.floating and weight.format != plain):
        return Encoded(name=weight.name, shape=weight.shape, format=plain, source=weight)
    return weight


def benefits_from_gpu(weights: Iterable[Weight]) -> bool:
    """Whether the job is mainly a search for scales below 8 bits, at which a GPU is faster.

    Other encoding is limited by the disk, and GPTQ and GGUF's formats run on the CPU.
    """
    encoded = [weight for weight in weights if isinstance(weight, Encoded)]
    searching = (w.best and w.format.packed and w.format.declaration for w in encoded)
    return any(searching) and not any(w.gptq for w in encoded)


def distance(reference: Array, other: Array, worker: Worker) -> Loss:
    loss = worker.backend.distance(reference, other)
    is_in_range = loss.finite and not (loss.is_tiny and (reference.any() or other.any()))
    return loss if is_in_range else exact_loss(reference, other)
