"""Measure how fast each format is encoded, compared with comfy-kitchen's CPU kernels.

    python benchmarks/formats.py --weights 2

The rates are in billions of weights a second. Ours include reading from the page cache, but not
writing; comfy-kitchen's are for one layer in memory. The last columns time the whole command at
``--effort best``, with start-up and the flush, and scale that to 12 billion weights.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path

from speed import FORMATS, WEIGHTPRESS, prepare_model
from timing import measure, remove, warm


def our_rate(model: Path, format: str, backend: str) -> float:
    import weightpress as wp
    from weightpress.core.model.workers import Pool, Task

    planned = wp.quantize(wp.load(model), format, effort="fast", preset="all")
    layers = [weight for weight in planned.plan().weights.values() if weight.format.quantized]
    rates = []
    for batch in (layers[:5], layers, layers):  # The first round compiles.
        pool = Pool(backend)
        started = time.perf_counter()
        size = pool.backend.chunk_elements
        pool.run(Task(0, partial(w.encode, rows)) for w in batch for rows in w.chunks(size))
        rates.append(sum(math.prod(w.shape) for w in batch) / (time.perf_counter() - started))
    return max(rates[1:]) / 1e9


def kitchen_rate(format: str) -> float:
    import kitchen
    import torch

    weight = (torch.randn(3072, 3072) * 0.02).bfloat16()
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        kitchen.encode(weight, format)
        seconds.append(time.perf_counter() - started)
    return weight.numel() / min(seconds) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", type=float, default=2, help="in billions")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--backend", default="numba")
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    options = parser.parse_args()
    print("| format | fast | kitchen | fast / kitchen | best, s | 12 billion, min | peak MB |")
    print("|---|---|---|---|---|---|---|")
    # The rates are measured in other processes, because a command that this process starts would
    # inherit its peak memory.
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as name,
        multiprocessing.Pool(1) as ours,
        multiprocessing.Pool(1) as theirs,
    ):
        model, output = Path(name) / "bf16.safetensors", Path(name) / "out.safetensors"
        prepare_model(model, 2 * options.weights)
        for format in options.formats:
            warm(model)
            fast = ours.apply(our_rate, (model, format, options.backend))
            peer = theirs.apply(kitchen_rate, (format,))
            flags = ["--format", format, "--effort", "best", "--preset", "all"]
            command = [*WEIGHTPRESS, "quantize", model, *flags, "--backend", options.backend]
            best = measure([*command, "-o", output], output)
            remove(output)
            minutes = best.seconds * 24e9 / model.stat().st_size / 60
            print(
                f"| {format} | {fast:.2f} | {peer:.3f} | {fast / peer:.1f} | {best.seconds:.1f} "
                f"| {minutes:.1f} | {best.peak / 1e6:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
