"""DeepSeek's convention: ``L.weight_scale_inv`` holds one multiplier per block.

The block is 128x128 unless ``config.json`` says otherwise. Blocks at the edges are ragged, so its
size never follows from the shapes.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels.numbers import Block, grid_shape
from ..dtypes import CODE_VALUES, FP8_VALUES
from ..formats import FORMATS
from ..formats.plain import Plain
from ..formats.scaled import Scaled
from ..messages import WeightpressError, brief
from ..tensors import MappedTensor
from ..weights import Inputs, Stored, Weight, unquantized
from .evidence import Evidence
from .fp4 import MXFP4, claim_mxfp4, unpacked_shape
from .scales import USUAL_BLOCK, claim_scaled
from .writer import Entry, Writer

SUFFIX = "_scale_inv"
_BLOCKS = Scaled("F8_E4M3", USUAL_BLOCK)


def read(found: Evidence) -> None:
    declared, scales = declared_block(found), _scales(found)
    for name, scale_name in scales:
        with found.attempt():
            single = math.prod(found.tensors[scale_name].shape) == 1
            block = declared or (None if single else USUAL_BLOCK)
            layer = name.removesuffix("weight")
            scale = found.take_input_scale(f"{layer}input_scale")
            scale = found.take_input_scale(f"{layer}qscale_act") or scale
            scale = found.take_input_scale(f"{layer}activation_scale") or scale
            if not _claim_mxfp4(found, name, scale_name):
                claim_scaled(found, name, scale_name, Inputs(scale), block)


def check_complete(found: Evidence) -> None:
    """In such a model every FP8 matrix has a scale, of this convention or of another."""
    if "deepseek" in found.conventions.values() or declared_block(found):
        for name, tensor in found.tensors.items():
            if tensor.dtype in FP8_VALUES and len(tensor.shape) >= 2:
                found.lacks_scale(name, f"it is FP8, but its scale, {name}{SUFFIX}, is missing.")


def _scales(found: Evidence) -> list[tuple[str, str]]:
    """Each weight and its scale. Mistral spells that ``qscale_weight`` and V4 ``scale``."""
    pairs = found.ending(SUFFIX)
    pairs += [(f"{layer}.weight", name) for layer, name in found.ending(".qscale_weight")]
    for layer, name in found.ending(".scale"):  # Norms have one too, but no weight of codes.
        weight = found.tensors.get(f"{layer}.weight")
        if weight and weight.dtype in (*CODE_VALUES, "U8", "F4") and len(weight.shape) >= 2:
            pairs.append((f"{layer}.weight", name))
    return pairs


def _claim_mxfp4(found: Evidence, name: str, scale_name: str) -> bool:
    """V4's experts are MXFP4 under the same names."""
    weight = found.tensors.get(name)
    if not (weight and scale_name.endswith(".scale") and weight.dtype in ("I8", "U8", "F4")):
        return False
    if found.tensors[scale_name].dtype not in ("F8_E8M0", "U8"):
        return False
    shape = unpacked_shape(found, name, weight, MXFP4.group)
    claim_mxfp4(found, name, shape, found.take(name, name), found.take(scale_name, name))
    return True


def declared_block(found: Evidence) -> Block | None:
    size = found.quantization_config.get("weight_block_size")
    if size is None:
        return None
    sides = size if isinstance(size, list) else []
    if len(sides) != 2 or not all(type(side) is int and 0 < side < 2**31 for side in sides):
        cause = f"weight_block_size in config.json is {brief(size)}, not two positive numbers."
        raise WeightpressError(cause, "Correct it.", found.container.path)
    return sides[0], sides[1]


class DeepseekWriter(Writer):
    name = "deepseek"
    for_comfyui = False
    takes_bare_parameters = True

    def adapted(self, name: str, weight: Weight) -> Weight:
        """A planned layer gets a scale per block; a stored one repeats its scale in each."""
        if isinstance(weight.format, Plain) and weight.format.dtype in FP8_VALUES:
            return unquantized(weight, "bf16")  # Readers take FP8 with no scale for damage.
        if weight.format != FORMATS["fp8"] or len(weight.shape) != 2:
            return weight
        if not isinstance(weight, Stored):
            return replace(weight, format=_BLOCKS)
        scale, grid = weight.tensors["weight_scale"], grid_shape(weight.shape, USUAL_BLOCK)
        count = math.prod(grid)
        blocks = MappedTensor("F32", grid, scale, (4, 4 * count), lambda one: np.tile(one, count))
        return replace(weight, format=_BLOCKS, tensors={**weight.tensors, "weight_scale": blocks})

    def entry(self, name: str, layer: Weight) -> Entry:
        if layer.format != _BLOCKS:
            raise self.cannot_hold(name, f"{layer.format.name}: only E4M3 in blocks of 128x128")
        return Entry(name, layer, {"weight": name, "weight_scale": name + SUFFIX})

    def config(self) -> dict[str, Any]:
        kept = [
            name.removesuffix(".weight")
            for name, weight in self.weights.items()
            if name.endswith(".weight") and len(weight.shape) == 2 and name not in self.layers
        ]
        described = {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": list(USUAL_BLOCK),
            "modules_to_not_convert": sorted({*kept, "lm_head"} - {n[:-7] for n in self.layers}),
        }
        return {"quantization_config": described} if self.layers else {}
