"""Measure the error of our GGUF types beside llama.cpp's.

    python benchmarks/gguf_error.py path/to/libggml-base.so weights t5 vit dinov2 smollm2

``weights`` gives each type's error in Gaussian values and in the weights of T5-base. A model's name
gives the error of its output in Q4_K. Both programs give each layer the same type, and llama.cpp's
importance matrix comes from the inputs of our calibration.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import gguf
import torch
from llama_cpp import LlamaCpp
from quality import percentages
from subjects import MODELS, Subject
from weight_error import Tensors, relative_error

import weightpress as wp
from weightpress.core.formats import FORMATS, is_gguf
from weightpress.core.planning.recipes import Recipe

EVERY_LAYER = {"preset": "all", "target": "any"}


def ours(source: Path, format: str, effort: str) -> Tensors:
    """Write a GGUF file, and decode it with the gguf package."""
    planned = wp.quantize(wp.load(source), format, effort=effort, **EVERY_LAYER)
    path = wp.save(planned, source.with_suffix(".gguf"), overwrite=True).output
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def weight_table(peer: LlamaCpp, title: str, weights: Tensors, source: Path) -> None:
    wp.save_safetensors(weights, source)
    print(f"\n| {title}, % | llama.cpp | default | best |\n|---|---|---|---|")
    for format in filter(is_gguf, FORMATS):
        theirs = {
            name: torch.tensor(peer.rounded(weight.float().numpy(), format))
            for name, weight in weights.items()
        }
        results = theirs, ours(source, format, "auto"), ours(source, format, "best")
        cells = (f"{100 * relative_error(result, weights):.3f}" for result in results)
        print(f"| {format} | {' | '.join(cells)} |", flush=True)


def importance_of(subject: Subject, runs: list[torch.Tensor]) -> Tensors:
    """The mean square of each column's input, which is what llama-imatrix records."""
    means = defaultdict(list)

    def record(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        means[layer].append(inputs[0].flatten(0, -2).square().mean(0))

    layers = {
        name: subject.model.get_submodule(name[: -len(".weight")]) for name in subject.weights
    }
    hooks = [layer.register_forward_pre_hook(record) for layer in layers.values()]
    with torch.inference_mode():
        for batch in runs:
            subject.model(batch)
    for hook in hooks:
        hook.remove()
    return {name: torch.stack(means[layer]).mean(0) for name, layer in layers.items()}


def output_row(peer: LlamaCpp, name: str, sets: int, source: Path) -> None:
    subject = Subject(name)
    wp.save_safetensors(subject.weights, source)
    tests = subject.test_inputs()
    plain = wp.quantize(wp.load(source), "q4_k", **EVERY_LAYER)
    types = {t.name: t.format.split()[-1] for t in wp.save(plain, dry_run=True).tensors}

    def error(candidate: wp.Checkpoint | Path) -> float:
        return wp.measure(subject.model, tests, candidate).candidates[0].error

    def their_error(importance: Tensors) -> float:
        rounded = {}
        for key, weight in subject.weights.items():
            columns = importance[key].numpy() if importance else None
            rounded[key] = torch.tensor(peer.rounded(weight.float().numpy(), types[key], columns))
        wp.save_safetensors(rounded, path := source.with_name("theirs.safetensors"))
        return error(path)

    # A recipe protects no layer, so the calibrated file is no larger than llama.cpp's.
    same_types = Recipe("keep", layers={name: kind.lower() for name, kind in types.items()})
    with_importance, calibrated = [], []
    for runs in map(subject.calibration_runs, range(1, sets + 1)):
        with_importance.append(their_error(importance_of(subject, runs)))
        options = {"calibration": subject.calibrate(runs), "recipe": same_types, "target": "any"}
        calibrated.append(error(wp.quantize(wp.load(source), **options)))
    cells = [their_error({})], with_importance, [error(plain)], calibrated
    print(f"| {name} | {' | '.join(map(percentages, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", help="llama.cpp's libggml-base")
    parser.add_argument("subjects", nargs="+", choices=["weights", *MODELS])
    parser.add_argument("--sets", type=int, default=3, help="the number of calibration sets")
    options = parser.parse_args()
    peer = LlamaCpp(options.library)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "source.safetensors"
        if "weights" in options.subjects:
            values = torch.randn(2048, 4096, generator=torch.Generator().manual_seed(0)) * 0.02
            weight_table(peer, "Gaussian", {"layer.weight": values.bfloat16()}, source)
            weight_table(peer, "T5-base", Subject("t5").weights, source)
        print("\n| Q4_K, % | llama.cpp | with importance | ours | calibrated |")
        print("|---" * 5 + "|")
        for name in options.subjects:
            if name in MODELS:
                output_row(peer, name, options.sets, source)


if __name__ == "__main__":
    main()
