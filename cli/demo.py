"""A small but complete Flux of random weights, for trying the command without a download."""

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
    linears = {
        "img_in": (w, 64),
        "txt_in": (w, 768),
        "time_in.in_layer": (w, 256),
        "time_in.out_layer": (w, w),
        "vector_in.in_layer": (w, 768),
        "vector_in.out_layer": (w, w),
        "final_layer.adaLN_modulation.1": (2 * w, w),
        "final_layer.linear": (64, w),
    }
    norms = []
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        linears[f"{stream}_mod.lin"] = (6 * w, w)
        linears[f"{stream}_attn.qkv"] = (3 * w, w)
        linears[f"{stream}_attn.proj"] = (w, w)
        linears[f"{stream}_mlp.0"] = (4 * w, w)
        linears[f"{stream}_mlp.2"] = (w, 4 * w)
        norms.append(f"{stream}_attn.norm")
    for block in range(4):
        linears[f"single_blocks.{block}.linear1"] = (7 * w, w)
        linears[f"single_blocks.{block}.linear2"] = (w, 5 * w)
        linears[f"single_blocks.{block}.modulation.lin"] = (3 * w, w)
        norms.append(f"single_blocks.{block}.norm")
    shapes: dict[str, Shape] = {f"{name}.weight": shape for name, shape in linears.items()}
    shapes |= {f"{norm}.{side}_norm.scale": (128,) for norm in norms for side in ("query", "key")}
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
