"""Measure calibration on Flux-shaped models with random weights, in ComfyUI's own sampler.

    python benchmarks/calibration_flux.py COMFYUI_ROOT --width 512 --depth 2 --errors

Run it with ComfyUI's Python. ``--width 3072 --depth 19`` gives the size of Flux itself. It prints
the time and memory that recording and probing take. With ``--errors`` it also prints the error of
the sampled latent, on prompts that the calibration did not see.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

import weightpress as wp

STEPS, PROMPTS = 8, 6


def make_flux(path: Path, width: int, depth: int) -> None:
    import comfy.model_detection

    shapes = {"img_in.weight": (width, 64), "txt_in.weight": (width, 768)}
    shapes["vector_in.in_layer.weight"] = width, 768
    for block in range(depth):
        shapes[f"double_blocks.{block}.img_attn.norm.key_norm.scale"] = (128,)
    for block in range(2 * depth):
        shapes[f"single_blocks.{block}.linear1.weight"] = 7 * width, width
    probes = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    config = comfy.model_detection.model_config_from_unet(probes, "")
    config.set_inference_dtype(torch.bfloat16, None)
    model = config.get_model(probes, "", device="meta").diffusion_model
    tensors = {}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        deviation = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.02
        mean = 1 if "_norm" in name else 0
        values = torch.randn(tensor.shape, device=device) * deviation + mean
        tensors[name.replace("_norm.weight", "_norm.scale")] = values.bfloat16()
    wp.save_safetensors(tensors, path)


def sample(model: Any, seed: int, side: int) -> torch.Tensor:
    import comfy.sample

    random = torch.Generator().manual_seed(seed)
    text = torch.randn(1, 2 * side, 768, generator=random)
    prompt = [[text, {"pooled_output": torch.randn(1, 768, generator=random)}]]
    noise = torch.randn(1, 16, side, side, generator=random)
    arguments = STEPS, 1.0, "euler", "simple", prompt, prompt, torch.zeros_like(noise)
    return comfy.sample.sample(model, noise, *arguments, disable_pbar=True, seed=seed)


def watched(run: Callable[[], object]) -> str:
    """Call ``run``, and return table cells with its seconds, its peak RAM and its peak VRAM."""
    process = psutil.Process()
    done = threading.Event()
    memory_samples = [0]

    def watch() -> None:
        while not done.wait(0.02):
            memory_samples.append(process.memory_info().rss)

    gpu = torch.cuda.is_available()
    thread = threading.Thread(target=watch)
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    thread.start()
    started = time.perf_counter()
    try:
        run()
    finally:
        done.set()
    vram = torch.cuda.max_memory_allocated() if gpu else 0
    return (
        f"{time.perf_counter() - started:.1f} | {max(memory_samples) / 1e6:.0f} | {vram / 1e6:.0f}"
    )


@torch.inference_mode()
def run(options: argparse.Namespace, source: Path) -> None:
    import comfy.sd

    nodes = {name: node() for name, node in wp.NODE_CLASS_MAPPINGS.items()}
    make_flux(source, options.width, options.depth)
    model = comfy.sd.load_diffusion_model(str(source))
    side = options.side
    sample(model, 0, side)
    print(f"{source.stat().st_size / 2e6:.0f} million weights, {STEPS} steps\n")
    print("| | seconds | peak MB | VRAM MB |\n|---|---|---|---|")
    print(f"| sampling | {watched(lambda: sample(model, 0, side))} |", flush=True)
    for probes in (0, 2):
        recording = nodes["WeightpressCalibrate"].run(1.0, probes, model)[0]
        cost = watched(lambda recording=recording: sample(recording, 0, side))
        print(f"| recording, {probes} probes | {cost} |", flush=True)
    if options.errors:
        for seed in range(1, PROMPTS):
            sample(recording, seed, side)
    snapshots = []
    cost = watched(
        lambda: snapshots.append(nodes["WeightpressSnapshot"].run(False, recording, latent=0))
    )
    print(f"| snapshot | {cost} |\n\n{snapshots[0]['ui']['text'][0]}\n", flush=True)
    if options.errors:
        errors(source, model, snapshots[0]["result"][0], side)


def errors(source: Path, model: Any, calibration: wp.Calibration, side: int) -> None:
    def latents(model: Any) -> torch.Tensor:
        return torch.cat([sample(model, seed, side) for seed in (100, 101)])

    exact = latents(model)
    load = wp.NODE_CLASS_MAPPINGS["WeightpressToModel"]().run
    print("| | plain | calibrated |\n|---|---|---|")
    for label, options in {"fp8": {}, "nvfp4": {"format": "nvfp4"}, "7 bits": {"bits": 7}}.items():
        cells = []
        for case in ({"effort": "fast"}, {"calibration": calibration}):
            planned = wp.dequantize(wp.quantize(wp.load(source), **options, **case), "fp32")
            cells.append(
                f"{(latents(load(planned)['result'][0]) - exact).norm() / exact.norm():.2%}"
            )
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comfyui")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--depth", type=int, default=2, help="double blocks; twice as many single")
    parser.add_argument("--side", type=int, default=32, help="of the latent; 128 is 1024 pixels")
    parser.add_argument("--errors", action="store_true")
    options = parser.parse_args()
    sys.path.insert(0, os.path.abspath(options.comfyui))
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        run(options, Path(folder) / "flux.safetensors")


if __name__ == "__main__":
    main()
