"""W4A8 and W6A8: 4-bit or 6-bit codes that expand to the INT8 codes of the rotated weight.

A code u stands for v = codebook[u], or for v = u - 2^(bits-1) if there is no codebook. The rotated
value is clamp(round(v * r), -127, 127) * c, where r is the scale of its group of columns and c is
the scale of its row.

A stored row holds the low 4 bits of its codes, two per byte. In W6A8 the top 2 bits follow, four
per byte. The first column is in the lowest bits of a byte.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ...kernels.backend import Backend, Candidates, Levels, Scales, Values
from ...kernels.numbers import E4M3, INT8, Array, Loss, byte_table
from ..base.dtypes import Shape
from .base import Arrays, Format, LayerSettings, Matmul, Part, Support
from .rotation import USUAL_ROTATION, decode_rotated
from .scale_search import neighbours
from .scaled import scale_for

_HALF = np.array([0.0504, 0.1534, 0.2607, 0.374, 0.4987, 0.6357, 0.7954, 0.985], np.float32)
CODEBOOK = np.concatenate([-_HALF[::-1], _HALF])
"""The default codebook. It is fitted to groups of 16 Gaussian values, as rotation produces."""
_STEPS = {4: (-2, -1, 1, 2, 3), 6: (-1, 1, 2, 3)}
"""For each code size, the offsets from the default scale code that a search tries."""
_TOP_BITS = (
    ((np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3) << 4).astype("u1").view("u4").ravel()
)
"""For each byte of W6A8's top bits, a uint32 with those bits in place in its four codes."""
_BEST = LayerSettings(best=True)
_FITTING_ROUNDS = 3
_REQUIRED_ERROR_RATIO = 0.96
"""A fitted codebook must bring the sample's squared error below this share of the default's."""


