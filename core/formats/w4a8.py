"""W4A8 and W6A8: short codes that expand to the INT8 codes of the rotated weight.

A code u stands for v = codebook[u], or without a codebook for u - 2^(bits-1). With r the scale of
its group of columns and c that of its row, the rotated value is clamp(round(v * r), +-127) * c.
A row holds the low 4 bits of its codes, two a byte, and then for W6A8 the top 2 bits, four a byte;
the first column is in the lowest bits.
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
"""Fitted to groups of 16 Gaussian values, which is what rotation makes of nearly any layer."""
_STEPS = {4: (-2, -1, 1, 2, 3), 6: (-1, 1, 2, 3)}
_TOPS = ((np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3) << 4).astype("u1").view("u4").ravel()
"""For each byte of top bits, what it adds to its four codes."""
_BEST = LayerSettings(best=True)
_FITTING_ROUNDS = 3
_WORTHWHILE = 0.96
"""The share of the sample's squared error below which a layer gets a codebook of its own."""


@dataclass(frozen=True)
class Grouped(Format):
    bits: int = 4
    codebook: bool = False
    rotation: int = USUAL_ROTATION
    group: int = 16
    scale_dtype: str = "F8_E4M3"
    best_by_default = True
    fallback = "int8-convrot"
    # Shorter runs of rotation can be stored and are read, but the CUDA kernels fail on them.
    column_multiple, kernel_multiples = USUAL_ROTATION, (4, USUAL_ROTATION)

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
        return {
            "weight": Part("I8", (rows, columns * self.bits // 8)),
            "weight_s_rel": Part(self.scale_dtype, (rows, columns // self.group)),
            "weight_s_channel": Part("F32", (rows,)),
        } | ({"weight_codebook": Part("F32", (16,), None)} if self.codebook else {})

    def fit_codebook(self, sample: Array, layer: Iterable[Array], backend: Backend) -> Array | None:
        rotated, fitted, errors = backend.rotate(sample, self.rotation), CODEBOOK, []
        exact = np.empty(sample.shape, np.float32)
        backend.cast(rotated, exact)
        for _ in range(_FITTING_ROUNDS):  # Lloyd's steps: each level moves to its values' mean.
            levels, codes, loss = self._encode(rotated, fitted, _BEST, backend)
            errors.append((loss.error, fitted))
            steps = (E4M3.values.take(levels.picks) * levels.row_scales.astype("f8")).repeat(
                self.group, 1
            )
            sums, weights = (
                np.bincount(codes.ravel(), (steps * x).ravel(), 16) for x in (exact, steps)
            )
            fitted = np.sort(np.where(weights > 0, sums / weights, fitted)).astype(np.float32)
        error, fitted = min(errors, key=lambda tried: tried[0])
        if not error < _WORTHWHILE * errors[0][0]:
            return None
        gain = 0.0  # The sample may mislead, so the whole layer decides.
        for rows in (backend.rotate(values, self.rotation) for values in layer):
            gain += self._encode(rows, CODEBOOK, _BEST, backend)[2].error
            gain -= self._encode(rows, fitted, _BEST, backend)[2].error
        return fitted if gain > 0 else None

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        codebook = _uniform(self.bits)
        if self.codebook:
            codebook = CODEBOOK if settings.codebook is None else settings.codebook
            parts["weight_codebook"][:] = codebook
        rotated = backend.rotate(values, self.rotation)
        levels, codes, loss = self._encode(rotated, codebook, settings, backend)
        parts["weight_s_rel"][:], parts["weight_s_channel"][:] = levels.picks, levels.row_scales
        _pack(codes, parts["weight"].view(np.uint8))
        return loss

    def _encode(
        self, rotated: Values, codebook: Array, settings: LayerSettings, backend: Backend
    ) -> tuple[Levels, Array, Loss]:
        amax, table = backend.block_amax(rotated, (1, self.group)), _table(codebook.tobytes())
        rows = scale_for(amax.max(1, keepdims=True), INT8.largest)
        # A codebook spans about -1 to 1. The uniform levels reach 31, and fit best a little short.
        reach = Scales(rows * np.float32(1 if self.codebook else 30.25), (1, amax.shape[1]))
        picks, codes = np.empty(amax.shape, np.uint8), backend.scratch(rotated.shape, np.uint8)
        backend.encode(amax, reach, E4M3, "byte", picks)
        if settings.best or settings.gptq:
            tried = Candidates(neighbours(picks, _STEPS[self.bits]), E4M3.values, INT8, table)
            rotated, picks = settings.choose(rotated, self.rotation, rows, tried, backend)
        levels = Levels(rows, picks, table)
        return levels, codes, backend.encode_levels(rotated, levels, codes)

    def decode(self, parts: Arrays, out: Array, backend: Backend) -> Loss:
        codes, relative = parts["weight"].view(np.uint8), parts["weight_s_rel"]
        relative = relative if self.scale_dtype == "F32" else E4M3.values.take(relative)
        if self.bits == 4:
            levels = parts["weight_codebook"][0] if self.codebook else _uniform(4)
            table = byte_table(levels, "low_first")
        else:
            codes = _unpack_six(codes, backend.scratch(out.shape, "u1"))
            table = byte_table(np.resize(_uniform(6), 256))
        expanded, integers = backend.scratch(out.shape, "f4"), backend.scratch(out.shape, "u1")
        if not backend.decode(codes, Scales(relative, (1, self.group)), table, expanded).finite:
            return backend.cast(expanded, out)  # Rounding to integers would hide a NaN.
        one = Scales(np.ones((1, 1), np.float32), (out.shape[0], out.shape[1]))
        backend.encode(expanded, one, INT8, "byte", integers)
        del expanded  # Its memory serves the next step.
        rows = Scales(parts["weight_s_channel"], (1, out.shape[1]))
        return decode_rotated(integers, rows, byte_table(INT8.values), self.rotation, out, backend)

    def int8_codes(self, parts: Arrays) -> Array:
        """The INT8 codes of the rotated weight. This is slow, and needs no backend."""
        packed, relative = parts["weight"].view(np.uint8), parts["weight_s_rel"]
        relative = relative if self.scale_dtype == "F32" else E4M3.values.take(relative)
        if self.bits == 4:
            levels = parts["weight_codebook"][0] if self.codebook else _uniform(4)
            values = byte_table(levels, "low_first")[packed]
        else:
            codes = np.empty((len(packed), packed.shape[1] * 8 // self.bits), np.uint8)
            values = _uniform(6)[_unpack_six(packed, codes)]
        scaled = values.reshape(len(packed), -1, self.group) * relative[:, :, None]
        return np.rint(scaled).clip(-INT8.largest, INT8.largest).astype(np.int8)


def _uniform(bits: int) -> Array:
    return np.arange(-(1 << (bits - 1)), 1 << (bits - 1), dtype=np.float32)


@lru_cache(maxsize=16)
def _table(codebook: bytes) -> Array:
    """For every group scale, the nearest level and its code: see ``Levels``."""
    values, scales = np.frombuffer(codebook, np.float32), np.nan_to_num(E4M3.values[:128, None])
    levels = np.clip(np.rint(values * scales), -INT8.largest, INT8.largest).astype(np.int16)
    halves = np.arange(-256, 256)
    codes = np.stack([np.searchsorted(row[1:] + row[:-1], halves, "right") for row in levels])
    return (np.take_along_axis(levels, codes, 1) * 256 + codes).astype(np.int16)


def _pack(codes: Array, out: Array) -> None:
    """``codes`` is used up."""
    pairs: Array = codes.view(np.uint16)
    split = pairs.shape[1]
    if out.shape[1] > split:
        # One multiplication gathers the top two bits of four bytes in a word's top byte.
        top = codes.view(np.uint32) & 0x30303030
        top *= 0x104104
        np.right_shift(top, 24, out=out[:, split:], casting="unsafe")
        pairs &= 0x0F0F
    pairs *= 0x110  # Likewise, the two low halves.
    np.right_shift(pairs, 8, out=out[:, :split], casting="unsafe")


def _unpack_six(packed: Array, codes: Array) -> Array:
    # Each low byte spreads over two codes, and each top byte over four.
    pairs, split = codes.view(np.uint16), codes.shape[1] // 2
    np.left_shift(packed[:, :split], 4, out=pairs, dtype=np.uint16)
    pairs |= packed[:, :split]
    pairs &= 0x0F0F
    codes |= _TOPS.take(packed[:, split:]).view(np.uint8)
    return codes
