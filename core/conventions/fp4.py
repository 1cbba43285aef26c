"""Reading NVFP4 and MXFP4.

Unlike ComfyUI, most tools put the even column in the low nibble and store the block scales row by
row, not swizzled.
"""

from __future__ import annotations

from typing import NamedTuple

from ...kernels.numbers import E2M1
from ..base.dtypes import BITS, Shape
from ..disk.tensors import MappedTensor, Tensor, as_float32
from ..formats.base import is_bank
from ..formats.nibbles import Nibbles
from ..formats.nvfp4 import GROUP, Nvfp4
from ..formats.swizzle import TILE_ROWS, padded_shape, swizzle
from ..weights.weights import Inputs
from .claims import TensorClaims, describe

MXFP4 = Nibbles("mxfp4", tuple(E2M1.values.tolist()), "low_first", 32)


class Nvfp4Layout(NamedTuple):
    low_first: bool
    swizzled: bool


LAYOUTS = {
    "comfy": Nvfp4Layout(low_first=False, swizzled=True),
    "modelopt": Nvfp4Layout(low_first=True, swizzled=False),
    "modelopt-swizzled": Nvfp4Layout(low_first=True, swizzled=True),
}
SAY_WHICH = (
    "Say which with {source_layout}: comfy if it was made for ComfyUI, modelopt if for vLLM or "
    "TensorRT, or modelopt-swizzled if ModelOpt exported it with swizzled scales."
)


def unpacked_shape(claims: TensorClaims, name: str, weight: Tensor, group: int) -> Shape:
    """Return the shape of a 4-bit weight in values. Raise unless its rows are whole groups."""
    shape = weight.shape
    if shape and weight.dtype != "F4":  # The stored shape counts bytes, of two values each.
        shape = (*shape[:-1], 2 * shape[-1])
    if weight.dtype not in ("U8", "I8", "F4") or len(shape) < 2 or shape[-1] % group:
        raise claims.error(name, f"it is {describe(weight)}, not 4-bit codes in groups of {group}.")
    return shape


def swizzled(scale: Tensor, dtype: str) -> Tensor:
    """Return a lazy tensor with a matrix of one-byte scales in swizzled order."""
    rows, columns = scale.shape
    padded = padded_shape(rows, columns)
    runs = TILE_ROWS * columns, TILE_ROWS * padded[1]
    return MappedTensor(dtype, padded, scale, runs, lambda data: swizzle(data.reshape(-1, columns)))


def claim_nvfp4(
    claims: TensorClaims,
    name: str,
    tensors: tuple[Tensor, Tensor, Tensor],
    layout: str,
    inputs: Inputs,
) -> None:
    """Claim an NVFP4 layer, and present it in ComfyUI's layout whichever ``layout`` it has.

    ``tensors`` are the codes, the block scales and the layer's scale.
    """
    weight, scale, layer_scale = tensors
    shape = unpacked_shape(claims, name, weight, GROUP)
    if not (len(shape) == 2 or (is_bank(shape) and layout == "comfy")) or 0 in shape:
        cause = (
            f"it is NVFP4 of shape {list(shape)}, but only matrices and ComfyUI's banks are read."
        )
        raise claims.error(name, cause)
    low_first, is_swizzled = LAYOUTS[layout]
    experts, grid = shape[:-2], (shape[-2], shape[-1] // GROUP)
    expected = (*experts, *(padded_shape(*grid) if is_swizzled else grid))
    flat = is_swizzled and scale.shape == (*experts, expected[-2] * expected[-1])
    if scale.dtype not in ("F8_E4M3", "U8") or not (flat or scale.shape == expected):
        cause = f"its block scales are {describe(scale)}, but the {layout} layout of NVFP4 needs"
        raise claims.error(name, f"{cause} F8_E4M3 {list(expected)}.", SAY_WHICH)
    if low_first:
        weight = MappedTensor(
            "U8", (shape[0], shape[1] // 2), weight, (1, 1), lambda b: b << 4 | b >> 4
        )
    parts = {
        "weight": weight,
        "weight_scale": scale if is_swizzled else swizzled(scale, "F8_E4M3"),
        "weight_scale_2": claims.floats(name, layer_scale),
    }
    per_expert = bool(experts) and layer_scale.shape == experts
    claims.claim(name, shape, Nvfp4(per_expert), parts, inputs)


def claim_mxfp4(
    claims: TensorClaims, name: str, shape: Shape, weight: Tensor, scale: Tensor
) -> None:
    if BITS[scale.dtype] != 8 or scale.shape != (*shape[:-1], shape[-1] // MXFP4.group):
        cause = f"its scales are {describe(scale)}, not one byte for each 32 of {list(shape)}."
        raise claims.error(name, cause)
    tensors = {"weight": weight, "weight_scale": as_float32(scale, "F8_E8M0")}
    claims.claim(name, shape, MXFP4, tensors, Inputs())


def read_gpt_oss(claims: TensorClaims) -> None:
    """Claim gpt-oss's MXFP4 layers. ``X_blocks`` holds 16 bytes for each entry of ``X_scales``."""
    for stem, blocks_name in claims.ending("_blocks", ".blocks"):
        scales_name = blocks_name.removesuffix("blocks") + "scales"
        blocks = claims.tensors[blocks_name]
        if blocks.dtype == "U8" and len(blocks.shape) > 2 and blocks.shape[-1] == 16:
            with claims.attempt():
                shape = (*blocks.shape[:-2], blocks.shape[-2] * MXFP4.group)
                del claims.tensors[blocks_name]
                claim_mxfp4(claims, stem, shape, blocks, claims.take(scales_name, blocks_name))
