"""Converting between weightpress's lazy tensors and torch tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...kernels.numbers import Array
from ..base.dtypes import BITS, TORCH_NAMES
from ..base.errors import WeightpressError
from ..disk.reader import Reader
from ..disk.tensors import Tensor

TORCH_DTYPES = {
    ours: getattr(torch, name) for ours, name in TORCH_NAMES.items() if hasattr(torch, name)
}
_DTYPE_NAMES = {dtype: ours for ours, dtype in TORCH_DTYPES.items()}
_PIECE = 1 << 24


def dtype_and_shape(name: str, tensor: object, file: Path) -> tuple[str, tuple[int, ...]]:
    """Return the dtype and shape under which safetensors stores a tensor, or raise if it cannot."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(
        tensor, torch.Tensor
    ):
        kind = type(tensor).__name__
    elif tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided:
        kind = f"{tensor.layout} tensor of {tensor.dtype}"
    else:
        dtype, shape = _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        if dtype == "F4":  # torch counts a pair of 4-bit floats as one element.
            shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        return dtype, shape
    cause = f"it is a {kind}, which safetensors cannot hold."
    raise WeightpressError(cause, "Make it a plain, dense tensor first.", file, name)


@dataclass(frozen=True, eq=False)
class TorchTensor(Tensor):
    """A torch tensor on any device and with any strides. A read copies only the rows it needs."""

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
