"""Convert one tensor of over 2^31 elements (over 4 GiB), and files with very many tensors.

python benchmarks/large.py
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path

from speed import WEIGHTPRESS
from timing import measure, remove

NAME, SHAPE = "blocks.0.a.weight", (131_200, 16_384)


def write(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    from models import write_model

    write_model(path, shapes)


def worst_error(source: Path, result: Path) -> float:
    """Return the largest error in the first rows, the last rows and those around element 2^31."""
    from safetensors import safe_open

    errors = []
    with safe_open(source, "pt") as before, safe_open(result, "pt") as after:
        for start in (0, 2**31 // SHAPE[1] - 16, SHAPE[0] - 32):
            a, b = (file.get_slice(NAME)[start : start + 32].float() for file in (before, after))
            errors.append(float((b - a).norm() / a.norm()))
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    # Another process writes and checks the files, because a command that this process starts would
    # inherit its peak memory.
    with (
        tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name,
        multiprocessing.Pool(1) as other,
    ):
        source, small, back = (Path(name) / f"{stem}.safetensors" for stem in "abc")
        report = Path(name) / "r.json"
        quantize = [*WEIGHTPRESS, "quantize", source, "-o", small]
        print("| | seconds | peak MB | error: reported | read back |\n|---|---|---|---|---|")
        other.apply(write, (source, {NAME: SHAPE}))
        for format in ("fp8", "nvfp4"):
            run = measure([*quantize, "--format", format, "--effort", "fast", "--report", report])
            peak = max(run.peak, measure([*WEIGHTPRESS, "dequantize", small, "-o", back]).peak)
            errors = (
                json.loads(report.read_text())["error"],
                other.apply(worst_error, (source, back)),
            )
            figures = f"{run.seconds:.1f} | {peak / 1e6:.0f} | {errors[0]:.2%} | {errors[1]:.2%}"
            print(f"| 4.3 GB in one tensor, {format} | {figures} |", flush=True)
            for path in (small, back, report):
                remove(path)
        for count in (10_000, 100_000):
            shapes = {f"blocks.{n // 100}.experts.{n % 100}.weight": (32, 64) for n in range(count)}
            other.apply(write, (source, shapes))
            run = measure([*quantize, "--preset", "all", "--overwrite"])
            print(f"| {count:,} small layers | {run.seconds:.1f} | {run.peak / 1e6:.0f} | | |")


if __name__ == "__main__":
    main()
