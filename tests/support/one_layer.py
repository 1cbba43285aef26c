"""Quantizing a model of one layer, and decoding it with comfy-kitchen."""

import importlib

import pytest
import torch
from helpers import declaration_of, write

import weightpress as wp

kitchen = pytest.importorskip("comfy_kitchen.backends.eager", reason="needs comfy-kitchen")
LAYER = "blocks.0.fc"
NAME = f"{LAYER}.weight"
ERRORS = {  # On Gaussian weights: the most at fast, and at best.
    "fp8": (0.027, 0.027),
    "fp8-e5m2": (0.054, 0.054),
    "int8": (0.008, 0.008),
    "int8-convrot": (0.008, 0.008),
    "mxfp8": (0.027, 0.027),
    "nvfp4": (0.096, 0.082),
    "w4a8": (0.076, 0.072),
    "w4a4": (0.14, 0.112),
    "w6a8": (0.022, 0.02),
    "w3a8": (0.157, 0.147),
    "w5a8": (0.043, 0.0395),
}


def quantized(tmp_path, weight, format, effort="fast", backend="numba"):
    source = wp.load(write(tmp_path / "in.safetensors", {NAME: weight}))
    planned = wp.quantize(source, format, effort=effort, preset="all")
    return wp.save(
        planned, tmp_path / f"{effort}_{backend}.safetensors", backend=backend, overwrite=True
    )


def skip_without_bits(bits):
    module = importlib.import_module("comfy_kitchen.backends.eager.w4a8_int8")
    if bits not in getattr(module, "_SUPPORTED_BITS", [4]):
        pytest.skip(f"this comfy-kitchen has no {bits}-bit format")


def kitchen_decodes(tensors):
    declared, f32 = declaration_of(tensors, LAYER), torch.float32
    codes, scale, size = (
        tensors[NAME],
        tensors.get(f"{NAME}_scale"),
        declared.get("convrot_groupsize"),
    )
    match declared["format"]:
        case "float8_e4m3fn" | "float8_e5m2":
            return kitchen.dequantize_per_tensor_fp8(codes, scale, f32)
        case "mxfp8":
            return kitchen.dequantize_mxfp8(codes, scale, f32)
        case "nvfp4":
            return kitchen.dequantize_nvfp4(codes, tensors[f"{NAME}_scale_2"], scale, f32)
        case "int8_tensorwise" if declared.get("convrot"):
            return kitchen.dequantize_int8_convrot_weight(codes, scale, size)
        case "int8_tensorwise":
            return kitchen.dequantize_int8_simple(codes, scale)
        case "convrot_w4a4":
            return kitchen.dequantize_convrot_w4a4_weight(codes, scale, size)
        case "w3a8_int8" | "w5a8_int8" | "w6a8_int8":
            skip_without_bits(int(declared["format"][1]))
    parts = (tensors.get(f"{NAME}_{role}") for role in ("s_rel", "s_channel", "codebook"))
    return kitchen.dequantize_w4a8_int8_weight(
        codes, *parts, convrot_groupsize=size, output_dtype=f32
    )
