"""Finding the linear layers of a torch module, and reading their weights."""

from __future__ import annotations

import copy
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
    """The values that the layer multiplies by, even if ComfyUI decodes or patches them first."""
    weight: Tensor = layer.weight.detach()
    if hasattr(layer, "convert_weight"):
        weight = layer.convert_weight(weight)
    if weight.element_size() == 1:
        weight = weight.bfloat16()
    for patch in _deferred_patches(layer):
        weight = patch(weight.to(torch.float32, copy=True))
    if (columns := getattr(layer, "pre_quant_scale", None)) is not None:
        weight = weight * columns.to(weight)
    return weight


def _deferred_patches(layer: Any) -> list[Any]:
    """The LoRAs that ComfyUI applies on each call, under dynamic VRAM or to an offloaded layer."""
    functions: list[Any] = [
        getattr(layer, "weight_lowvram_function", None),
        *getattr(layer, "weight_function", ()),
    ]
    patches = [copy.copy(one) for one in functions if getattr(one, "is_lowvram_patch", False)]
    for patch in patches:
        # The prepared tensors lie in a GPU buffer that ComfyUI may still be filling.
        patch.prepared_patches = None
    return patches


def fingerprint_of(weight: Tensor) -> Array:
    """The start of the weight's first row, by which the model can be recognized later."""
    return weight[0, :_FINGERPRINT].to("cpu", torch.float32, copy=True).numpy()
