"""Measure every format's output error as it is run, with and without calibration.

    python benchmarks/quality.py t5 vit dinov2 smollm2
    python benchmarks/quality.py t5 --write

Every linear layer is quantized, and its input is rounded as the format's native matmul rounds it.
The error is that of the last hidden state, on inputs that no calibration saw. A calibrated column
gives the mean over the calibration sets, and half the distance from the least to the most.
``--write`` measures the default settings, and writes them as the typical errors of a text encoder.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from subjects import MODELS, Subject
from typical import TYPICAL, write_typical

import weightpress as wp
from weightpress.core.formats import FORMATS, is_gguf
from weightpress.core.formats.mixes import MIXES

STOCK_FORMATS = [name for name in FORMATS if not is_gguf(name)]
CASES: dict[str, dict[str, Any]] = {
    # With no calibration, FP8 needs fp8_matmul to use the same matmul as with one.
    **{name: {"format": name, "fp8_matmul": name == "fp8"} for name in STOCK_FORMATS},
    "fp8, exact inputs": {"format": "fp8", "exact_inputs": 1},
    "nvfp4, fast": {"format": "nvfp4", "effort": "fast"},
    "nvfp4, a quarter exact": {"format": "nvfp4", "exact_inputs": 0.25},
    **{f"{bits} bits": {"bits": bits} for bits in (4.6, 6, 8.1)},
    "4.6 bits, ComfyUI 0.45": {"bits": 4.6, "comfyui_release": "0.45"},
}
GGUF_CASES = {name: {"format": name} for name in (*FORMATS, *MIXES) if is_gguf(name)}
"""These run only if they are named."""


def percentages(errors: list[float]) -> str:
    spread = f" ± {50 * (max(errors) - min(errors)):.2f}" if len(errors) > 1 else ""
    return f"{100 * statistics.mean(errors):.2f}{spread}"


def report(name: str, cases: list[str], sets: int, source: Path) -> None:
    subject = Subject(name)
    wp.save_safetensors(subject.weights, source)
    runs = [subject.calibration_runs(seed) for seed in range(1, sets + 1)]
    one_prompt = [[first[0][:1]] for first in runs[:1]]
    calibrations = [None, *map(subject.calibrate, runs + one_prompt)]
    tests, count = subject.test_inputs(), sum(w.numel() for w in subject.weights.values())
    print(
        f"\n| {name}, % | bits | not calibrated | calibrated | on one prompt |\n" + "|---" * 5 + "|"
    )
    for case in cases:
        options = (CASES | GGUF_CASES)[case] | {"preset": "all", "target": "any"}
        release = options.pop("comfyui_release", None)
        plans = [wp.quantize(wp.load(source), calibration=c, **options) for c in calibrations]
        measured = wp.measure(subject.model, tests, plans, comfyui_release=release).candidates
        plain, *calibrated = (candidate.error for candidate in measured)
        cells = map(percentages, filter(None, ([plain], calibrated[:-1], calibrated[-1:])))
        bits = 8 * measured[0].bytes / count
        print(f"| {case} | {bits:.2f} | {' | '.join(cells)} |", flush=True)


def write_text_errors(source: Path) -> None:
    subject = Subject("t5")
    wp.save_safetensors(subject.weights, source)
    plans = [wp.quantize(wp.load(source), name, preset="all", target="any") for name in TYPICAL]
    measured = wp.measure(subject.model, subject.test_inputs(), plans).candidates
    write_typical("text", {name: one.error for name, one in zip(TYPICAL, measured, strict=True)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--cases", nargs="+", choices=CASES | GGUF_CASES, default=list(CASES))
    parser.add_argument("--sets", type=int, default=3, help="the number of calibration sets, or 0")
    parser.add_argument("--write", action="store_true", help="write the typical errors")
    options = parser.parse_args()
    if options.write and options.models != ["t5"]:
        parser.error("--write is for t5 alone")
    with tempfile.TemporaryDirectory() as folder:
        if options.write:
            write_text_errors(Path(folder) / "t5.safetensors")
            return
        for name in options.models:
            report(name, options.cases, options.sets, Path(folder) / f"{name}.safetensors")


if __name__ == "__main__":
    main()
