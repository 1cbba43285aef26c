"""The Triton backend. It moves arrays to the GPU and launches the kernels.

Reductions and casts are inherited from the torch backend, and run on the GPU too. GPTQ and GGUF's
formats run on the CPU.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backend import Backend, Candidates, GptqStep, Levels, Neighbours, Scales, Values
from ..cpu_choice import cpu_backend
from ..numbers import BF16, E2M1, E4M3, Array, Element, Integer, Loss, Packing
from ..reference import TorchBackend, shared_tensor
from . import programs

Constants = dict[str, Any]
# One launch at a time: Triton's interpreter keeps its state in globals, and first launches compile.
_LAUNCH = threading.Lock()


class Tiling(NamedTuple):
    """How many elements one program of a kernel handles, and with how many warps of 32 threads."""

    tile: int
    warps: int

    @property
    def options(self) -> Constants:
        """The options for Triton's compiler."""
        return {"enable_fp_fusion": False, "num_warps": self.warps}


class TritonBackend(TorchBackend):
    name = "triton"
    # ``benchmarks/gpu.py`` times other tilings against these.
    coding = Tiling(4096, 8)
    """The tiling for encoding and decoding. A thread moves 16 codes with one instruction."""
    rotating = Tiling(4096, 16)
    searching = Tiling(4096, 16)

    def __init__(self) -> None:
        interpreted = programs.IS_INTERPRETED
        if not interpreted and not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU")
        super().__init__("cpu" if interpreted else None)
        self._cpu = cpu_backend()
        self.groups = self._cpu.groups
        # Triton may import and still lack a C compiler or support for this GPU, so try it now.
        if not interpreted and _rehearsal(self) != _rehearsal(TorchBackend("cpu")):
            raise RuntimeError("its kernels give wrong numbers on this GPU")

    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        return self._fill(out, programs.encode, values, scales, encode_constants(element, packing))

    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        tables = {"picks": self.resident(levels.picks), "levels": self.resident(levels.table)}
        constants = tables | {"GROUP": out.shape[1] // levels.picks.shape[1]}
        rows = Scales(levels.row_scales, (1, out.shape[1]))
        return self._fill(out, programs.encode_levels, values, rows, constants)

    def search(self, values: Values, row_scales: Array, neighbours: Neighbours) -> Array:
        candidates = neighbours.candidates()
        lookup = candidates.scales if candidates.table is None else candidates.table
        arrays = values, np.resize(row_scales, len(values)), candidates.picks, lookup
        source, rows, tried, table = map(self.resident, arrays)
        return self.launch_search(source, rows, tried, table, neighbours.element).cpu().numpy()

    def launch_search(
        self, source: Tensor, row_scales: Tensor, tried: Tensor, lookup: Tensor, element: Element
    ) -> Tensor:
        """Run the search kernel on arrays that are on the GPU, and leave the picks there."""
        out = torch.empty_like(tried[0])
        arrays = _raw(source), row_scales, tried, lookup, out
        rounding = _rounding(element).values()
        sizes = out.numel(), out.shape[1], len(tried), *rounding, source.numel() // out.numel()
        tile = self.searching.tile
        with _LAUNCH, torch.cuda.device_of(source):
            launch = programs.search[(-(-source.numel() // tile),)]
            launch(*arrays, *sizes, tile, **self.searching.options)
        return out

    def gptq_round(
        self, values: Array, row_scales: Array, steps: Sequence[GptqStep], candidates: Candidates
    ) -> Array:
        return self._cpu.gptq_round(values, row_scales, steps, candidates)

    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        constants = {"table": self.resident(table), "PER_BYTE": table.shape[1]}
        return self._fill(out, programs.decode, codes, scales, constants)

    def decode_elements(self, codes: Array, scales: Scales, element: Element, out: Array) -> Loss:
        return self._fill(out, programs.decode_elements, codes, scales, decode_constants(element))

    def rotate(self, values: Values, group: int) -> Tensor:
        source = self.resident(values)
        tile, passes = max(self.rotating.tile, group), group.bit_length() // 2
        out = torch.empty_like(source, dtype=torch.float32)
        with _LAUNCH, torch.cuda.device_of(source):
            launch = programs.rotate[(-(-out.numel() // tile),)]
            launch(_raw(source), out, out.numel(), passes, tile, **self.rotating.options)
        return out

    def _fill(
        self, out: Array, program: Any, values: Values, scales: Scales, constants: Constants
    ) -> Loss:
        target = shared_tensor(out)
        result = torch.empty_like(target, device=self.device)
        sums = self.launch(program, self.resident(values), scales, result, constants)
        target.copy_(result)
        return Loss(*sums.sum(0).tolist())

    def launch(
        self, program: Any, source: Tensor, scales: Scales, out: Tensor, constants: Constants
    ) -> Tensor:
        """Run an encoding or decoding kernel, and return each tile's sums for a ``Loss``."""
        tile = self.coding.tile
        tiles = -(-out.numel() // tile)
        sums = torch.empty((tiles, 2), dtype=torch.float32, device=self.device)
        arrays = _raw(source), self.resident(scales.grid), _raw(out), sums
        block_rows, block_columns = scales.block
        columns = max(source.shape[1], out.shape[1])
        # ``programs._scales`` explains the values of ``run``.
        if scales.grid.shape == (1, 1):
            run = 0
        elif block_rows == 1 and block_columns in (16, 32) and not columns % block_columns:
            run = block_columns
        else:
            run = 1 if columns % 16 or block_columns % 16 else 16
        if run and len(out) * columns // run >= 1 << 32:
            raise ValueError("The kernels count runs in 32 bits, so pass fewer rows at a time.")
        row_runs, block_runs = columns // (run or 1), block_columns // (run or 1)
        sizes = out.numel(), row_runs, block_rows, block_runs, -(-columns // block_columns)
        runs = run, scales.block == (1, run)
        with _LAUNCH, torch.cuda.device_of(source):
            program[(tiles,)](*arrays, *sizes, *runs, **constants, TILE=tile, **self.coding.options)
        return sums


def _rehearsal(backend: Backend) -> bytes:
    """Return the bytes of a small search, of encoding with each kind of scale, and of decoding."""
    values = np.random.default_rng(0).standard_normal((16, 64), np.float32)
    one = np.ones((1, 1), np.float32)
    defaults = np.empty((16, 4), np.uint8)
    backend.encode(
        backend.block_amax(values, (1, 16)), Scales(6 * one, (16, 4)), E4M3, "byte", defaults
    )
    picks = backend.search(values, one, Neighbours(defaults, 6, (-8, 8), E2M1))
    grid = E4M3.values[picks]
    codes = np.empty((3, 16, 32), np.uint8)
    kinds = Scales(grid, (1, 16)), Scales(grid[:, :1].copy(), (1, 64)), Scales(one / 3, (16, 64))
    for scales, out in zip(kinds, codes, strict=True):
        backend.encode(values, scales, E2M1, "high_first", out)
    finite = np.flatnonzero(np.isfinite(E4M3.values)).astype(np.uint8)[None]
    decoded = np.empty(finite.shape, BF16)
    backend.decode_elements(finite, Scales(one / 3, (1, finite.size)), E4M3, decoded)
    return picks.tobytes() + codes.tobytes() + decoded.tobytes()


def _rounding(element: Element) -> Constants:
    return {
        "DROPPED_BITS": 23 - element.mantissa_bits,
        "SMALLEST_NORMAL": element.smallest_normal_bits,
        "LARGEST": element.largest,
    }


def encode_constants(element: Element, packing: Packing) -> Constants:
    return _rounding(element) | {
        "BITS": element.bits,
        "INTEGER": isinstance(element, Integer),
        "PER_BYTE": 1 if packing == "byte" else 2,
        "FIRST_SHIFT": 4 if packing == "high_first" else 0,
    }


def decode_constants(element: Element) -> Constants:
    return {
        "INTEGER": isinstance(element, Integer),
        "MANTISSA_BITS": element.mantissa_bits,
        "BIAS": 0 if isinstance(element, Integer) else element.bias,
        "LARGEST": element.largest,
    }


def _raw(tensor: Tensor) -> Tensor:
    """View BF16 as int16, which is how the kernels take it."""
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
