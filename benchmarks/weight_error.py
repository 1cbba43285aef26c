"""Measure each format's error in the weights of a real text encoder, beside comfy-kitchen's.

    python benchmarks/weight_error.py

Every linear layer of T5-base's encoder is rounded to BF16 and then quantized. With ``--write``, it
measures only the default effort, in every format, and those errors become the typical ones.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import kitchen
import torch
from quality import STOCK_FORMATS
from subjects import Subject
from typical import write_typical

import weightpress as wp
from weightpress.core.formats import FORMATS

Tensors = dict[str, torch.Tensor]


def relative_error(results: Tensors, references: Tensors) -> float:
    error = sum((results[n].double() - t.double()).square().sum() for n, t in references.items())
    return float(error / sum(t.double().square().sum() for t in references.values())) ** 0.5


def ours(source: Path, format: str, effort: str) -> tuple[Tensors, int]:
    """Quantize and dequantize a file. Return the tensors and the quantized file's size."""
    planned = wp.quantize(wp.load(source), format, effort=effort, preset="all", target="any")
    small = wp.save(planned, source.with_name("small.safetensors"), overwrite=True)
    back = wp.dequantize(wp.load(small.output), "fp32")
    path = wp.save(back, source.with_name("back.safetensors"), overwrite=True).output
    return wp.load_safetensors(path), small.output_bytes


def reported_error(source: Path, format: str) -> float:
    planned = wp.quantize(wp.load(source), format, preset="all", target="any")
    report = wp.save(planned)
    report.output.unlink()
    return report.error


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", default=STOCK_FORMATS)
    parser.add_argument("--write", action="store_true", help="write the typical errors")
    options = parser.parse_args()
    weights = Subject("t5").weights
    count = sum(weight.numel() for weight in weights.values())
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "encoder.safetensors"
        wp.save_safetensors(weights, source)
        if options.write:
            write_typical("weights", {name: reported_error(source, name) for name in FORMATS})
            return
        print("| format | bits | fast | best | kitchen |\n|---|---|---|---|---|")
        for format in options.formats:
            fast, size = ours(source, format, "fast")
            best, _ = ours(source, format, "best")
            theirs = {name: kitchen.encode(weight, format)() for name, weight in weights.items()}
            cells = (f"{relative_error(result, weights):.3%}" for result in (fast, best, theirs))
            print(f"| {format} | {8 * size / count:.2f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
