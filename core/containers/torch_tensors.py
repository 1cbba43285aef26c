"""Between our tensors and torch's. Importing this imports torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...kernels.numbers import Array
from ..dtypes import BITS
from ..files import Reader
from ..messages import WeightpressError
from ..tensors import Tensor

_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
}  # fmt: skip
TORCH_DTYPES = {ours: getattr(torch, name) for ours, name in _NAMES.items() if hasattr(torch, name)}
_OURS = {dtype: ours for ours, dtype in TORCH_DTYPES.items()}
_PIECE = 1 << 24


def describe(name: str, tensor: object, file: Path) -> tuple[str, tuple[int, ...]]:
    """The dtype and the shape under which safetensors stores a tensor."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(
        tensor, torch.Tensor
    ):
        kind = type(tensor).__name__
    elif tensor.dtype not in _OURS or tensor.layout != torch.strided:
        kind = f"{tensor.layout} tensor of {tensor.dtype}"
    else:
        dtype, shape = _OURS[tensor.dtype], tuple(tensor.shape)
        return dtype, (*shape[:-1], 2 * math.prod(shape[-1:])) if dtype == "F4" else shape
    cause = f"it is a {kind}, which safetensors cannot hold."
    raise WeightpressError(cause, "Make it a plain, dense tensor first.", file, name)


@dataclass(frozen=True, eq=False)
class TorchTensor(Tensor):
    """A tensor in memory, on any device and with any strides. Only the rows read are copied."""

    tensor: torch.Tensor
    origin: Path | None = None

    @property
    def path(self) -> Path | None:
        return self.origin

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        if start == stop:
            return np.empty(0, np.uint8)
        rows = self.tensor.detach()
        rows = rows.reshape(-1) if rows.is_contiguous() else rows
        size = self.nbytes // len(rows)
        piece = rows[start // size : -(-stop // size)].resolve_conj().resolve_neg()
        flat = torch.empty(piece.shape, dtype=piece.dtype).copy_(piece).reshape(-1)
        return flat.view(torch.uint8).numpy()[start % size :][: stop - start]


def empty_tensor(name: str, dtype: str, shape: tuple[int, ...], file: Path | None) -> torch.Tensor:
    if dtype not in TORCH_DTYPES:
        cause = f"this version of torch has no dtype for {dtype}."
        raise WeightpressError(cause, "Update torch.", file, name)
    stored = (*shape[:-1], shape[-1] // 2) if BITS[dtype] < 8 else shape
    return torch.empty(stored, dtype=TORCH_DTYPES[dtype])


def to_torch(name: str, tensor: Tensor, reader: Reader) -> torch.Tensor:
    out = empty_tensor(name, tensor.dtype, tensor.shape, tensor.path)
    for start in range(0, tensor.nbytes, _PIECE):
        with reader.borrowing():
            piece = tensor.read(start, min(start + _PIECE, tensor.nbytes), reader)
            out.reshape(-1).view(torch.uint8).numpy()[start : start + piece.size] = piece
    return out