@dataclass(frozen=True)
class Grouped(Format):
    """W4A8 or W6A8, with one scale for each ``group`` columns and one for each row."""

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
        return Support((0, 31) if self.bits == 4 else (0, 34), Matmul.GROUPED_INT8)

    @property
    def fits_codebook(self) -> bool:
        return self.codebook

    @property
    def id(self) -> str:
        return f"w{self.bits}a8"

    @property
    def declaration(self) -> dict[str, Any]:
        label = "asym_w4a8_int8" if self.bits == 4 else "w6a8_int8"
        return {"format": label, "group_size": self.group, "convrot_groupsize": self.rotation}

    def layout(self, shape: Shape) -> dict[str, Part]:
        rows, columns = shape
        parts = {
            "weight": Part("I8", (rows, columns * self.bits // 8)),
            "weight_s_rel": Part(self.scale_dtype, (rows, columns // self.group)),
            "weight_s_channel": Part("F32", (rows,)),
        }
        if self.codebook:
            parts["weight_codebook"] = Part("F32", (16,), None)
        return parts

    def fit_codebook(self, sample: Array, layer: Iterable[Array], backend: Backend) -> Array | None:
        rotated = backend.rotate(sample, self.rotation)
        exact = np.empty(sample.shape, np.float32)
        backend.cast(rotated, exact)
        fitted = CODEBOOK
        attempts = []
        # Lloyd's algorithm: each level moves to the weighted mean of the values that use it.
        for _ in range(_FITTING_ROUNDS):
            levels, codes, loss = self._encode(rotated, fitted, _BEST, backend)
            attempts.append((loss.error, fitted))
            group_scales = E4M3.values.take(levels.picks) * levels.row_scales.astype("f8")
            scales = group_scales.repeat(self.group, 1)
            sums = np.bincount(codes.ravel(), (scales * exact).ravel(), 16)
            weights = np.bincount(codes.ravel(), (scales * scales).ravel(), 16)
            fitted = np.sort(np.where(weights > 0, sums / weights, fitted)).astype(np.float32)
        default_error = attempts[0][0]
        error, fitted = min(attempts, key=lambda attempt: attempt[0])
        if not error < _REQUIRED_ERROR_RATIO * default_error:
            return None
        gain = 0.0  # The sample may mislead, so the whole layer decides.
        for rows in (backend.rotate(values, self.rotation) for values in layer):
            gain += self._encode(rows, CODEBOOK, _BEST, backend)[2].error
            gain -= self._encode(rows, fitted, _BEST, backend)[2].error
        return fitted if gain > 0 else None

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        codebook = _uniform_levels(self.bits)
        if self.codebook:
            codebook = CODEBOOK if settings.codebook is None else settings.codebook
            parts["weight_codebook"][:] = codebook
        rotated = backend.rotate(values, self.rotation)
        levels, codes, loss = self._encode(rotated, codebook, settings, backend)
        parts["weight_s_rel"][:] = levels.picks
        parts["weight_s_channel"][:] = levels.row_scales
        _pack(codes, parts["weight"].view(np.uint8))
        return loss

    def _encode(
        self, rotated: Values, codebook: Array, settings: LayerSettings, backend: Backend
    ) -> tuple[Levels, Array, Loss]:
        """Return the scales with their table of levels, the codes (one per byte) and the loss."""
        amax = backend.block_amax(rotated, (1, self.group))
        table = _table(codebook.tobytes())
        row_scales = scale_for(amax.max(1, keepdims=True), INT8.largest)
        # A group's amax is mapped to this level. A codebook spans about -1 to 1. The uniform levels
        # go up to 31, and a slightly lower target gives less error.
        top_level = np.float32(1 if self.codebook else 30.25)
        picks = np.empty(amax.shape, np.uint8)
        codes = backend.scratch(rotated.shape, np.uint8)
        backend.encode(
            amax, Scales(row_scales * top_level, (1, amax.shape[1])), E4M3, "byte", picks
        )
        if settings.best or settings.gptq:
            tried = Candidates(neighbours(picks, _STEPS[self.bits]), E4M3.values, INT8, table)
            rotated, picks = settings.choose(rotated, self.rotation, row_scales, tried, backend)
        levels = Levels(row_scales, picks, table)
        return levels, codes, backend.encode_levels(rotated, levels, codes)

    def decode(self, parts: Arrays, out: Array, backend: Backend) -> Loss:
        codes, group_scales = parts["weight"].view(np.uint8), parts["weight_s_rel"]
        group_scales = group_scales if self.scale_dtype == "F32" else E4M3.values.take(group_scales)
        if self.bits == 4:
            levels = parts["weight_codebook"][0] if self.codebook else _uniform_levels(4)
            table = byte_table(levels, "low_first")
        else:
            codes = _unpack_six(codes, backend.scratch(out.shape, "u1"))
            table = byte_table(np.resize(_uniform_levels(6), 256))
        expanded, integers = backend.scratch(out.shape, "f4"), backend.scratch(out.shape, "u1")
        if not backend.decode(codes, Scales(group_scales, (1, self.group)), table, expanded).finite:
            return backend.cast(expanded, out)  # Rounding to integers would hide a NaN.
        one = Scales(np.ones((1, 1), np.float32), (out.shape[0], out.shape[1]))
        backend.encode(expanded, one, INT8, "byte", integers)
        del expanded  # This lets the next step reuse its scratch memory.
        row_scales = Scales(parts["weight_s_channel"], (1, out.shape[1]))
        return decode_rotated(
            integers, row_scales, byte_table(INT8.values), self.rotation, out, backend
        )

    def int8_codes(self, parts: Arrays) -> Array:
        """Return the INT8 codes of the rotated weight. This uses only numpy, and is slow."""
        packed, group_scales = parts["weight"].view(np.uint8), parts["weight_s_rel"]
        group_scales = group_scales if self.scale_dtype == "F32" else E4M3.values.take(group_scales)
        if self.bits == 4:
            levels = parts["weight_codebook"][0] if self.codebook else _uniform_levels(4)
            values = byte_table(levels, "low_first")[packed]
        else:
            codes = np.empty((len(packed), packed.shape[1] * 8 // self.bits), np.uint8)
            values = _uniform_levels(6)[_unpack_six(packed, codes)]
        scaled = values.reshape(len(packed), -1, self.group) * group_scales[:, :, None]
        return np.rint(scaled).clip(-INT8.largest, INT8.largest).astype(np.int8)


def _uniform_levels(bits: int) -> Array:
    return np.arange(-(1 << (bits - 1)), 1 << (bits - 1), dtype=np.float32)


@lru_cache(maxsize=16)
def _table(codebook: bytes) -> Array:
    """Build the table of ``Levels`` for a codebook, with one row for each E4M3 group scale."""
    values, scales = np.frombuffer(codebook, np.float32), np.nan_to_num(E4M3.values[:128, None])
    levels = np.clip(np.rint(values * scales), -INT8.largest, INT8.largest).astype(np.int16)
    halves = np.arange(-256, 256)
    codes = np.stack([np.searchsorted(row[1:] + row[:-1], halves, "right") for row in levels])
    return (np.take_along_axis(levels, codes, 1) * 256 + codes).astype(np.int16)


def _pack(codes: Array, out: Array) -> None:
    """Pack one code per byte into the stored rows ``out``. This overwrites ``codes``."""
    pairs: Array = codes.view(np.uint16)
    split = pairs.shape[1]
    if out.shape[1] > split:
        # One multiplication moves the top 2 bits of four codes into the top byte of their uint32.
        top = codes.view(np.uint32) & 0x30303030
        top *= 0x104104
        np.right_shift(top, 24, out=out[:, split:], casting="unsafe")
        pairs &= 0x0F0F
    pairs *= 0x110  # This moves the low nibbles of two codes into the top byte of their uint16.
    np.right_shift(pairs, 8, out=out[:, :split], casting="unsafe")


def _unpack_six(packed: Array, codes: Array) -> Array:
    """Unpack rows of W6A8 into ``codes``, one code per byte, and return that array."""
    pairs, split = codes.view(np.uint16), codes.shape[1] // 2
    np.left_shift(packed[:, :split], 4, out=pairs, dtype=np.uint16)
    pairs |= packed[:, :split]
    pairs &= 0x0F0F
    codes |= _TOP_BITS.take(packed[:, split:]).view(np.uint8)
    return codes
