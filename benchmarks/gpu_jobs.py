"""Time whole jobs with numba and with Triton, and say whether ``auto`` takes the faster one.

``gpu.py`` runs this once for each number of cores. torch is loaded, as it is in ComfyUI. The input
is in the page cache, and the output goes to the temporary folder, whose disk may be the limit.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from gpu_shared import Layers, Table, write_layers

import weightpress as wp

FORMATS = ("fp8", "int8-convrot", "nvfp4", "w4a8", "w4a4")
SHAPE = 12288, 3072
"""This is the shape of the first layer of Flux's MLP."""
TIE = 1.1
"""Two times that are within this ratio count as equal."""


def timed(make: Callable[[], wp.Checkpoint], output: Path, backend: str) -> tuple[float, str]:
    """Return the seconds that saving takes, and the name of the backend that ran."""
    checkpoint = make()
    started = time.perf_counter()
    report = wp.save(checkpoint, output, backend=backend)
    seconds = time.perf_counter() - started
    output.unlink()
    return seconds, report.backend.split()[0]


def race(make: Callable[[], wp.Checkpoint], output: Path, runs: int) -> list[str]:
    """Each backend's best run counts, because its first one also compiles the kernels."""
    seconds = {
        backend: min(timed(make, output, backend)[0] for _ in range(runs))
        for backend in ("numba", "triton")
    }
    _, choice = timed(make, output, "auto")
    winner = min(seconds, key=seconds.__getitem__)
    ratio = max(seconds.values()) / seconds[winner]
    if ratio < TIE:
        verdict = "a tie"
    else:
        verdict = f"{'yes' if choice == winner else 'NO'}: {winner} is {ratio:.1f} times as fast"
    return [*(f"{one:.2f}" for one in seconds.values()), choice, verdict]


def jobs(folder: Path, size: float, rehearse: bool) -> bool:
    """Print the table, and return whether a job failed."""
    shape, runs = ((32, 256), 1) if rehearse else (SHAPE, 3)
    count = 1 if rehearse else max(round(size * 1e9 / (2 * shape[0] * shape[1])), 1)
    fewer = max(count // 8, 1)  # GPTQ is much slower than the other jobs.
    large = write_layers(folder / "large.safetensors", count, shape)
    small = write_layers(folder / "small.safetensors", fewer, shape)
    output = folder / "out.safetensors"

    def quantized(format: str) -> wp.Checkpoint:
        return wp.quantize(wp.load(large), format, preset="all")

    @cache
    def dequantized() -> wp.Checkpoint:
        return wp.dequantize(wp.load(wp.save(quantized("fp8"), folder / "fp8.safetensors").output))

    @cache
    def calibration() -> wp.Calibration:
        return Layers(small).calibration()

    def calibrated(format: str) -> wp.Checkpoint:
        return wp.quantize(wp.load(small), format, preset="all", calibration=calibration())

    sizes = [f"{path.stat().st_size / 1e9:.2f} GB" for path in (large, small)]
    print(f"The model has {sizes[0]} in BF16, and the one for GPTQ has {sizes[1]}.\n")
    table = Table("job", "numba, s", "Triton, s", "auto takes", "is that the winner?")
    table.add("from fp8", race, dequantized, output, runs)
    for format in FORMATS:
        table.add(format, race, partial(quantized, format), output, runs)
    for format in FORMATS:
        table.add(f"{format} with GPTQ", race, partial(calibrated, format), output, runs)
    if not rehearse:
        print(f"\nThe most VRAM in use was {torch.cuda.max_memory_allocated() / 1e6:.0f} MB.")
    return table.failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--size", type=float, default=2, help="of the BF16 file, in GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return int(jobs(Path(folder), options.size, options.rehearse))


if __name__ == "__main__":
    sys.exit(main())
