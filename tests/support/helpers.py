"""Inputs are written, and outputs read, by the safetensors library and torch, not by our code."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load, save_file

import weightpress as wp

FIXTURES = Path(__file__).parents[1] / "fixtures"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def noise(*shape, seed=0, dtype=torch.bfloat16):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).to(dtype)


def block_model(prefix="", dtype=torch.bfloat16):
    shapes = {
        "img_in.weight": (256, 256),
        "blocks.0.attn.weight": (256, 256),
        "blocks.0.attn.bias": (256,),
        "blocks.0.norm.weight": (256,),
        "blocks.1.attn.weight": (256, 256),
        "blocks.1.mlp.weight": (272, 320),
    }
    return {
        prefix + name: noise(*shape, seed=seed, dtype=dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def write(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata
    )
    return path


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def read(path):
    return load(Path(path).read_bytes())


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def declare(**declaration):
    return torch.tensor(list(json.dumps(declaration).encode()), dtype=torch.uint8)


def declaration_of(tensors, layer):
    return json.loads(bytes(tensors[f"{layer}.comfy_quant"].tolist()))


def converted(checkpoint, **options):
    with tempfile.TemporaryDirectory() as folder:
        return read(wp.save(checkpoint, Path(folder) / "out.safetensors", **options).output)


def decoded(path, dtype="fp32", backend="numba", **options):
    return converted(wp.dequantize(wp.load(path, **options), dtype), backend=backend)


def relative_error(result, reference):
    return ((result.double() - reference.double()).norm() / reference.double().norm()).item()


def scaled(weight, dtype=E4M3):
    """The plain recipe: codes and their scale."""
    scale = weight.float().abs().max() / torch.finfo(dtype).max
    return (weight.float() / scale).to(dtype), scale


def spread(scales, shape, block):
    rows = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return rows[..., : shape[-2], : shape[-1]]


def clip_l():
    width, tensors = 768, {}
    layers = {f"self_attn.{letter}_proj": (width, width) for letter in ("q", "k", "v", "out")}
    layers |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    layers |= {"layer_norm1": (width,), "layer_norm2": (width,)}
    layers = {f"encoder.layers.{n}.{k}": v for n in range(12) for k, v in layers.items()}
    values = {shape: noise(*shape) + (len(shape) == 1) for shape in set(layers.values())}
    for name, shape in (layers | {"final_layer_norm": (width,)}).items():
        tensors[f"text_model.{name}.weight"] = values[shape].half()
        tensors[f"text_model.{name}.bias"] = noise(shape[0]).half()
    for name, rows in {"token": 49408, "position": 77}.items():
        tensors[f"text_model.embeddings.{name}_embedding.weight"] = noise(rows, width).half()
    return tensors
