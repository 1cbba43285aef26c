"""Finding the linear layers of a torch module, and reading their weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...kernels.numbers import Array

_FINGERPRINT = 256


def linear_layers(module: Module) -> dict[str, Any]:
    """This checks attributes, because ComfyUI's quantized layers are not ``torch.nn.Linear``."""
    return {
        name: part
        for name, part in module.named_modules()
        if hasattr(part, "in_features") and isinstance(getattr(part, "weight", None), Tensor)
    }


def weight_of(layer: Any) -> Tensor:
    """The values that the layer multiplies by, even if ComfyUI holds them quantized."""
    weight: Tensor = layer.weight.detach()
    if hasattr(layer, "convert_weight"):
        weight = layer.convert_weight(weight)
    if weight.element_size() == 1:
        weight = weight.bfloat16()
    if (columns := getattr(layer, "pre_quant_scale", None)) is not None:
        weight = weight * columns.to(weight)
    return weight


def fingerprint_of(weight: Tensor) -> Array:
    """The start of the weight's first row, by which the model can be recognized later."""
    return weight[0, :_FINGERPRINT].to("cpu", torch.float32, copy=True).numpy()
