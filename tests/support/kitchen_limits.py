"""Prints, as JSON, why comfy-kitchen's CUDA backend would not take each layer of a file.

    python kitchen_limits.py FILE

It needs no GPU. The constraints that the backend declares are checked by the library's own code.
The others are raised by its compiled kernels, so each is applied only if its message is in there.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
from comfy_kitchen.backends import cuda
from comfy_kitchen.constraints import validate_function_call
from safetensors.torch import load_file

GROUPED = {"w3a8_int8": 3, "asym_w4a8_int8": 4, "w5a8_int8": 5, "w6a8_int8": 6}
KERNEL_RULES = {
    "convrot fused kernel only supports group_size 256": (
        GROUPED,
        lambda rows, columns, options: options["convrot_groupsize"] == 256,
    ),
    "dimensions multiple of 4": (
        ("int8_tensorwise", "convrot_w4a4", *GROUPED),
        lambda rows, columns, options: not rows % 4 and not columns % 4,
    ),
    "INT4 linear requires K divisible by 64": (
        ("convrot_w4a4",),
        lambda rows, columns, options: not columns % 64,
    ),
    "must be divisible by 16 for FP4 block dequantization": (
        ("nvfp4",),
        lambda rows, columns, options: not rows % 16 and not columns % 16,
    ),
    "must be divisible by 32 for MXFP8 block quantization": (
        ("mxfp8",),
        lambda rows, columns, options: not rows % 32 and not columns % 32,
    ),
}
BITS = {"nvfp4": 4, "convrot_w4a4": 4, **GROUPED}


def calls(format, parts):
    """The functions that ComfyUI calls for such a layer, with the arguments that it supplies."""
    weight, scale = parts["weight"], parts.get("weight_scale")
    match format:
        case "float8_e4m3fn" | "float8_e5m2":
            return {"dequantize_per_tensor_fp8": {"x": weight, "scale": scale}}
        case "mxfp8":
            return {"quantize_mxfp8": {"x": weight.float()}}
        case "nvfp4":
            layer = parts["weight_scale_2"]
            return {
                "scaled_mm_nvfp4": {"b": weight, "block_scale_b": scale, "tensor_scale_b": layer},
                "dequantize_nvfp4": {"qx": weight, "block_scales": scale},
            }
        case "int8_tensorwise":
            return {
                "int8_linear": {"weight": weight, "weight_scale": scale},
                "dequantize_int8_convrot_weight": {"q": weight, "scale": scale},
            }
        case "convrot_w4a4":
            return {
                "convrot_w4a4_linear": {"qweight": weight, "wscales": scale},
                "dequantize_convrot_w4a4_weight": {"qdata": weight, "scales": scale},
            }
    scales = {role: parts.get(f"weight_{role}") for role in ("s_rel", "s_channel", "codebook")}
    arguments = {"qdata": weight, **scales}
    return {"w4a8_int8_linear": arguments, "dequantize_w4a8_int8_weight": arguments}


def objections(path):
    cuda._CUBLASLT_AVAILABLE = True
    declared, tensors = cuda._build_constraints(), load_file(path)
    (library,) = Path(cuda.__file__).parent.glob("_C.*")
    compiled = library.read_bytes()
    rules = {text: rule for text, rule in KERNEL_RULES.items() if text.encode() in compiled}
    found = {}
    for layer in (name[:-12] for name in tensors if name.endswith(".comfy_quant")):
        parts = {n[len(layer) + 1 :]: t for n, t in tensors.items() if n.startswith(f"{layer}.")}
        options = json.loads(parts["comfy_quant"].numpy().tobytes())
        format, (rows, stored) = options["format"], parts["weight"].shape
        found[layer] = [
            text
            for text, (formats, holds) in rules.items()
            if format in formats and not holds(rows, stored * 8 // BITS.get(format, 8), options)
        ]
        for function, arguments in calls(format, parts).items():
            on_cpu = replace(declared[function], default_devices=frozenset({"cpu"}))
            arguments = arguments | {"out_dtype": torch.bfloat16}
            if not (result := validate_function_call(on_cpu, arguments, (12, 0))).success:
                found[layer].append(f"{function}: {result.failure_reason}")
    return {"rules": len(rules), "layers": found}


if __name__ == "__main__":
    print(json.dumps(objections(sys.argv[1])))
