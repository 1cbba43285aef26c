"""W3A8 to W6A8: codes of 3 to 6 bits that expand to the INT8 codes of the rotated weight.

A code u stands for v = codebook[u], or for v = u - 2^(bits-1) if there is no codebook. The rotated
value is clamp(round(v * r), -127, 127) * c, where r is the scale of its group of columns and c is
the scale of its row.
``bit_planes`` says how the codes are packed.

W3A8 and W5A8 are declared under the names that other tools use for them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...kernels.backend import Backend, Decoder, Levels, Neighbours, Scales, Values
from ...kernels.fused import LevelCoding
from ...kernels.numbers import E4M3, INT8, Array, Loss, byte_table
from ..base.dtypes import Shape
from . import bit_planes
from .base import Arrays, Format, LayerSettings, Matmul, Part, Support, bank_layout
from .rotation import USUAL_ROTATION
from .scaled import PER_ROW, Scaled, scale_for


class _Tuning(NamedTuple):
    """The constants for one bit width, fitted to the Gaussian values that rotation produces."""

    label: str
    since: tuple[int, ...]
    levels: Array
    """The default codebook, or the uniform levels of a format that has none."""
    top_level: float
    """A group's amax is mapped to this level by default."""
    steps: tuple[int, ...]
    """The offsets from the default scale code that a search tries."""


def _symmetric(*half: float) -> Array:
    return np.array([*(-level for level in reversed(half)), *half], np.float32)


def _uniform_levels(bits: int) -> Array:
    return np.arange(-(1 << (bits - 1)), 1 << (bits - 1), dtype=np.float32)


CODEBOOK = _symmetric(0.0504, 0.1534, 0.2607, 0.374, 0.4987, 0.6357, 0.7954, 0.985)
_TUNINGS = {
    3: _Tuning("w3a8_int8", (0, 45), _symmetric(0.1006, 0.3136, 0.5667, 0.9336), 1, (-2, -1, 1, 2)),
    4: _Tuning("asym_w4a8_int8", (0, 31), CODEBOOK, 1, (-2, -1, 1, 2, 3)),
    5: _Tuning("w5a8_int8", (0, 45), _uniform_levels(5), 15, (-1, 1, 2, 3)),
    6: _Tuning("w6a8_int8", (0, 38), _uniform_levels(6), 30.25, (-1, 1, 2, 3)),
}
GROUPED_LABELS = {tuning.label: bits for bits, tuning in _TUNINGS.items()}
"""The number of bits for each name in a declaration."""
_BEST = LayerSettings(best=True)
_FITTING_ROUNDS = 3
_REQUIRED_ERROR_RATIO = 0.96
"""A fitted codebook must bring the sample's squared error below this share of the default's."""


