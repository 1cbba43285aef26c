"""comfy-kitchen's own CPU encoder and decoder for each of our formats."""

from __future__ import annotations

from collections.abc import Callable

import torch
from comfy_kitchen.backends import eager

F32 = torch.float32
Decode = Callable[[], torch.Tensor]


def encode(weight: torch.Tensor, format: str) -> Decode:
    """Encode the weight, and return a function that decodes the result."""
    if format.startswith("fp8"):
        dtype = torch.float8_e4m3fn if format == "fp8" else torch.float8_e5m2
        scale = weight.abs().max().float() / torch.finfo(dtype).max
        codes = eager.quantize_per_tensor_fp8(weight, scale, dtype)
        return lambda: eager.dequantize_per_tensor_fp8(codes, scale, F32)
    if format == "nvfp4":
        scale = weight.abs().max().float() / 2688
        codes, blocks = eager.quantize_nvfp4(weight, scale)
        return lambda: eager.dequantize_nvfp4(codes, scale, blocks, F32)
    if format == "mxfp8":
        parts = eager.quantize_mxfp8(weight)
        return lambda: eager.dequantize_mxfp8(*parts, F32)
    if format == "int8":
        parts = eager.quantize_int8_rowwise(weight)
        return lambda: eager.dequantize_int8_simple(*parts)
    if format == "int8-convrot":
        parts = eager.quantize_int8_convrot_weight(weight, 256)
        return lambda: eager.dequantize_int8_convrot_weight(*parts, 256)
    if format == "w4a4":
        parts = eager.quantize_convrot_w4a4_weight(weight)
        return lambda: eager.dequantize_convrot_w4a4_weight(*parts)
    *parts, _, codebook = eager.quantize_w4a8_int8_weight(weight, bits=int(format[1]))
    return lambda: eager.dequantize_w4a8_int8_weight(*parts, codebook, output_dtype=F32)
