"""The plain torch form of the operations on groups. It runs on the CPU."""

from __future__ import annotations

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from .groups import CodeRange, GroupKernels, Multiples, Plane
from .numbers import Array, Loss, widen


class TorchGroups(GroupKernels):
    def fit(self, values: Array, codes: CodeRange, ends: Array) -> Array:
        x = _by_group(values, codes)
        least, greatest = x.amin(0).clamp(max=0), x.amax(0)
        peak = torch.where(greatest > -least, greatest, least)
        zero = torch.zeros_like(peak)
        if codes.has_offset:
            best = torch.stack([(greatest - least) / codes.high, -least])
        else:
            best = torch.stack([peak / codes.low, zero])
        most = zero
        for first, second in torch.from_numpy(ends):
            if codes.has_offset:
                slope = (second - first) / (greatest - least)
                q = nearest_code(x * slope + (first - least * slope), codes)
                pair = _line_through(x, q)
            else:
                q = nearest_code(x * (first / peak), codes)
                pair = torch.stack([_total(x * q) / _total(q * q), zero])
            explained = pair[0] * _total(x * q) - pair[1] * _total(x)
            best = torch.where(explained > most, pair, best)
            most = torch.where(explained > most, explained, most)
        return best.numpy()

    def search(self, values: Array, codes: CodeRange, near: Multiples, moves: Array) -> Array:
        x, best = _by_group(values, codes), torch.from_numpy(near.counts)
        least = torch.full((x.shape[1],), torch.inf)
        for move in moves:
            counts = torch.from_numpy((near.counts + move[:, None]).clip(near.low, near.high))
            scale, offset = counts * torch.from_numpy(near.units)
            shifted = x + offset
            error = _total((nearest_code(shifted * (1 / scale), codes) * scale - shifted).square())
            best = torch.where(error < least, counts, best)
            least = torch.where(error < least, error, least)
        return best.numpy()

    def encode(self, values: Array, codes: CodeRange, pairs: Array, bias: int, out: Array) -> Loss:
        x, (scale, offset) = _by_group(values, codes), torch.from_numpy(pairs)
        q = nearest_code((x + offset) * (1 / scale), codes)
        out[:] = (q.T.int() + bias).numpy().astype(np.uint8).reshape(out.shape)
        return Loss(float((q * scale - offset - x).square().sum()), float(x.square().sum()))

    def pack(self, codes: Array, plane: Plane, blocks: Array) -> None:
        fields = (codes >> plane.shift) & (2**plane.bits - 1)
        fields = fields.reshape(len(codes), -1, 8 // plane.bits, plane.run)
        places = np.arange(0, 8, plane.bits, dtype=np.uint8)[:, None]
        packed = (fields << places).sum(2, np.uint8).reshape(len(codes), -1)
        blocks[:, plane.start : plane.start + packed.shape[1]] = packed


def nearest_code(quotient: Tensor, codes: CodeRange) -> Tensor:
    """Round and saturate. A scale of 0 gives NaN here, and then any code will do."""
    return quotient.nan_to_num(codes.high).clamp(codes.low, codes.high).round()


def _by_group(values: Array, codes: CodeRange) -> Tensor:
    """The values in float32, with a column for each group."""
    return torch.from_numpy(widen(values).reshape(-1, codes.group).T.copy())


def _total(x: Tensor) -> Tensor:
    return reduce(torch.add, x)


def _line_through(x: Tensor, q: Tensor) -> Tensor:
    """The least-squares pair for x = scale * q - offset, with an offset of at least 0."""
    mean_q, mean_x = _total(q) / len(q), _total(x) / len(x)
    variance = _total(q * q) - _total(q) * mean_q
    scale = torch.where(variance > 0, (_total(x * q) - _total(x) * mean_q) / variance, 0)
    offset = scale * mean_q - mean_x
    scale = torch.where(offset < 0, _total(x * q) / _total(q * q), scale)
    return torch.stack([scale, offset.clamp(min=0)])
