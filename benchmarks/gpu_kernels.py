"""Time the Triton kernels with several tilings, as a share of the bandwidth of a plain copy.

``gpu.py`` runs this. The arrays are on the GPU already. A kernel's bandwidth counts the bytes of
the values and codes that it reads and writes. The searches are limited by arithmetic, so their
shares only compare the tilings.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from gpu_shared import Table
from torch import Tensor
from triton.testing import do_bench

from weightpress.core.formats import FORMATS
from weightpress.core.formats.base import LayerSettings
from weightpress.kernels.backend import Scales
from weightpress.kernels.gpu import (
    Tiling,
    TritonBackend,
    decode_constants,
    encode_constants,
    programs,
)
from weightpress.kernels.numbers import E2M1, E4M3, Block, byte_table
from weightpress.kernels.reference import TorchBackend

SHAPE = 65536, 3072
"""It is far larger than a GPU's cache, and a kernel takes longer on it than Python's launch."""
TILINGS = [
    Tiling(tile, warps)
    for tile, choices in {1024: (2, 4), 2048: (2, 4, 8), 4096: (4, 8, 16), 8192: (8, 16)}.items()
    for warps in choices
]
Run = Callable[[], object]


class Case(NamedTuple):
    run: Run
    bytes_per_value: float
    setting: str
    """The attribute of ``TritonBackend`` that holds the kernel's tiling."""
    kitchen: Run | None = None
    """The same work by comfy-kitchen, which does not sum the errors as our kernels do."""


def kitchen(function: str, *arguments: object) -> object:
    """Call comfy-kitchen. It is imported late, so that our kernels are timed even without it."""
    import comfy_kitchen

    return getattr(comfy_kitchen, function)(*arguments)


def scales_of(gpu: TritonBackend, x: Tensor, block: Block, largest: float) -> Scales:
    return Scales(gpu.resident(gpu.block_amax(x, block) / np.float32(largest)), block)


def to_fp8(gpu: TritonBackend, x: Tensor, block: Block) -> Case:
    scales, codes = scales_of(gpu, x, block, E4M3.largest), torch.empty_like(x, dtype=torch.uint8)
    run = partial(gpu.launch, programs.encode, x, scales, codes, encode_constants(E4M3, "byte"))
    theirs = partial(kitchen, "quantize_per_tensor_fp8", x, scales.grid[0, 0], torch.float8_e4m3fn)
    return Case(run, 3, "coding", theirs if block == x.shape else None)


def from_fp8(gpu: TritonBackend, x: Tensor, block: Block, by_table: bool = False) -> Case:
    scales, codes = scales_of(gpu, x, block, E4M3.largest), torch.empty_like(x, dtype=torch.uint8)
    gpu.launch(programs.encode, x, scales, codes, encode_constants(E4M3, "byte"))
    program, constants = programs.decode_elements, decode_constants(E4M3)
    if by_table:
        program = programs.decode
        constants = {"table": gpu.resident(byte_table(E4M3.values)), "PER_BYTE": 1}
    run = partial(gpu.launch, program, codes, scales, torch.empty_like(x), constants)
    stored = codes.view(torch.float8_e4m3fn)
    theirs = partial(kitchen, "dequantize_per_tensor_fp8", stored, scales.grid[0, 0], x.dtype)
    return Case(run, 3, "coding", theirs if block == x.shape else None)


