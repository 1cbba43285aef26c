"""Pairing FP8 or INT8 weights with their scales, in the shapes and dtypes that other tools use."""

from __future__ import annotations

import math

import numpy as np

from ...kernels.numbers import Block, grid_shape
from ..base.dtypes import CODE_VALUES, FLOATS, Shape
from ..disk.tensors import MappedTensor, Tensor, as_float32
from ..formats.scaled import PER_ROW, PER_TENSOR, WHOLE, Scaled
from ..weights.weights import Inputs
from .claims import TensorClaims, describe

USUAL_BLOCK = (128, 128)


def claim_scaled(
    claims: TensorClaims,
    name: str,
    scale_name: str,
    inputs: Inputs,
    block: Block | None = None,
    rotation: int = 0,
) -> None:
    """Claim a weight and its scale. ``block`` is the declared block size, if there is one."""
    scale = claims.take(scale_name, name)
    weight = claims.take(name, scale_name)
    if weight.dtype not in CODE_VALUES:
        claims.tensors[name], claims.tensors[scale_name] = weight, scale
        # Some writers give a scale of 1 to every layer that they do not quantize.
        if weight.dtype in FLOATS and claims.take_number(scale_name) == 1:
            claims.quirks["scaled_16_bit"].append(name)
            return
        claims.tensors.pop(scale_name, None)
        raise claims.error(
            name, f"it has a scale, {scale_name}, but is {weight.dtype}, not FP8 or INT8."
        )
    if scale.dtype == "U8":
        scale = as_float32(scale, "F8_E8M0")
    else:
        scale = claims.floats(scale_name, scale)
    fitting = _fitting_block(weight.shape, scale.shape, block)
    if fitting is None:
        blocks = f"blocks of {block[0]}x{block[1] or 'all'}" if block else "tensor, row or block"
        cause = f"its shape {list(scale.shape)} does not scale {describe(weight)} by {blocks}."
        raise claims.error(scale_name, cause)
    if len(weight.shape) == 2 and fitting[0] == 1 and fitting[1] >= weight.shape[1]:
        fitting = PER_ROW
    if len(weight.shape) > 2 and fitting[1] != WHOLE:
        fitting, scale = _stacked(weight.shape[-2], fitting, scale)
    tensors = {"weight": weight, "weight_scale": scale}
    claims.claim(name, weight.shape, Scaled(weight.dtype, fitting, rotation), tensors, inputs)


def _fitting_block(weight: Shape, scale: Shape, declared: Block | None) -> Block | None:
    """Infer the block size from the shapes of a weight and its scale, or None if none fits."""
    count = math.prod(scale)
    if declared and len(weight) >= 2:
        grid = grid_shape(weight[-2:], (declared[0], declared[1] or weight[-1] or 1))
        fits = scale == (*weight[:-2], *grid) or count == math.prod((*weight[:-2], *grid)) == 1
        if not fits:
            return None
        return PER_TENSOR if count == 1 else declared
    if count == 1:
        return PER_TENSOR
    if len(weight) < 2 or not count or not math.prod(weight):
        return None
    if scale in ((weight[0],), (1, weight[0]), (weight[0],) + (1,) * (len(weight) - 1)):
        return math.prod(weight[1:-1]), WHOLE
    if scale == (*weight[:-1], 1):
        return PER_ROW
    # ModelOpt stores block scales as [blocks down, 1, blocks across, 1].
    if len(scale) == 4 and len(weight) == 2 and scale[1::2] == (1, 1):
        return _fitting_block(weight, scale[::2], USUAL_BLOCK)
    rows, groups = scale[: len(weight) - 1], scale[len(weight) - 1 :]
    if rows == weight[:-1] and groups and groups[1:] in ((), (1,)):
        # Only a power of two is accepted: another width may come from a shorter last group.
        width, rest = divmod(weight[-1], groups[0])
        return (1, width) if not rest and width.bit_count() == 1 else None
    return _fitting_block(weight, scale, USUAL_BLOCK)


def _stacked(height: int, block: Block, scale: Tensor) -> tuple[Block, Tensor]:
    """Adapt the block size and the scales of stacked experts, which are read as one tall matrix.

    Each expert starts a new row of blocks. If its ``height`` is not a multiple of the block's, the
    blocks are split into lower ones, and their scales are repeated.
    """
    rows = math.gcd(height, block[0])
    if rows == block[0]:
        return block, scale
    down, across = scale.shape[-2:]
    source_rows = np.arange(0, height, rows) // block[0]
    shape = (*scale.shape[:-2], len(source_rows), across)
    runs = 4 * down * across, 4 * len(source_rows) * across
    repeated = MappedTensor(
        "F32", shape, scale, runs, lambda data: data.reshape(-1, down, 4 * across)[:, source_rows]
    )
    return (rows, block[1]), repeated
