"""Encoding GGML's block types.

Each group first gets the scale and offset that suit it best. Those decide the block's units.
The whole multiples of the units that lie near each group's own pair are then tried on its values.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...kernels.backend import Backend, Candidates
from ...kernels.groups import Multiples
from ...kernels.numbers import Array, Loss
from .base import Arrays, LayerSettings
from .ggml import Ggml
from .ggml_blocks import BLOCK_TYPES, BlockType
from .gptq import Gptq

_K_BLOCK = 256
_LARGEST_FP16 = 65504
_SMALLEST_FP16 = np.float32(2.0**-24)
_SCALE_RATIOS = np.array([1, 0.92, 0.96, 0.98, 1.02, 1.04, 1.08], np.float32)
"""With a calibration, a type that has one float16 scale per block tries these multiples of it."""


@dataclass(frozen=True)
class WritableGgml(Ggml):
    measures_gptq = True  # Its decoder is the gguf package's, which is slow.

    @classmethod
    def named(cls, type_name: str) -> WritableGgml:
        block = BLOCK_TYPES[type_name]
        return cls(type_name, _K_BLOCK if block.counts else block.codes.group, block.size)

    @property
    def _block(self) -> BlockType:
        return BLOCK_TYPES[self.type_name]

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self._block.planes)

    @property
    def column_multiple(self) -> int:
        return self.block_values

    @property
    def best_by_default(self) -> bool:
        return self.packed

    @property
    def fallback(self) -> str | None:
        return self._block.fallback

    def encode(
        self, values: Array, settings: LayerSettings, parts: Arrays, backend: Backend
    ) -> Loss:
        block, kernels, given = self._block, backend.groups, values
        codes, search = block.codes, block.search
        tries = slice(None if settings.best or settings.gptq else 1)
        ends = np.array(search.ends[tries], np.float32) + np.array([codes.low, codes.high], "f4")
        pairs = kernels.fit(values, codes, ends)
        blocks = parts["weight"].reshape(-1, self.block_bytes)
        if block.counts:
            units = self._units(pairs)
            near = self._multiples(pairs, units)
            moves = np.array(search.moves[tries], np.float32)
            if settings.gptq:
                tried = (near.counts[:, None] + moves.T[:, :, None]).clip(near.low, near.high)
                values, picks = self._round(values, tried * near.units[:, None], settings, backend)
                counts = tried.reshape(2, -1).take(picks, 1)
            else:
                counts = kernels.search(values, codes, near, moves)
            block.counts.store(counts.astype(np.int8).reshape(2, len(blocks), -1), blocks, kernels)
            pairs = counts * near.units
        else:
            if settings.gptq:
                tried = _to_float16(pairs[:, None] * _SCALE_RATIOS[:, None])
                values, picks = self._round(values, tried, settings, backend)
                pairs = tried.reshape(2, -1).take(picks, 1)
            units = pairs  # These types have no offsets, so the second row stays zero.
            units[:1] = self._within_float16(_to_float16(pairs[:1]), 1)
        for row in range(2 if codes.has_offset else 1):
            blocks.view(np.float16)[:, block.units_at // 2 + row] = units[row]
        unpacked = backend.scratch((len(blocks), self.block_values), np.uint8)
        # Codes are stored from 0 upwards, except that Q8_0 stores them in two's complement.
        loss = kernels.encode(values, codes, pairs, -codes.low if self.packed else 0, unpacked)
        for plane in block.planes:
            kernels.pack(unpacked, plane, blocks)
        return backend.distance(given, values) if settings.gptq and loss.finite else loss

    def _units(self, pairs: Array) -> Array:
        """Each block's two units, such that its largest scale and offset get the largest counts."""
        counts = self._block.counts
        assert counts
        groups = self.block_values // self._block.codes.group
        by_group = np.ascontiguousarray(pairs.reshape(2, -1, groups).transpose(2, 0, 1))
        least, greatest = by_group.min(0), by_group.max(0)
        peak = np.where(greatest > -least, greatest, least)
        units = _to_float16(peak / np.float32(counts.low or counts.high))
        return self._within_float16(units, -counts.low or counts.high)

    def _multiples(self, pairs: Array, units: Array) -> Multiples:
        counts = self._block.counts
        assert counts
        spread = units.repeat(pairs.shape[1] // units.shape[1], 1)
        # Where a unit is 0, the quotient is NaN, which fmax replaces.
        nearest = np.fmin(np.fmax(np.rint(pairs / spread), counts.low), counts.high)
        return Multiples(spread, nearest, counts.low, counts.high)

    def _within_float16(self, units: Array, largest_count: int) -> Array:
        """Make infinite each unit that ComfyUI-GGUF, which decodes in float16, would overflow on.

        The loss is then not finite either, and the caller reports the tensor.
        """
        codes = self._block.codes
        reach = np.array([[max(-codes.low, codes.high)], [1]], np.float32)[: len(units)]
        reach *= largest_count
        return np.where(np.abs(units) * reach > _LARGEST_FP16, np.float32(np.inf), units)

    def _round(
        self, values: Array, tried: Array, settings: LayerSettings, backend: Backend
    ) -> tuple[Array, Array]:
        """Round with GPTQ. ``tried`` holds pairs as [2, candidate, group].

        Returns the rounded values, and the flat index of each group's pair among the candidates.
        """
        assert isinstance(settings.gptq, Gptq)
        picks = np.arange(tried[0].size, dtype=np.int32).reshape(tried.shape[1], len(values), -1)
        candidates = Candidates(picks, tried.reshape(2, -1).copy(), self._block.codes)
        one = np.ones((1, 1), np.float32)
        values, chosen = settings.gptq.round(values, 0, one, candidates, backend)
        return values, chosen.ravel()


def _to_float16(numbers: Array) -> Array:
    """Round float32 to values that float16 holds, by bit arithmetic, which is faster in numpy.

    Below the normal range it rounds away from zero, so that tiny weights are not clipped or lost.
    """
    normal = ((numbers.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)
    return np.copysign(np.ceil(np.abs(normal) / _SMALLEST_FP16) * _SMALLEST_FP16, numbers)
