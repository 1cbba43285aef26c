"""Encoding GGML's block types.

Each group first gets the scale and offset that suit it best. Those decide the block's units.
The whole multiples of the units that lie near each group's own pair are then tried on its values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...kernels.backend import Backend, Candidates
from ...kernels.groups import K_BLOCK, Counting, Multiples, Pairs, to_float16
from ...kernels.numbers import Array, Loss
from .base import Arrays, LayerSettings
from .ggml import Ggml
from .ggml_blocks import BLOCK_TYPES, BlockType
from .gptq import Gptq

_LARGEST_FP16 = 65504
_SCALE_RATIOS = np.array([1, 0.92, 0.96, 0.98, 1.02, 1.04, 1.08], np.float32)
"""With a calibration, a type that has one float16 scale per block tries these multiples of it."""


@dataclass(frozen=True)
class WritableGgml(Ggml):
    measures_gptq = True  # Its decoder is the gguf package's, which is slow.

    @classmethod
    def named(cls, type_name: str) -> WritableGgml:
        block = BLOCK_TYPES[type_name]
        return cls(type_name, K_BLOCK if block.counts else block.codes.group, block.size)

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
        codes, blocks = block.codes, parts["weight"].reshape(-1, self.block_bytes)
        ends = block.search.ends if settings.best or settings.gptq else block.search.ends[:1]
        if block.counts:
            values, (units, counts, pairs) = self._multiples(values, ends, settings, backend)
            block.counts.store(counts.reshape(2, len(blocks), -1), blocks, kernels)
        else:
            pairs = kernels.fit(values, codes, ends)
            if settings.gptq:
                tried = to_float16(pairs[:, None] * _SCALE_RATIOS[:, None])
                values, picks = self._round(values, tried, settings, backend)
                pairs = tried.reshape(2, -1).take(picks, 1)
            units = pairs  # These types have no offsets, so the second row stays zero.
            units[0] = to_float16(pairs[0])
        fits = self._store_units(units, blocks)
        unpacked = backend.scratch((len(blocks), self.block_values), np.uint8)
        # Codes are stored from 0 upwards, except that Q8_0 stores them in two's complement.
        loss = kernels.encode(values, codes, pairs, -codes.low if self.packed else 0, unpacked)
        for plane in block.planes:
            kernels.pack(unpacked, plane, blocks)
        if not fits:
            return Loss(math.inf)
        return backend.distance(given, values) if settings.gptq and loss.finite else loss

    def _multiples(
        self, values: Array, ends: Pairs, settings: LayerSettings, backend: Backend
    ) -> tuple[Array, Multiples]:
        """Return the values to encode, which GPTQ changes, and the scales of a K-quant."""
        codes, counts, search = self._block.codes, self._block.counts, self._block.search
        assert counts
        moves = search.moves if settings.best and not settings.gptq else search.moves[:1]
        found = backend.groups.search(values, codes, ends, Counting(counts.low, counts.high, moves))
        if not settings.gptq:
            return values, found
        gptq_moves = np.array(search.gptq_moves, np.float32).T[:, :, None]
        tried = (found.counts[:, None] + gptq_moves).clip(counts.low, counts.high)
        units = found.units.repeat(K_BLOCK // codes.group, 1)
        values, picks = self._round(values, tried * units[:, None], settings, backend)
        chosen = tried.reshape(2, -1).take(picks, 1)
        return values, Multiples(found.units, chosen.astype(np.int8), chosen * units)

    def _store_units(self, units: Array, blocks: Array) -> bool:
        """Return False if ComfyUI-GGUF, which decodes in float16, would overflow on a unit.

        That unit is stored as infinite, so the caller finds it and reports the tensor.
        """
        codes, counts = self._block.codes, self._block.counts
        largest_count = (-counts.low or counts.high) if counts else 1
        factors = [codes.high, 1] if codes.has_offset else [-codes.low]
        fits = True
        for row, factor in enumerate(factors):
            stored = blocks.view(np.float16)[:, self._block.units_at // 2 + row]
            stored[:] = units[row]
            if (overflows := np.abs(units[row]) * (factor * largest_count) > _LARGEST_FP16).any():
                stored[overflows], fits = np.inf, False
        return fits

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
