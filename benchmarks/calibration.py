"""Measure the gain from calibration and from a size budget, on held-out prompts.

    python benchmarks/calibration.py t5 smollm2 ctq

The weight of every linear layer but ``lm_head`` is rounded to BF16 and then quantized. Activations
are not quantized. The prompts are pages of the Python language reference: some are used to
calibrate, and others to measure the error.
"""

from __future__ import annotations

import argparse
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from speed import WEIGHTPRESS
from timing import measure
from transformers import AutoModelForCausalLM, AutoTokenizer, T5EncoderModel

import weightpress as wp
from weightpress.core.planning.recipes import Recipe

T5, SMOLLM2 = "google-t5/t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = ("objects", "naming", "truth", "exceptions", "sequence-types", "identifiers")
LENGTH, BATCH, BATCHES = 96, 8, 9
MEMORY = 70_000_000
"""The calibration's memory, so low that T5-base gets Flux's default block size and rank."""


class Subject:
    """A model under test, with its original weights and its output on the held-out prompts."""

    def __init__(self, name: str, folder: Path) -> None:
        kind = T5EncoderModel if name == T5 else AutoModelForCausalLM
        self.model = kind.from_pretrained(name).bfloat16().float().eval()
        self.tokenizer, self.folder = AutoTokenizer.from_pretrained(name), folder
        self.weights = {
            f"{key}.weight": part.weight.detach().bfloat16()
            for key, part in self.model.named_modules()
            if isinstance(part, torch.nn.Linear) and key != "lm_head"
        }
        self.source = folder / "source.safetensors"
        wp.save_safetensors(self.weights, self.source)
        self.held_out = self.tokens(HELD_OUT)
        self.exact = self.output()

    def tokens(self, names: Any) -> torch.Tensor:
        texts = [" ".join(topics[name].split()) for name in names]
        return self.tokenizer(
            texts, return_tensors="pt", truncation=True, max_length=LENGTH
        ).input_ids

    @torch.inference_mode()
    def output(self) -> torch.Tensor:
        return self.model(self.held_out)[0]

    def calibrate(self, memory: int, probes: int = 1) -> wp.Calibration:
        self.model.load_state_dict(self.weights, strict=False)
        pages = [" ".join(text.split()) for name, text in topics.items() if name not in HELD_OUT]
        held_out = [" ".join(topics[name].split())[:600] for name in HELD_OUT]
        pages = [page for page in pages if not any(text[50:150] in page for text in held_out)]
        texts = [
            page[start : start + 800] for page in pages for start in range(0, len(page) - 800, 800)
        ]
        texts = random.Random(0).sample(sorted(set(texts)), BATCH * BATCHES)
        tokens = self.tokenizer(texts, return_tensors="pt", truncation=True, max_length=LENGTH)
        recorder = wp.Recorder(self.model, memory=memory, probes=probes)
        started = time.time()
        for batch in tokens.input_ids.split(BATCH):
            with torch.inference_mode(), recorder.recording():
                self.model(batch, use_cache=False)
        calibration = recorder.snapshot()
        notes = [note.text() for note in calibration.notes]
        print(f"\n{calibration}, in {time.time() - started:.0f} s.", *notes, "\n")
        return calibration

    def quantized(self, format: str | None, **options: Any) -> torch.Tensor:
        """Quantize the weights with these options, and return the model's output."""
        options = options if "recipe" in options else options | {"preset": "all"}
        planned = wp.quantize(wp.load(self.source), format, target="any", **options)
        return self.output_from(
            wp.save(planned, self.folder / "q.safetensors", overwrite=True).output
        )

    def output_from(self, path: Path) -> torch.Tensor:
        """Load a quantized file's weights into the model, and return the model's output."""
        back = wp.save(
            wp.dequantize(wp.load(path), "fp32"), self.folder / "b.safetensors", overwrite=True
        )
        self.model.load_state_dict(wp.load_safetensors(back.output), strict=False)
        return self.output()

    def error(self, output: torch.Tensor) -> float:
        return float((output - self.exact).norm() / self.exact.norm())

    def perplexity(self, logits: torch.Tensor) -> float:
        pairs = logits[:, :-1].flatten(0, 1), self.held_out[:, 1:].flatten()
        return float(torch.nn.functional.cross_entropy(*pairs).exp())

    def random_mix(self, seed: int) -> Recipe:
        """Put a random half of the weights in NVFP4 and the rest in FP8, which gives 6.25 bits."""
        names = random.Random(seed).sample(list(self.weights), len(self.weights))
        room = sum(weight.numel() for weight in self.weights.values()) // 2
        layers = {}
        for name in names:
            if self.weights[name].numel() <= room:
                layers[name] = "fp8"
                room -= self.weights[name].numel()
            else:
                layers[name] = "nvfp4"
        return Recipe("keep", "fast", layers)


