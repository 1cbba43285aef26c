"""Measure each format's error on a real text encoder, compared with comfy-kitchen's.

    python benchmarks/quality.py

Every linear layer of T5-base's encoder is rounded to BF16 and then quantized. The output error is
that of the last hidden state, with only the weights quantized.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import kitchen
import torch
from transformers import AutoTokenizer, T5EncoderModel

import weightpress as wp
from weightpress.core.formats import FORMATS

MODEL = "google-t5/t5-base"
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


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", default=list(FORMATS))
    formats = parser.parse_args().formats
    model = T5EncoderModel.from_pretrained(MODEL).bfloat16().float().eval()
    linears = [name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)]
    weights = {f"{name}.weight": model.get_submodule(name).weight.bfloat16() for name in linears}
    texts = [
        " ".join(topics[name].split()) for name in ("objects", "naming", "truth", "exceptions")
    ]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(texts, return_tensors="pt", truncation=True, max_length=96).input_ids

    def output(replaced: Tensors) -> Tensors:
        model.load_state_dict(replaced, strict=False)
        return {"state": model(tokens).last_hidden_state}

    exact = output(weights)
    count = sum(weight.numel() for weight in weights.values())
    print("| format | bits | weights: fast | best | kitchen | output: fast | best | kitchen |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "encoder.safetensors"
        wp.save_safetensors(weights, source)
        for format in formats:
            fast, size = ours(source, format, "fast")
            best, _ = ours(source, format, "best")
            theirs = {name: kitchen.encode(weight, format)() for name, weight in weights.items()}
            errors = [relative_error(result, weights) for result in (fast, best, theirs)]
            errors += [relative_error(output(result), exact) for result in (fast, best, theirs)]
            cells = " | ".join(f"{error:.3%}" for error in errors)
            print(f"| {format} | {8 * size / count:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