def to_nvfp4(gpu: TritonBackend, x: Tensor) -> Case:
    """Our kernel is given the scales of the blocks, while comfy-kitchen's also finds them."""
    scales = scales_of(gpu, x, (1, 16), E2M1.largest)
    pairs = x.new_empty((len(x), x.shape[1] // 2), dtype=torch.uint8)
    constants = encode_constants(E2M1, "high_first")
    run = partial(gpu.launch, programs.encode, x, scales, pairs, constants)
    theirs = partial(kitchen, "quantize_nvfp4", x, scales.grid.max() / E4M3.largest)
    return Case(run, 2.5, "coding", theirs)


def rotation(gpu: TritonBackend, x: Tensor) -> Case:
    return Case(partial(gpu.rotate, x, 256), 6, "rotating")


def search(gpu: TritonBackend, x: Tensor, format: str) -> Case:
    """Record the search that the format makes on a few rows, and repeat it to the size of ``x``."""
    sample, cpu = x[:64].float().cpu().numpy(), TorchBackend("cpu")
    settings = LayerSettings(best=True, amax=float(np.abs(sample).max()))
    with mock.patch.object(cpu, "search", wraps=cpu.search) as recorded:
        FORMATS[format].rounded(sample, settings, cpu)
    values, row_scales, neighbours = recorded.call_args.args
    candidates, copies = neighbours.candidates(), len(x) // len(sample)
    # NVFP4 searches the file's own values, and W4A8 searches rotated ones in float32.
    dtype = x.dtype if format == "nvfp4" else torch.float32
    source = gpu.resident(values).to(dtype).repeat(copies, 1)
    rows = gpu.resident(np.resize(row_scales, len(x)))
    tried = gpu.resident(candidates.picks).repeat(1, copies, 1)
    lookup = gpu.resident(candidates.scales if candidates.table is None else candidates.table)
    run = partial(gpu.launch_search, source, rows, tried, lookup, neighbours.element)
    return Case(run, source.element_size() + (len(tried) + 1) / 16, "searching")


def milliseconds(run: Run) -> float:
    if not programs.IS_INTERPRETED:
        return do_bench(run, return_mode="median")
    started = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - started)


class Sweep:
    """Times kernels on one random matrix, with each of the tilings."""

    def __init__(self, shape: tuple[int, int], tilings: list[Tiling]) -> None:
        self.gpu, self.tilings = TritonBackend(), tilings
        self.x = torch.randn(shape, device=self.gpu.device, dtype=torch.bfloat16)
        copy = partial(torch.empty_like(self.x).copy_, self.x)
        self.bytes_per_millisecond = 2 * self.x.nbytes / milliseconds(copy)
        self.failed = False

    def share(self, run: Run, bytes_per_value: float) -> float | None:
        """Return the share of a copy's bandwidth, or None if ``run`` fails."""
        try:
            return bytes_per_value * self.x.numel() / milliseconds(run) / self.bytes_per_millisecond
        except Exception as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            return None

    def row(self, make: Callable[..., Case], *arguments: object) -> list[str]:
        case = make(self.gpu, self.x, *arguments)
        present, shares = getattr(self.gpu, case.setting), {}
        for tiling in dict.fromkeys([present, *self.tilings]):
            with mock.patch.object(self.gpu, case.setting, tiling):
                shares[tiling] = self.share(case.run, case.bytes_per_value)
        self.failed |= None in shares.values()
        best = max(shares, key=lambda tiling: shares[tiling] or 0)
        return [
            f"{percent(shares[present])} at {label(present)}",
            f"{percent(shares[best])} at {label(best)}",
            percent(self.share(case.kitchen, case.bytes_per_value)) if case.kitchen else "",
            *(percent(shares[tiling]) for tiling in self.tilings),
        ]


def percent(share: float | None) -> str:
    return "failed" if share is None else f"{share:.1%}"


def label(tiling: Tiling) -> str:
    return f"{tiling.tile}/{tiling.warps}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    shape, tilings = ((64, 256), TILINGS[-1:]) if rehearse else (SHAPE, TILINGS)
    sweep = Sweep(shape, tilings)
    device = "The CPU" if rehearse else torch.cuda.get_device_name()
    print(f"{device} copies at {sweep.bytes_per_millisecond / 1e6:.0f} GB/s.")
    print(f"This is Triton {triton.__version__}. The target for FP8 is 70% of a copy.")
    print("A tiling is given as tile/warps. TritonBackend's attributes set the present ones.\n")
    table = Table("kernel", "present", "best", "comfy-kitchen", *map(label, tilings))
    for scales, block in {"per tensor": shape, "128 x 128": (128, 128)}.items():
        table.add(f"to FP8, {scales}", sweep.row, to_fp8, block)
        table.add(f"from FP8, {scales}", sweep.row, from_fp8, block)
        table.add(f"from FP8 by a table, {scales}", sweep.row, from_fp8, block, True)
    table.add("to NVFP4", sweep.row, to_nvfp4)
    table.add("rotation", sweep.row, rotation)
    for format in ("nvfp4", "w4a8"):
        table.add(f"{format} search", sweep.row, search, format)
    return int(table.failed or sweep.failed)


if __name__ == "__main__":
    sys.exit(main())