def t5(folder: Path, formats: list[str]) -> None:
    subject = Subject(T5, folder)
    calibration = subject.calibrate(MEMORY)
    print("| | plain | calibrated: `fast` | `best` | best / plain |\n|---|---|---|---|---|")
    for format in formats:
        cases = [{"effort": "fast"}, {"effort": "fast", "calibration": calibration}]
        cases.append({"calibration": calibration})
        errors = [subject.error(subject.quantized(format, **case)) for case in cases]
        cells = " | ".join(f"{error:.2%}" for error in errors)
        print(f"| {format} | {cells} | {errors[2] / errors[0]:.2f} |", flush=True)
    mixes = (subject.quantized(None, recipe=subject.random_mix(seed)) for seed in range(3))
    mix = sum(map(subject.error, mixes)) / 3
    print(f"\n| 6.25 bits | error | / random |\n|---|---|---|\n| at random | {mix:.2%} | 1 |")
    for label, format, used in (
        ("NVFP4 and FP8", "nvfp4", None),
        ("NVFP4 and FP8, calibrated", "nvfp4", calibration),
        ("any format", None, None),
        ("any format, calibrated", None, calibration),
    ):
        error = subject.error(subject.quantized(format, bits=6.25, calibration=used))
        print(f"| {label} | {error:.2%} | {error / mix:.2f} |", flush=True)


def smollm2(folder: Path, formats: list[str]) -> None:
    subject = Subject(SMOLLM2, folder)
    calibration = subject.calibrate(MEMORY)
    print(f"| perplexity ({subject.perplexity(subject.exact):.2f}) | plain | calibrated |")
    print("|---|---|---|")
    for format in formats:
        cases = {"effort": "fast"}, {"calibration": calibration}
        cells = (f"{subject.perplexity(subject.quantized(format, **case)):.2f}" for case in cases)
        print(f"| {format} | {' | '.join(cells)} |", flush=True)


def ctq(folder: Path, formats: list[str]) -> None:
    """Compare with convert-to-quant's learned rounding, on one block since it is slow on a CPU."""
    subject = Subject(T5, folder)
    statistics = folder / "calibration.safetensors"
    block = {name: weight for name, weight in subject.weights.items() if ".block.0." in name}
    calibration = subject.calibrate(MEMORY, probes=0)
    layers = {n: layer for n, layer in calibration.layers.items() if f"{n}.weight" in block}
    wp.Calibration(layers, calibration.runs).save(statistics)
    wp.save_safetensors(block, subject.source)
    output = folder / "out.safetensors"
    ours = [
        *WEIGHTPRESS,
        "quantize",
        subject.source,
        "--target",
        "any",
        "-o",
        output,
        "--overwrite",
    ]
    theirs = [shutil.which("ctq", path=Path(sys.executable).parent), "-i", subject.source]
    measure([*ours, "--calibration", statistics])  # Compile the kernels before anything is timed.
    print("| FP8, one block | output error | seconds |\n|---|---|---|")
    for label, command in {
        "plain": ours,
        "calibrated": [*ours, "--calibration", statistics],
        "convert-to-quant, learned": [*theirs, "-o", output, "--comfy_quant"],
    }.items():
        seconds = measure(command, output).seconds
        print(
            f"| {label} | {subject.error(subject.output_from(output)):.2%} | {seconds:.1f} |",
            flush=True,
        )


def main() -> None:
    parts = {"t5": t5, "smollm2": smollm2, "ctq": ctq}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--formats", nargs="*", default=["fp8", "int8-convrot", "nvfp4", "w4a8"])
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), options.formats)


if __name__ == "__main__":
    main()
