"""compressed-tensors, as llm-compressor writes it. ``config.json`` gives the block sizes.

Its NVFP4 divides by the layer's scale where ComfyUI multiplies, so converting rounds one float32.
"""

from __future__ import annotations

import math

import numpy as np

from ...kernels.numbers import Block, grid_shape
from ..base.dtypes import Shape
from ..disk.tensors import MappedTensor, scalar
from ..formats.mxfp8 import GROUP, Mxfp8
from ..formats.nibbles import Nibbles
from ..weights.weights import Inputs
from .claims import TensorClaims, describe
from .fp4 import MXFP4, claim_mxfp4, claim_nvfp4, swizzled, unpacked_shape
from .scales import claim_scaled


def read(claims: TensorClaims) -> None:
    for layer, _ in claims.ending(".weight_packed"):
        with claims.attempt():
            _read_packed(claims, layer)
    if claims.quantization_config.get("quant_method") == "compressed-tensors":
        for layer, _ in claims.ending(".weight_scale"):
            with claims.attempt():
                _read_bytes(claims, layer)


def _read_bytes(claims: TensorClaims, layer: str) -> None:
    """Claim a layer that has one code per byte: FP8, INT8 or MXFP8."""
    name, scale_name = f"{layer}.weight", f"{layer}.weight_scale"
    _drop_zero_points(claims, layer)
    inputs = Inputs(claims.take_input_scale(f"{layer}.input_scale"))
    weight, scale = claims.tensors.get(name), claims.tensors[scale_name]
    block = _declared_block(claims, name, weight.shape, scale.shape) if weight else None
    microscaled = weight and (weight.dtype, scale.dtype, block) == ("F8_E4M3", "U8", (1, GROUP))
    if weight and microscaled and not weight.shape[1] % GROUP:
        tensors = {"weight": claims.take(name, name), "weight_scale": swizzled(scale, "U8")}
        del claims.tensors[scale_name]
        claims.claim(name, weight.shape, Mxfp8(), tensors, Inputs())
    else:
        claim_scaled(claims, name, scale_name, inputs, block)


def _read_packed(claims: TensorClaims, layer: str) -> None:
    """Claim a layer that has a ``weight_packed``: packed integers, MXFP4 or NVFP4."""
    name, packed_name = f"{layer}.weight", f"{layer}.weight_packed"
    weight = claims.tensors.pop(packed_name)
    if weight.dtype == "I32":
        _read_integers(claims, layer)
        return
    scale = claims.take(f"{name}_scale", packed_name)
    _drop_zero_points(claims, layer)
    divisor = claims.take_number(f"{name}_global_scale")
    if divisor is None:
        claim_mxfp4(claims, name, unpacked_shape(claims, name, weight, MXFP4.group), weight, scale)
        return
    if not 0 < divisor < math.inf:
        raise claims.error(f"{name}_global_scale", f"it is {divisor}, which cannot divide.")
    input_divisor = claims.take_input_scale(f"{layer}.input_global_scale")
    inputs = Inputs(1 / input_divisor if input_divisor else None)
    claim_nvfp4(claims, name, (weight, scale, scalar(1 / divisor)), "modelopt", inputs)


def _read_integers(claims: TensorClaims, layer: str) -> None:
    """Claim a layer of INT4 or INT8 that is packed into int32, from the low bits up.

    Each integer is stored with half its range added, so that it is unsigned.
    """
    name, packed_name = f"{layer}.weight", f"{layer}.weight_packed"
    weight, sizes = claims.stored[packed_name], claims.take(f"{name}_shape", packed_name)
    _drop_zero_points(claims, layer)
    if sizes.dtype not in ("I32", "I64") or sizes.shape != (2,):
        raise claims.error(f"{name}_shape", f"it is {describe(sizes)}, not a matrix's shape.")
    shape = tuple(np.frombuffer(sizes.whole(claims.reader), f"i{sizes.nbytes // 2}").tolist())
    bits = 8 * weight.nbytes / math.prod(shape) if min(shape) > 0 else 0
    if bits == 8:
        claims.tensors[name] = MappedTensor("I8", shape, weight, (1, 1), lambda data: data ^ 0x80)
        if f"{name}_scale" in claims.tensors:
            return _read_bytes(claims, layer)
    scale = claims.floats(name, claims.take(f"{name}_scale", packed_name))
    block = _declared_block(claims, name, shape, scale.shape)
    if bits != 4 or (scale.shape != (shape[0], 1) and (not block or block[0] != 1)):
        cause = f"{describe(weight)} with scales {list(scale.shape)} is not INT4 or INT8 of"
        raise claims.error(packed_name, f"{cause} {list(shape)} as config.json gives it.")
    format = Nibbles("int4", tuple(range(-8, 8)), "low_first", block[1] if block else shape[1])
    claims.claim(name, shape, format, {"weight": weight, "weight_scale": scale}, Inputs())


def _drop_zero_points(claims: TensorClaims, layer: str) -> None:
    """Drop a layer's zero points. Raise if the weight's are not all zero, or are packed."""
    claims.tensors.pop(f"{layer}.input_zero_point", None)
    points = claims.tensors.pop(f"{layer}.weight_zero_point", None)
    if points and (points.dtype == "I32" or points.whole(claims.reader).strip(b"\0")):
        for role in ("weight", "weight_scale"):
            claims.tensors.pop(f"{layer}.{role}", None)
        cause = "the layer is quantized asymmetrically, which weightpress does not read."
        raise claims.error(f"{layer}.weight_zero_point", cause)


def _declared_block(claims: TensorClaims, name: str, weight: Shape, scale: Shape) -> Block | None:
    """Return the config's block size that fits the weight's and the scale's shapes, if any does."""
    groups = claims.quantization_config.get("config_groups")
    if not isinstance(groups, dict) or len(weight) != 2:
        return None
    blocks = set()
    for group in groups.values():
        options = group.get("weights") if isinstance(group, dict) else None
        options = options if isinstance(options, dict) else {}
        sides = options.get("block_structure") or [1, options.get("group_size")]
        if isinstance(sides, list) and len(sides) == 2:
            valid = all(type(side) is int and 0 < side < 2**31 for side in sides)
            if valid and grid_shape(weight, (sides[0], sides[1])) == scale:
                blocks.add((sides[0], sides[1]))
    if len(blocks) > 1 and math.prod(scale) > 1:
        raise claims.error(name, f"several block sizes of config.json fit it: {blocks}.")
    return blocks.pop() if blocks else None
