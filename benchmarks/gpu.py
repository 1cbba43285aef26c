"""Run the tests and the benchmarks of the GPU backend.

    python benchmarks/gpu.py

Kernels are timed on one layer that is on the GPU already, and given as a share of the bandwidth of
a plain copy there. Whole jobs are timed with torch loaded, as in ComfyUI, on two cores and on all.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path

import comfy_kitchen
import torch
from models import flux_shapes, write_model
from triton.testing import do_bench

import weightpress as wp
from weightpress.kernels.backend import Scales
from weightpress.kernels.gpu import TritonBackend, encode_constants, programs
from weightpress.kernels.numbers import E2M1, E4M3, byte_table

ROWS, COLUMNS = 21504, 3072
Runs = dict[str, Callable[[], object]]


def kernel_cases() -> dict[str, tuple[float, Runs]]:
    """For each operation, return the bytes moved per weight and each library's function for it."""
    gpu = TritonBackend()
    x = torch.randn(ROWS, COLUMNS, device="cuda").bfloat16()
    one = torch.ones((), device="cuda")
    out = torch.empty_like(x)
    codes, pairs = (x.new_empty((ROWS, COLUMNS // n), dtype=torch.uint8) for n in (1, 2))
    whole = Scales(one.reshape(1, 1), (ROWS, COLUMNS))
    blocks = Scales(torch.ones(ROWS, COLUMNS // 16, device="cuda"), (1, 16))
    fp8, fp4 = encode_constants(E4M3, "byte"), encode_constants(E2M1, "high_first")
    table = {"table": gpu.resident(byte_table(E4M3.values)), "PER_BYTE": 1}
    stored = codes.view(torch.float8_e4m3fn)
    matrix = torch.eye(256, device="cuda")
    encoders = {
        "triton": lambda: gpu.launch(programs.encode, x, whole, codes, fp8),
        "torch": lambda: (x.float() / one).clamp(-448, 448).to(stored.dtype),
        "kitchen": lambda: comfy_kitchen.quantize_per_tensor_fp8(x, one, stored.dtype),
    }
    decoders = {
        "triton": lambda: gpu.launch(programs.decode, codes, whole, out, table),
        "torch": lambda: (stored.float() * one).bfloat16(),
        "kitchen": lambda: comfy_kitchen.dequantize_per_tensor_fp8(stored, one, torch.bfloat16),
    }
    packers = {
        "triton": lambda: gpu.launch(programs.encode, x, blocks, pairs, fp4),
        "kitchen": lambda: comfy_kitchen.quantize_nvfp4(x, one),
    }
    rotators = {
        "triton": lambda: gpu.rotate(x, 256),
        "torch": lambda: x.view(-1, 256).float() @ matrix,
    }
    return {
        "copy": (4, {"torch": lambda: out.copy_(x)}),
        "to FP8": (3, encoders),
        "from FP8": (3, decoders),
        "to NVFP4": (2.5, packers),
        "rotate": (6, rotators),
    }


def kernels() -> None:
    cases = kernel_cases()
    size, runs = cases.pop("copy")
    bandwidth = size * ROWS * COLUMNS / do_bench(runs["torch"])
    print(f"\n{torch.cuda.get_device_name()} copies at {bandwidth / 1e6:.0f} GB/s.\n")
    print("| | Triton | torch | comfy-kitchen |\n|---|---|---|---|")
    for name, (size, runs) in cases.items():
        shares = {
            who: size * ROWS * COLUMNS / do_bench(run) / bandwidth for who, run in runs.items()
        }
        cells = (
            f"{shares[who]:.0%}" if who in shares else "" for who in ("triton", "torch", "kitchen")
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def jobs(folder: Path, size: float) -> None:
    small, model, output = (folder / f"{name}.safetensors" for name in ("small", "bf16", "out"))
    write_model(small, {"blocks.0.a.weight": (1024, 3072)})
    write_model(model, flux_shapes(int(size * 1e9)))
    cores = sorted(os.sched_getaffinity(0))
    heads = (f"{name}, {count} cores" for count in (2, len(cores)) for name in ("numba", "Triton"))
    print(f"\n| seconds for {size:g} GB | {' | '.join(heads)} |")
    print("|---|---|---|---|---|")
    torch.cuda.reset_peak_memory_stats()
    for format in ("fp8", "int8-convrot", "nvfp4", "w4a8", "w4a4"):
        cells = []
        for used, backend in product((cores[:2], cores), ("numba", "triton")):
            os.sched_setaffinity(0, used)
            for source in (small, model):  # The small model only compiles the kernels.
                planned = wp.quantize(wp.load(source), format, preset="all")
                seconds = wp.save(planned, output, backend=backend).seconds
                output.unlink()
            cells.append(f"{seconds:.1f}")
        print(f"| {format} | {' | '.join(cells)} |", flush=True)
    print(f"\nThe most VRAM in use was {torch.cuda.max_memory_allocated() / 1e6:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=float, default=2, help="of the BF16 file, in GB")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if not options.no_tests:
        tests = [Path(sys.executable).with_name("pytest"), "-q", "-k", "triton or gpu"]
        subprocess.run(tests, cwd=Path(__file__).parents[1], check=True)
    with tempfile.TemporaryDirectory() as folder:
        jobs(Path(folder), options.size)
    kernels()


if __name__ == "__main__":
    main()
