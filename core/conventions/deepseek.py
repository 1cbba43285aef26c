"""DeepSeek's convention: ``L.weight_scale_inv`` holds one multiplier per block.

The block size is 128x128 unless ``config.json`` gives another. It cannot be derived from the
tensors' shapes, because the blocks at the edges may be smaller.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels.numbers import Block, grid_shape
from ..base.dtypes import CODE_VALUES, FP8_VALUES
from ..base.errors import WeightpressError
from ..base.text import brief
from ..disk.tensors import MappedTensor
from ..formats import FORMATS
from ..formats.base import Format
from ..formats.plain import Plain
from ..formats.scaled import Scaled
from ..weights.encoded import unquantized
from ..weights.weights import Inputs, Stored, Weight
from .claims import TensorClaims
from .fp4 import MXFP4, claim_mxfp4, unpacked_shape
from .scales import USUAL_BLOCK, claim_scaled
from .writer import Convention, Entry

SUFFIX = "_scale_inv"
_BLOCKS = Scaled("F8_E4M3", USUAL_BLOCK)


def read(claims: TensorClaims) -> None:
    declared = declared_block(claims)
    for name, scale_name in _scales(claims):
        with claims.attempt():
            single = math.prod(claims.tensors[scale_name].shape) == 1
            block = declared or (None if single else USUAL_BLOCK)
            layer = name.removesuffix("weight")
            input_scale = claims.take_input_scale(f"{layer}input_scale")
            input_scale = claims.take_input_scale(f"{layer}qscale_act") or input_scale
            input_scale = claims.take_input_scale(f"{layer}activation_scale") or input_scale
            if not _claim_mxfp4(claims, name, scale_name):
                claim_scaled(claims, name, scale_name, Inputs(input_scale), block)


def check_complete(claims: TensorClaims) -> None:
    """In a DeepSeek-style model, record each FP8 matrix that no reader found a scale for."""
    if "deepseek" in claims.conventions.values() or declared_block(claims):
        for name, tensor in claims.tensors.items():
            if tensor.dtype in FP8_VALUES and len(tensor.shape) >= 2:
                claims.lacks_scale(name, f"it is FP8, but its scale, {name}{SUFFIX}, is missing.")


def _scales(claims: TensorClaims) -> list[tuple[str, str]]:
    """List (weight, scale) names. Mistral calls the scale ``qscale_weight``, and V4 ``scale``."""
    pairs = claims.ending(SUFFIX)
    pairs += [(f"{layer}.weight", name) for layer, name in claims.ending(".qscale_weight")]
    for layer, name in claims.ending(".scale"):  # Norms use this name too, so check the weight.
        weight = claims.tensors.get(f"{layer}.weight")
        if weight and weight.dtype in (*CODE_VALUES, "U8", "F4") and len(weight.shape) >= 2:
            pairs.append((f"{layer}.weight", name))
    return pairs


def _claim_mxfp4(claims: TensorClaims, name: str, scale_name: str) -> bool:
    """Claim the layer and return True if it is MXFP4, as the experts of DeepSeek V4 are."""
    weight = claims.tensors.get(name)
    if not (weight and scale_name.endswith(".scale") and weight.dtype in ("I8", "U8", "F4")):
        return False
    if claims.tensors[scale_name].dtype not in ("F8_E8M0", "U8"):
        return False
    shape = unpacked_shape(claims, name, weight, MXFP4.group)
    claim_mxfp4(claims, name, shape, claims.take(name, name), claims.take(scale_name, name))
    return True


def declared_block(claims: TensorClaims) -> Block | None:
    """Return the config's ``weight_block_size``, or None if it has none."""
    size = claims.quantization_config.get("weight_block_size")
    if size is None:
        return None
    sides = size if isinstance(size, list) else []
    if len(sides) != 2 or not all(type(side) is int and 0 < side < 2**31 for side in sides):
        cause = f"weight_block_size in config.json is {brief(size)}, not two positive numbers."
        raise WeightpressError(cause, "Correct it.", claims.container.path)
    return sides[0], sides[1]


class Deepseek(Convention):
    name = "deepseek"
    for_comfyui = False
    takes_bare_parameters = True
    what_it_holds = "E4M3 in blocks of 128x128"

    def holds(self, format: Format) -> bool:
        return format == _BLOCKS

    def variant(self, format: Format) -> Format:
        return _BLOCKS if format == FORMATS["fp8"] else format

    def losslessly_converted(self, weight: Weight) -> Weight:
        """Repeat a stored FP8 layer's one scale in every block. Cast unscaled FP8 to BF16."""
        if isinstance(weight.format, Plain) and weight.format.dtype in FP8_VALUES:
            # Readers of this convention would report FP8 with no scale as a missing scale.
            return unquantized(weight, "bf16")
        has_one_scale = weight.format == FORMATS["fp8"] and len(weight.shape) == 2
        if not (has_one_scale and isinstance(weight, Stored)):
            return weight
        scale = weight.tensors["weight_scale"]
        grid = grid_shape(weight.shape, USUAL_BLOCK)
        count = math.prod(grid)
        blocks = MappedTensor("F32", grid, scale, (4, 4 * count), lambda one: np.tile(one, count))
        return replace(weight, format=_BLOCKS, tensors={**weight.tensors, "weight_scale": blocks})

    def entry(self, name: str, layer: Weight) -> Entry:
        return Entry(name, layer, {"weight": name, "weight_scale": name + SUFFIX})

    def config(self, weights: Mapping[str, Weight]) -> dict[str, Any]:
        layers = {n.removesuffix(".weight") for n, w in weights.items() if w.format.quantized}
        matrices = {
            name.removesuffix(".weight")
            for name, weight in weights.items()
            if name.endswith(".weight") and len(weight.shape) == 2
        }
        described = {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": list(USUAL_BLOCK),
            "modules_to_not_convert": sorted({*matrices, "lm_head"} - layers),
        }
        return {"quantization_config": described} if layers else {}
