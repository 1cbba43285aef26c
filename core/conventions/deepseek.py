"""DeepSeek's convention: ``L.weight_scale_inv`` holds one multiplier per block.

The block is 128x128 unless ``config.json`` says otherwise. Blocks at the edges are ragged, so its
size never follows from the shapes.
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
from ..model.encoded import unquantized
from ..model.weights import Inputs, Stored, Weight
from .claims import TensorClaims
from .fp4 import MXFP4, claim_mxfp4, unpacked_shape
from .scales import USUAL_BLOCK, claim_scaled
from .writer import Convention, Entry

SUFFIX = "_scale_inv"
_BLOCKS = Scaled("F8_E4M3", USUAL_BLOCK)


def read(claims: TensorClaims) -> None:
    declared, scales = declared_block(claims), _scales(claims)
    for name, scale_name in scales:
        with claims.attempt():
            single = math.prod(claims.tensors[scale_name].shape) == 1
            block = declared or (None if single else USUAL_BLOCK)
            layer = name.removesuffix("weight")
            scale = claims.take_input_scale(f"{layer}input_scale")
            scale = claims.take_input_scale(f"{layer}qscale_act") or scale
            scale = claims.take_input_scale(f"{layer}activation_scale") or scale
            if not _claim_mxfp4(claims, name, scale_name):
                claim_scaled(claims, name, scale_name, Inputs(scale), block)


def check_complete(claims: TensorClaims) -> None:
    """In such a model every FP8 matrix has a scale, of this convention or of another."""
    if "deepseek" in claims.conventions.values() or declared_block(claims):
        for name, tensor in claims.tensors.items():
            if tensor.dtype in FP8_VALUES and len(tensor.shape) >= 2:
                claims.lacks_scale(name, f"it is FP8, but its scale, {name}{SUFFIX}, is missing.")


def _scales(claims: TensorClaims) -> list[tuple[str, str]]:
    """Each weight and its scale. Mistral spells that ``qscale_weight`` and V4 ``scale``."""
    pairs = claims.ending(SUFFIX)
    pairs += [(f"{layer}.weight", name) for layer, name in claims.ending(".qscale_weight")]
    for layer, name in claims.ending(".scale"):  # Norms have one too, but no weight of codes.
        weight = claims.tensors.get(f"{layer}.weight")
        if weight and weight.dtype in (*CODE_VALUES, "U8", "F4") and len(weight.shape) >= 2:
            pairs.append((f"{layer}.weight", name))
    return pairs


def _claim_mxfp4(claims: TensorClaims, name: str, scale_name: str) -> bool:
    """V4's experts are MXFP4 under the same names."""
    weight = claims.tensors.get(name)
    if not (weight and scale_name.endswith(".scale") and weight.dtype in ("I8", "U8", "F4")):
        return False
    if claims.tensors[scale_name].dtype not in ("F8_E8M0", "U8"):
        return False
    shape = unpacked_shape(claims, name, weight, MXFP4.group)
    claim_mxfp4(claims, name, shape, claims.take(name, name), claims.take(scale_name, name))
    return True


def declared_block(claims: TensorClaims) -> Block | None:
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

    def carried(self, weight: Weight) -> Weight:
        """A stored layer with one scale repeats that scale in each block."""
        if isinstance(weight.format, Plain) and weight.format.dtype in FP8_VALUES:
            return unquantized(weight, "bf16")  # Readers take FP8 with no scale for damage.
        has_one_scale = weight.format == FORMATS["fp8"] and len(weight.shape) == 2
        if not (has_one_scale and isinstance(weight, Stored)):
            return weight
        scale, grid = weight.tensors["weight_scale"], grid_shape(weight.shape, USUAL_BLOCK)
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
