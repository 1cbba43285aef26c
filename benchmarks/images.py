"""Measure each format by the finished images of a trained diffusion model.

    python benchmarks/images.py typical --write
    python benchmarks/images.py calibrated

Each image is compared with the unquantized model's from the same seed, which no calibration saw.
The layers' inputs are rounded as each format's native matmul rounds them.

``typical`` quantizes the layers that the default rule picks, with no calibration. With ``--write``,
its errors go into those that weightpress shows. ``uncalibrated``, ``calibrated`` and ``one-run``
offer all 73 layers, of which two are very sensitive.
"""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from diffusion import RUNS, Diffusion
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import Tensor
from typical import TYPICAL, write_typical

import weightpress as wp
from weightpress.core.measuring.result import Measurement

BUDGETS: dict[str, dict[str, Any]] = {
    **{f"{bits} bits": {"bits": bits} for bits in (4.2, 4.6, 6, 8.1)},
    "4.6 bits, GGUF": {"format": "q3_k", "bits": 4.6},
}
CALIBRATION_RUNS = {"typical": 0, "uncalibrated": 0, "calibrated": RUNS, "one-run": 1}


def with_spread(values: Sequence[float], digits: int) -> str:
    """The mean and its standard error."""
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):.{digits}f} ± {error:.{digits}f}"


def typical_error(exact: Sequence[Tensor], images: Sequence[Tensor]) -> float:
    """The geometric mean of the relative errors, so that one stray image does not decide it."""
    pairs = zip(exact, images, strict=True)
    return statistics.geometric_mean(float((a - b).norm() / a.norm()) for a, b in pairs)


def print_table(cases: Sequence[str], result: Measurement, weights: int) -> None:
    print("| | bits | PSNR, dB | worst | SSIM | error, % | in one step, % |\n" + "|---" * 7 + "|")
    exact = result.reference_finished
    for case, row in zip(cases, result.candidates, strict=True):
        pairs = [(a.numpy(), b.numpy()) for a, b in zip(exact, row.finished, strict=True)]
        psnr = [peak_signal_noise_ratio(a, b, data_range=2) for a, b in pairs]
        ssim = [structural_similarity(a + 1, b + 1, data_range=2, channel_axis=0) for a, b in pairs]
        cells = (
            f"`{case}`",
            f"{8 * row.bytes / weights:.2f}",
            with_spread(psnr, 1),
            f"{min(psnr):.1f}",
            with_spread(ssim, 4),
            f"{100 * typical_error(exact, row.finished):.2f}",
            f"{100 * row.error:.2f}",
        )
        print(f"| {' | '.join(cells)} |")


def calibration_for(subject: Diffusion, runs: int, kept: Path | None) -> wp.Calibration | None:
    if not runs:
        return None
    if kept and kept.exists():
        return wp.load_calibration(kept)
    calibration = subject.calibrate(runs)
    if kept:
        calibration.save(kept)
    return calibration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=CALIBRATION_RUNS)
    parser.add_argument("--cases", nargs="+", help="formats or budgets; by default, all")
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--calibration", type=Path, help="a file in which to keep the calibration")
    parser.add_argument("--write", action="store_true", help="write the typical errors")
    options = parser.parse_args()
    is_typical = options.table == "typical"
    if options.write and (options.cases or not is_typical):
        parser.error("--write needs the whole table typical")
    cases = options.cases or [*TYPICAL, *([] if is_typical else BUDGETS)]
    subject, calls = Diffusion(), []
    subject.sample(0, calls)
    calibration = calibration_for(subject, CALIBRATION_RUNS[options.table], options.calibration)
    shared = {"calibration": calibration, "preset": None if is_typical else "all", "target": "any"}
    with tempfile.TemporaryDirectory() as folder:
        wp.save_safetensors(subject.weights, source := Path(folder) / "ddpm.safetensors")
        requests = [BUDGETS.get(case, {"format": case}) | shared for case in cases]
        plans = [wp.quantize(wp.load(source), **request) for request in requests]
        runs = [partial(subject.sample, seed) for seed in range(options.images)]
        result = wp.measure(subject.model, calls[1::3], plans, runs=runs)
    print_table(cases, result, sum(weight.numel() for weight in subject.weights.values()))
    if options.write:
        errors = [typical_error(result.reference_finished, c.finished) for c in result.candidates]
        write_typical("images", dict(zip(cases, errors, strict=True)))


if __name__ == "__main__":
    main()
