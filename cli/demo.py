"""A small checkpoint with Flux's tensor names, for trying the command without a download."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..core.base.dtypes import Shape
from ..core.base.errors import WeightpressError
from ..core.containers.safetensors import write_tensors
from ..core.disk.tensors import BytesTensor

_WIDTH = 512


def _shapes() -> dict[str, Shape]:
    w = _WIDTH
    linears = {"img_in": (w, 64), "txt_in": (w, 768), "final_layer.linear": (64, w)}
    for block in range(4):
        linears[f"single_blocks.{block}.linear1"] = (7 * w, w)
        linears[f"single_blocks.{block}.linear2"] = (w, 5 * w)
        linears[f"single_blocks.{block}.modulation.lin"] = (3 * w, w)
    shapes: dict[str, Shape] = {f"{name}.weight": shape for name, shape in linears.items()}
    shapes["double_blocks.0.img_attn.norm.key_norm.scale"] = (128,)
    return shapes | {f"{name}.bias": shape[:1] for name, shape in linears.items()}


def write_demo_model(path: Path) -> Path:
    if path.exists():
        raise WeightpressError("it exists already.", "Change {output}.", path)
    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in _shapes().items():
        values = random.standard_normal(shape, np.float32) * np.float32(0.02)
        tensors[name] = BytesTensor("BF16", shape, (values.view("u4") >> 16).astype("u2").tobytes())
    write_tensors(tensors, path, {})
    return path
