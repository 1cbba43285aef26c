"""bitsandbytes' NF4 and FP4.

The weight is flattened and cut into blocks, each with its scale in ``absmax``. Two codes share a
byte, with the first in the high nibble.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.numbers import Array
from ..base.text import brief
from ..disk.documents import parse_json
from ..disk.reader import Reader
from ..disk.tensors import MappedTensor, Tensor
from ..formats.nibbles import Nibbles
from ..weights.weights import Inputs
from .claims import TensorClaims, describe

_STATE = ".quant_state.bitsandbytes__"
_STATE_KEYS = (
    "quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype",
    "nested_offset",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class _Nested(Tensor):
    """An ``absmax`` that is itself quantized: value = levels[code] * its block's scale + offset."""

    codes: Tensor
    levels: Array
    scales: Tensor
    block: int
    offset: float

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        indexes = np.arange(start // 4, -(-stop // 4))
        first, last = int(indexes[0]), int(indexes[-1])
        span = 4 * (first // self.block), 4 * (last // self.block + 1)
        scales = self.scales.read(*span, reader).view(np.float32)
        values = self.levels[self.codes.read(first, last + 1, reader)]
        blocks = indexes // self.block - first // self.block
        values = values * scales[blocks] + np.float32(self.offset)
        return values.view(np.uint8)[start % 4 :][: stop - start]


def read(claims: TensorClaims) -> None:
    for name, state_name in claims.ending(f"{_STATE}nf4", f"{_STATE}fp4"):
        with claims.attempt():
            tensor = claims.tensors.pop(state_name)
            state = parse_json(tensor.whole(claims.reader), "its state", tensor.path, state_name)
            _read_layer(claims, name, state, state_name[-3:])


def _read_layer(claims: TensorClaims, name: str, state: Mapping[str, Any], kind: str) -> None:
    if unknown := [key for key, value in state.items() if value and key not in _STATE_KEYS]:
        cause = f"it has bitsandbytes' option {brief(unknown[0])}, which weightpress does not read."
        raise claims.error(name, cause)
    weight, absmax = claims.take(name, name + _STATE + kind), claims.take(f"{name}.absmax", name)
    levels = claims.numbers(name, claims.take(f"{name}.quant_map", name))
    shape, block = state.get("shape", []), state.get("blocksize", 0)
    valid = isinstance(shape, list) and len(shape) > 1 and _positive(block, *shape)
    if not valid or shape[-1] % 2 or len(levels) != 16:
        raise claims.error(name, f"its state {brief(state)} does not describe rows of 4-bit codes.")
    count = -(-math.prod(shape) // block)
    if absmax.shape != (count,):
        raise claims.error(f"{name}.absmax", f"it is {describe(absmax)}, but needs {count} values.")
    nested = "nested_offset" in state
    scale = _unnested(claims, name, state, absmax) if nested else claims.floats(name, absmax)
    # A block may continue into the next row, so split the blocks into groups that stay in one row.
    group = math.gcd(shape[-1], block)
    repeats = block // group
    if repeats > 1:
        size = (math.prod(shape) // group,)
        scale = MappedTensor(
            "F32", size, scale, (4, 4 * repeats), lambda b: b.view("u4").repeat(repeats)
        )
    format = Nibbles(f"bitsandbytes {kind}", tuple(levels.tolist()), "high_first", group)
    claims.claim(name, tuple(shape), format, {"weight": weight, "weight_scale": scale}, Inputs())


def _unnested(claims: TensorClaims, name: str, state: Mapping[str, Any], codes: Tensor) -> Tensor:
    levels = claims.numbers(name, claims.take(f"{name}.nested_quant_map", name))
    scales = claims.floats(name, claims.take(f"{name}.nested_absmax", name))
    block, offset = state.get("nested_blocksize", 0), state["nested_offset"]
    valid = (
        _positive(block) and type(offset) is float and codes.dtype == "U8" and len(levels) == 256
    )
    if not valid or scales.shape != (-(-codes.nbytes // block),):
        raise claims.error(f"{name}.absmax", "it does not fit its nested scales.")
    return _Nested("F32", codes.shape, codes, levels, scales, block, offset)


def _positive(*values: Any) -> bool:
    return all(type(value) is int and 0 < value < 2**31 for value in values)
