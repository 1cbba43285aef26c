"""Inputs are written, and outputs read, by the safetensors library and torch, not by our code."""

import json
import re
import tempfile
from pathlib import Path

import gguf
import torch
from safetensors import safe_open
from safetensors.torch import load, save_file

import weightpress as wp
from weightpress.core.formats import FORMATS

FIXTURES = Path(__file__).parents[1] / "fixtures"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GGUF_FORMATS = ["q8_0", "q6_k", "q5_k", "q4_k", "q3_k", "q2_k", "q5_0", "q4_0"]
STOCK_FORMATS = [name for name in FORMATS if name not in GGUF_FORMATS]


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


def read_gguf(path):
    """Each tensor's type, and its values as the gguf package decodes them."""
    types, values = {}, {}
    for tensor in gguf.GGUFReader(path).tensors:
        types[tensor.name] = tensor.tensor_type.name
        is_integer = tensor.tensor_type.name[1:].isdecimal() and tensor.data.dtype.kind == "i"
        data = tensor.data if is_integer else gguf.dequantize(tensor.data, tensor.tensor_type)
        values[tensor.name] = torch.tensor(data.copy())
    return types, values


def gguf_fields(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: ([kind.name for kind in f.types], f.contents()) for key, f in fields}


def write_gguf(path, architecture, tensors, add_fields=lambda writer: None):
    """Written by the gguf package. A tensor is its values, or its values and its type's name."""
    writer = gguf.GGUFWriter(path, architecture)
    if architecture is None:
        writer.kv_data[0].clear()
    add_fields(writer)
    for name, given in tensors.items():
        values, kind = given if isinstance(given, tuple) else (given, "F32")
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(values.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def metadata_of(path):
    """The metadata, apart from the origin that every output has."""
    with safe_open(path, "numpy") as file:
        return {k: v for k, v in (file.metadata() or {}).items() if k != "weightpress_origin"}


def without_origin(path):
    """A file's bytes, apart from the hash of what it was made from."""
    return re.sub(rb"[0-9a-f]{32}:[0-9a-f]{32}", b"", Path(path).read_bytes(), count=1)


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
