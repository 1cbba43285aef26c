"""Compare calibration with convert-to-quant's learned rounding, in FP8 with exact inputs.

    python benchmarks/learned_rounding.py

Only the first block of T5-base's encoder is quantized, since learned rounding is slow on a CPU.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from subjects import Subject

import weightpress as wp


def main(folder: Path) -> None:
    subject = Subject("t5")
    source, block, learned = (folder / f"{name}.safetensors" for name in ("t5", "block", "learned"))
    first = {name: weight for name, weight in subject.weights.items() if ".block.0." in name}
    others = {name: weight for name, weight in subject.weights.items() if name not in first}
    wp.save_safetensors(subject.weights, source)
    wp.save_safetensors(first, block)
    program = shutil.which("ctq", path=Path(sys.executable).parent)
    subprocess.run([program, "-i", block, "-o", learned, "--comfy_quant"], check=True)
    theirs = folder / "theirs.safetensors"
    wp.save_safetensors(wp.load_safetensors(learned) | others, theirs)
    options = {"preset": "all", "target": "any", "keep": list(others)}
    calibration = subject.calibrate(subject.calibration_runs(1))
    candidates = {
        "plain": wp.quantize(wp.load(source), **options),
        "calibrated": wp.quantize(wp.load(source), calibration=calibration, **options),
        "convert-to-quant, learned": theirs,
    }
    result = wp.measure(
        subject.model, subject.test_inputs(), candidates.values(), round_inputs=False
    )
    for label, candidate in zip(candidates, result.candidates, strict=True):
        print(f"| {label} | {candidate.error:.2%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