@dataclass(frozen=True)
class Grouped(Format):
    """One of W3A8 to W6A8, with one scale for each ``group`` columns and one for each row."""

    bits: int = 4
    codebook: bool = False
    rotation: int = USUAL_ROTATION
    group: int = 16
    scale_dtype: str = "F8_E4M3"
    best_by_default = True
    fallback = "int8-convrot"
    # Smaller rotations are read but not written, because the CUDA kernels fail on them.
    column_multiple = USUAL_ROTATION
    kernel_multiples = (4, USUAL_ROTATION)

    @property
    def support(self) -> Support:
        return Support(_TUNINGS[self.bits].since, Matmul.GROUPED_INT8)

    @property
    def fits_codebook(self) -> bool:
        return self.codebook

    @property
    def id(self) -> str:
        return f"w{self.bits}a8"

    @property
    def declaration(self) -> dict[str, Any]:
        label = _TUNINGS[self.bits].label
        return {"format": label, "group_size": self.group, "convrot_groupsize": self.rotation}

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = shape[-2:]
        parts = {
            "weight": Part("I8", (rows, columns * self.bits // 8)),
            "weight_s_rel": Part(self.scale_dtype, (rows, columns // self.group)),
            "weight_s_channel": Part("F32", (rows,)),
        }
        if self.codebook:
            parts["weight_codebook"] = Part("F32", (2**self.bits,), None)
        return bank_layout(parts, shape)

    def fit_codebook(self, sample: Array, layer: Iterable[Array], backend: Backend) -> Array | None:
        rotated = backend.rotate(sample, self.rotation)
        exact = np.empty(sample.shape, np.float32)
        backend.cast(rotated, exact)
        fitted = default = _TUNINGS[self.bits].levels
        attempts = []
        # Lloyd's algorithm: each level moves to the weighted mean of the values that use it.
        for _ in range(_FITTING_ROUNDS):
            levels, codes, loss = self._encode(rotated, fitted, _BEST, backend)
            attempts.append((loss.error, fitted))
            group_scales = E4M3.values.take(levels.picks) * levels.row_scales.astype("f8")
            scales = group_scales.repeat(self.group, 1)
            sums = np.bincount(codes.ravel(), (scales * exact).ravel(), len(default))
            weights = np.bincount(codes.ravel(), (scales * scales).ravel(), len(default))
            fitted = np.sort(np.where(weights > 0, sums / weights, fitted)).astype(np.float32)
        default_error = attempts[0][0]
        error, fitted = min(attempts, key=lambda attempt: attempt[0])
        if not error < _REQUIRED_ERROR_RATIO * default_error:
            return None
        gain = 0.0  # The sample may mislead, so the whole layer decides.
        for rows in (backend.rotate(values, self.rotation) for values in layer):
            gain += self._encode(rows, default, _BEST, backend)[2].error
            gain -= self._encode(rows, fitted, _BEST, backend)[2].error
        return fitted if gain > 0 else None

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        codebook = _uniform_levels(self.bits)
        if self.codebook:
            default = _TUNINGS[self.bits].levels
            codebook = default if settings.codebook is None else settings.codebook
            parts["weight_codebook"][:] = codebook
        row_scales, picks = parts["weight_s_channel"], parts["weight_s_rel"]
        packed = parts["weight"].view(np.uint8)
        if backend.fused and not settings.gptq:
            tuning, planes = _TUNINGS[self.bits], bit_planes.PLANE_BITS[self.bits]
            table, steps = _table(codebook.tobytes()), tuning.steps if settings.best else ()
            coding = LevelCoding(table, tuning.top_level, steps, self.rotation, planes)
            return backend.fused.levels(values, coding, row_scales, picks, packed)
        rotated = backend.rotate(values, self.rotation)
        levels, codes, loss = self._encode(rotated, codebook, settings, backend)
        row_scales[:], picks[:] = levels.row_scales, levels.picks
        bit_planes.pack(codes, self.bits, packed, backend)
        return loss

    def _encode(
        self, rotated: Values, codebook: Array, settings: LayerSettings, backend: Backend
    ) -> tuple[Levels, Array, Loss]:
        """Return the scales with their table of levels, the codes (one per byte) and the loss."""
        amax = backend.block_amax(rotated, (1, self.group))
        table = _table(codebook.tobytes())
        row_scales = scale_for(amax.max(1, keepdims=True), INT8.largest)
        tuning = _TUNINGS[self.bits]
        top_level = np.float32(tuning.top_level)
        picks = np.empty(amax.shape, np.uint8)
        codes = backend.scratch(rotated.shape, np.uint8)
        backend.encode(
            amax, Scales(row_scales * top_level, (1, amax.shape[1])), E4M3, "byte", picks
        )
        if settings.best or settings.gptq:
            tried = Neighbours(picks, tuning.top_level, tuning.steps, INT8, table)
            rotated, picks = settings.choose(rotated, self.rotation, row_scales, tried, backend)
        levels = Levels(row_scales, picks, table)
        return levels, codes, backend.encode_levels(rotated, levels, codes)

    def decode(self, parts: Arrays, out: Array, backend: Decoder) -> Loss:
        codes, group_scales = parts["weight"].view(np.uint8), self._group_scales(parts)
        if self.bits == 4:  # A table of bytes decodes this plane without unpacking it.
            table = byte_table(self._levels(parts), "low_first")
        else:
            codes = bit_planes.unpack(codes, self.bits, backend.scratch(out.shape, "u1"))
            table = byte_table(np.resize(self._levels(parts), 256))
        expanded, integers = backend.scratch(out.shape, "f4"), backend.scratch(out.shape, "u1")
        if not backend.decode(codes, Scales(group_scales, (1, self.group)), table, expanded).finite:
            return backend.cast(expanded, out)  # Rounding to integers would hide a NaN.
        backend.round_to_int8(expanded, integers)
        del expanded  # This lets the next step reuse its scratch memory.
        int8 = {"weight": integers, "weight_scale": parts["weight_s_channel"]}
        return Scaled("I8", PER_ROW, self.rotation).decode(int8, out, backend)

    def int8_codes(self, parts: Arrays) -> Array:
        """Return the INT8 codes of the rotated weight. This uses only numpy, and is slow."""
        packed = parts["weight"].view(np.uint8)
        codes = np.empty((len(packed), packed.shape[1] * 8 // self.bits), np.uint8)
        values = self._levels(parts)[bit_planes.unpack(packed, self.bits, codes)]
        scaled = values.reshape(len(packed), -1, self.group) * self._group_scales(parts)[:, :, None]
        return np.rint(scaled).clip(-INT8.largest, INT8.largest).astype(np.int8)

    def _levels(self, parts: Arrays) -> Array:
        return parts["weight_codebook"][0] if self.codebook else _uniform_levels(self.bits)

    def _group_scales(self, parts: Arrays) -> Array:
        stored = parts["weight_s_rel"]
        return stored if self.scale_dtype == "F32" else E4M3.values.take(stored)


@lru_cache(maxsize=16)
def _table(codebook: bytes) -> Array:
    """Build the table of ``Levels`` for a codebook, with one row for each E4M3 group scale."""
    values, scales = np.frombuffer(codebook, np.float32), np.nan_to_num(E4M3.values[:128, None])
    levels = np.clip(np.rint(values * scales), -INT8.largest, INT8.largest).astype(np.int16)
    halves = np.arange(-256, 256)
    codes = np.stack([np.searchsorted(row[1:] + row[:-1], halves, "right") for row in levels])
    return (np.take_along_axis(levels, codes, 1) * 256 + codes).astype(np.int16)
