"""DeepSeek's convention: ``L.weight_scale_inv`` holds one multiplier per block.

The block is 128x128 unless ``config.json`` says otherwise. Blocks at the edges are ragged, so its
size never follows from the shapes.
"""

from __future__ import annotations

import math

from ...kernels.numbers import Block
from ..dtypes import FP8_VALUES
from ..messages import DOWNLOAD_AGAIN, WeightpressError, brief
from ..weights import Inputs
from .evidence import Evidence
from .scales import USUAL_BLOCK, claim_scaled

SUFFIX = "_scale_inv"


def read(found: Evidence) -> None:
    declared, scales = declared_block(found), found.ending(SUFFIX)
    for name, scale_name in scales:
        with found.attempt():
            single = math.prod(found.tensors[scale_name].shape) == 1
            block = declared or (None if single else USUAL_BLOCK)
            scale = found.take_input_scale(name.removesuffix("weight") + "input_scale")
            claim_scaled(found, name, scale_name, Inputs(scale), block)
    for name, tensor in found.tensors.items() if declared or scales else ():
        if tensor.dtype in FP8_VALUES and len(tensor.shape) >= 2:
            found.lacks_scale(name, f"it is FP8, but its scale, {name}{SUFFIX}, is missing.")


def declared_block(found: Evidence) -> Block | None:
    size = found.quantization_config.get("weight_block_size")
    if size is None:
        return None
    sides = size if isinstance(size, list) else []
    if len(sides) != 2 or not all(type(side) is int and 0 < side < 2**31 for side in sides):
        cause = f"weight_block_size in config.json is {brief(size)}, not two positive numbers."
        raise WeightpressError(cause, DOWNLOAD_AGAIN, found.container.path)
    return sides[0], sides[1]
