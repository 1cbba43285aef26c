"""The Triton backend: moves arrays to the GPU and launches the kernels.

Reductions, casts and the error sums of searches are inherited, and run in torch on the GPU.
"""

from __future__ import annotations

import os
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend import Levels, Scales, Values
from ..numbers import E4M3, Array, Element, Integer, Loss, Packing
from ..reference import TorchBackend, shared_tensor
from . import programs

TILE = 4096
OPTIONS = {"enable_fp_fusion": False, "num_warps": 16}

# The interpreter keeps its state in globals, and a first launch compiles.
_LAUNCH = threading.Lock()


class TritonBackend(TorchBackend):
    name = "triton"

    def __init__(self) -> None:
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if not interpreted and not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU")
        super().__init__("cpu" if interpreted else None)
        # Triton can import and still lack a C compiler or support for this GPU: find out now.
        ones = np.ones((1, 1), np.float32)
        self.encode(ones, Scales(ones, (1, 1)), E4M3, "byte", np.empty((1, 1), np.uint8))

    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        constants = encode_constants(element, packing)
        return self._launch(programs.encode, self.resident(values), scales, out, constants)

    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        tables = {"picks": self.resident(levels.picks), "levels": self.resident(levels.table)}
        constants = tables | {"GROUP": out.shape[1] // levels.picks.shape[1]}
        rows = Scales(levels.row_scales, (1, out.shape[1]))
        return self._launch(programs.encode_levels, self.resident(values), rows, out, constants)

    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        constants = {"table": self.resident(table), "PER_BYTE": table.shape[1]}
        return self._launch(programs.decode, self.resident(codes), scales, out, constants)

    def rotate(self, values: Values, group: int) -> Tensor:
        source, tile = self.resident(values), max(TILE, group)
        out = torch.empty_like(source, dtype=torch.float32)
        with _LAUNCH, torch.cuda.device_of(source):
            launch = programs.rotate[(-(-out.numel() // tile),)]
            launch(_raw(source), out, out.numel(), group.bit_length() // 2, tile, **OPTIONS)
        return out

    def _launch(
        self, program: Any, source: Tensor, scales: Scales, out: Array, constants: dict[str, Any]
    ) -> Loss:
        target = shared_tensor(out)
        result = torch.empty_like(target, device=self.device)
        tiles = -(-out.size // TILE)
        sums = torch.empty((tiles, 2), dtype=torch.float32, device=self.device)
        arrays = _raw(source), self.resident(scales.grid), _raw(result), sums
        sizes = out.size, max(source.shape[1], out.shape[1]), *scales.block
        with _LAUNCH, torch.cuda.device_of(source):
            program[(tiles,)](*arrays, *sizes, **constants, TILE=TILE, **OPTIONS)
        target.copy_(result)
        return Loss(*sums.sum(0).tolist())


def encode_constants(element: Element, packing: Packing) -> dict[str, Any]:
    return {
        "DROPPED_BITS": 23 - element.mantissa_bits,
        "SMALLEST_NORMAL": element.smallest_normal_bits,
        "LARGEST": element.largest,
        "BITS": element.bits,
        "INTEGER": isinstance(element, Integer),
        "PER_BYTE": 1 if packing == "byte" else 2,
        "FIRST_SHIFT": 4 if packing == "high_first" else 0,
    }


def _raw(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
