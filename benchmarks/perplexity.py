"""Quantize and dequantize a real model on the command line, and measure its perplexity.

python benchmarks/perplexity.py
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

WEIGHTPRESS = [sys.executable, str(Path(__file__).resolve().parents[1])]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = topics["objects"]  # "Objects, values and types", from the Python language reference.


def perplexity(folder: str) -> float:
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    if any(loading.values()):
        raise SystemExit(f"transformers did not load {folder} cleanly: {loading}")
    tokens = AutoTokenizer.from_pretrained(folder)(" ".join(TEXT.split()), return_tensors="pt")
    with torch.inference_mode():
        return model(tokens.input_ids, labels=tokens.input_ids).loss.exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", default=["fp8"])
    formats = parser.parse_args().formats
    source = snapshot_download(MODEL, allow_patterns=["model.safetensors", "*config.json", "tok*"])
    base = perplexity(source)
    rows = [f"| source | {base:.3f} | |"]
    for format in formats:
        with tempfile.TemporaryDirectory() as folder:
            small, back = f"{folder}/small", f"{folder}/back"
            quantize = ["quantize", source, "--format", format, "-o", small]
            subprocess.run([*WEIGHTPRESS, *quantize], check=True)
            subprocess.run([*WEIGHTPRESS, "dequantize", small, "-o", back], check=True)
            result = perplexity(back)
            rows.append(f"| {format} | {result:.3f} | {result / base - 1:+.2%} |")
    print("\n| | perplexity | change |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
