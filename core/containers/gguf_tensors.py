"""The tensors of a GGUF file, and lazy forms of them that undo what llama.cpp did to a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import BITS, Shape
from ..disk.tensors import FileTensor, FilledTensor, JoinedTensor, MappedTensor, Tensor, as_float32


@dataclass(frozen=True)
class GgmlType:
    """The GGML type and the shape of a tensor that is read as a flat array of bytes."""

    type_name: str
    block_values: int
    block_bytes: int
    true_shape: Shape


@dataclass(frozen=True)
class GgmlTensor(GgmlType, FileTensor):
    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.true_shape[0] if len(self.true_shape) > 1 and self.nbytes else 0


@dataclass(frozen=True)
class _DerivedGgmlTensor(GgmlType, JoinedTensor):
    pass


def shape_of(tensor: Tensor) -> Shape:
    return tensor.true_shape if isinstance(tensor, GgmlType) else tensor.shape


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    if isinstance(tensor, GgmlTensor):
        return replace(tensor, true_shape=shape)
    if isinstance(tensor, FileTensor):
        return replace(tensor, shape=shape)
    return _joined(tensor, shape, [tensor])


def in_float32(tensor: Tensor) -> Tensor:
    import gguf

    if not isinstance(tensor, GgmlType):
        return as_float32(tensor)
    kind, size = gguf.GGMLQuantizationType[tensor.type_name], tensor.block_bytes

    def decode(blocks: Array) -> Array:
        return gguf.dequantize(blocks.reshape(-1, size), kind)

    return MappedTensor("F32", tensor.true_shape, tensor, (size, 4 * tensor.block_values), decode)


def with_values(tensor: Tensor, function: Callable[[Array], Array]) -> Tensor:
    """The tensor in float32, with ``function`` applied to each of its values."""

    def apply(stored: Array) -> Array:
        with np.errstate(all="ignore"):  # A value that is not finite is reported when it is saved.
            return function(stored.view(np.float32))

    return MappedTensor("F32", shape_of(tensor), in_float32(tensor), (4, 4), apply)


def stacked_rows(tensors: Sequence[Tensor]) -> Tensor:
    """The rows of all the tensors, in order. Those of different types are decoded first."""
    shapes = [shape_of(tensor) for tensor in tensors]
    if len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(f"the parts of one layer have the shapes {shapes}")
    if len({getattr(tensor, "type_name", tensor.dtype) for tensor in tensors}) > 1:
        tensors = [in_float32(tensor) for tensor in tensors]
    return _joined(tensors[0], (sum(shape[0] for shape in shapes), *shapes[0][1:]), tensors)


def some_rows(tensor: Tensor, rows: range) -> Tensor:
    _, width = shape_of(tensor)
    span = range(_bytes_in(tensor, rows.start * width), _bytes_in(tensor, rows.stop * width))
    return _joined(tensor, (len(rows), width), [_bytes_of(tensor, span)])


def with_zero_rows(tensor: Tensor, rows: int) -> Tensor:
    """Extend a matrix to this many rows. In every type, a block of zero bytes decodes to zeros."""
    height, width = shape_of(tensor)
    zeros = FilledTensor("U8", (tensor.nbytes // height * (rows - height),), b"\0")
    return _joined(tensor, (rows, width), [tensor, zeros])


def transposed_runs(tensor: Tensor, grid: tuple[int, int], run: int, skip: int = 0) -> Tensor:
    """Reorder the values after the first ``skip``, in runs of ``run`` values.

    Each ``grid[0] * grid[1]`` runs are taken as a matrix of that shape, which is transposed. The
    values stay as they are. A tensor whose blocks the runs would cut is decoded first.
    """
    shape, count = shape_of(tensor), math.prod(grid)
    if min(*grid, run) < 1 or not 0 <= skip < math.prod(shape):
        raise ValueError(f"a tensor of {list(shape)} does not fit the numbers of heads")
    if (math.prod(shape) - skip) % (count * run):
        raise ValueError(f"a tensor of {list(shape)} does not divide into its heads")
    if isinstance(tensor, GgmlType) and math.gcd(run, skip) % tensor.block_values:
        tensor = in_float32(tensor)
    start, size = _bytes_in(tensor, skip), _bytes_in(tensor, run)
    head, tail = _bytes_of(tensor, range(start)), _bytes_of(tensor, range(start, tensor.nbytes))

    def transpose(stored: Array) -> Array:
        return stored.reshape(-1, *grid, size).swapaxes(1, 2)

    moved = MappedTensor("U8", tail.shape, tail, (count * size,) * 2, transpose)
    return _joined(tensor, shape, [head, moved] if skip else [moved])


def _bytes_in(tensor: Tensor, values: int) -> int:
    if isinstance(tensor, GgmlType):
        return values // tensor.block_values * tensor.block_bytes
    return values * BITS[tensor.dtype] // 8


def _bytes_of(tensor: Tensor, span: range) -> Tensor:
    return JoinedTensor("U8", (len(span),), ((tensor, span),))


def _joined(like: Tensor, shape: Shape, parts: Sequence[Tensor]) -> Tensor:
    """A tensor with the type of ``like``, and with the bytes of all the parts."""
    spans = tuple((part, range(part.nbytes)) for part in parts)
    if not isinstance(like, GgmlType):
        return JoinedTensor(like.dtype, shape, spans)
    size = sum(part.nbytes for part in parts)
    described = like.type_name, like.block_values, like.block_bytes, shape
    return _DerivedGgmlTensor("U8", (size,), spans, *described)
