"""Running one layer in each format through ComfyUI's own layers, to time it and to check it.

Importing this module imports ComfyUI.
"""

from __future__ import annotations

import logging
import math
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import comfy.model_management as management
import comfy.ops
import torch
from comfy.quant_ops import QUANT_ALGOS

from ...core.checkpoint import Checkpoint
from ...core.containers.base import Container, Loaded
from ...core.formats import FORMATS
from ...core.job import prepare
from ...core.loaders.comfyui import ComfyUI
from ...core.planning.convert import dequantize
from ...core.planning.request import quantize
from ...core.saving.options import SaveOptions
from ...core.torch_api.in_memory import run_in_memory
from ...core.torch_api.tensors import TorchTensor
from ...core.weights.plan import Plan
from ...core.weights.weights import Stored
from ...core.weights.workers import Progress
from .check_results import FormatResult

_LAYER = "blocks.0.layer"
_TOKENS_ON_GPU, _TOKENS_ON_CPU = 4096, 32
_COMPARED_TOKENS = 32
_LEAST_SECONDS = 0.1
_INPUT_ERRORS = {8: 0.06, 4: 0.3}
"""The most error that rounding the inputs to so many bits may add. A wrong kernel gives over 1."""


def check_formats(shape: tuple[int, int], progress: Progress) -> dict[str, FormatResult]:
    """The result of each format that this ComfyUI has, for a layer of this shape."""
    device = management.get_torch_device()
    dtype = torch.bfloat16 if management.should_use_bf16(device) else torch.float16
    if device.type == "cpu":
        dtype = torch.float32  # ComfyUI computes in that there.
    generator = torch.Generator().manual_seed(0)
    weight = (0.02 * torch.randn(shape, generator=generator)).bfloat16()
    tokens = _TOKENS_ON_CPU if device.type == "cpu" else _TOKENS_ON_GPU
    inputs = torch.randn((1, tokens, shape[1]), generator=generator).to(dtype)
    management.free_memory(16 * (weight.numel() + tokens * sum(shape)), device)
    on_device = inputs.to(device)
    plain = _layer({f"{_LAYER}.weight": weight}, shape, dtype, device)
    plain_seconds = _seconds(plain, on_device)
    names = [n for n, f in FORMATS.items() if (f.declaration or {}).get("format") in QUANT_ALGOS]
    results = {}
    for number, name in enumerate(names):
        progress(number, len(names))
        planned = quantize(_checkpoint(weight), name, preset="all", effort="fast", fp8_matmul=True)
        tensors = _tensors(planned)
        decoded = _tensors(dequantize(planned, "fp32"))[f"{_LAYER}.weight"]
        expected = inputs[0, :_COMPARED_TOKENS].float() @ decoded.T
        try:
            layer = _layer(tensors, shape, dtype, device)
            output = layer(on_device)[0, :_COMPARED_TOKENS].float().cpu()
            seconds = _seconds(layer, on_device)
        except management.OOM_EXCEPTION:
            raise  # That says nothing about the format.
        except Exception as error:  # A missing or broken kernel can raise anything.
            logging.warning("weightpress: %s failed its check.", name, exc_info=True)
            results[name] = FormatResult(None, f"it raises {type(error).__name__}")
            continue
        difference = float((output - expected).norm() / expected.norm())
        if difference <= _INPUT_ERRORS[FORMATS[name].input_bits] * (2 if "e5m2" in name else 1):
            results[name] = FormatResult(plain_seconds / seconds)
        else:
            wrong = f"{difference:.0%} wrong" if math.isfinite(difference) else "not finite"
            results[name] = FormatResult(None, f"its result is {wrong}")
    management.soft_empty_cache()
    return results


def _checkpoint(weight: torch.Tensor) -> Checkpoint:
    name = f"{_LAYER}.weight"
    stored = Stored.plain(name, TorchTensor("BF16", tuple(weight.shape), weight))
    source = Container("memory", Path("check"), (), loaded=Loaded(stored.nbytes, "checkpoints"))
    return Checkpoint(Plan(source, {name: stored}, {}))


def _tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The CPU does this, so that the check does not depend on what it checks."""
    return run_in_memory(prepare(checkpoint, SaveOptions(backend="numba"), ComfyUI())).tensors


def _layer(
    tensors: dict[str, torch.Tensor], shape: tuple[int, int], dtype: torch.dtype, device: Any
) -> Any:
    """The layer as ComfyUI's loader would build it for a quantized model."""
    config = SimpleNamespace(quant_config={"mixed_ops": True})
    operations = comfy.ops.pick_operations(dtype, dtype, load_device=device, model_config=config)
    layer = operations.Linear(shape[1], shape[0], bias=False, device=device, dtype=dtype)
    state = {name.removeprefix(f"{_LAYER}."): tensor for name, tensor in tensors.items()}
    layer.load_state_dict(state, strict=False)
    return layer


def _seconds(layer: Any, inputs: torch.Tensor) -> float:
    """The shortest time of a call. Reading one value of its result waits for the device."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _LEAST_SECONDS:
        started = time.perf_counter()
        layer(inputs)[0, 0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times)
