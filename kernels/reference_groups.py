"""The plain torch form of the operations on groups. It runs on the CPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .groups import K_BLOCK, CodeRange, Counting, GroupKernels, Multiples, Pairs, Plane, to_float16
from .numbers import Array, Loss, widen


class TorchGroups(GroupKernels):
    def fit(self, values: Array, codes: CodeRange, ends: Pairs) -> Array:
        x = _by_group(values, codes)
        least, greatest = x.amin(0).clamp(max=0), x.amax(0)
        peak = torch.where(greatest > -least, greatest, least)
        zero = torch.zeros_like(peak)
        if codes.has_offset:
            best = torch.stack([(greatest - least) / codes.high, -least])
        else:
            best = torch.stack([peak / codes.low, zero])
        most = zero
        for first, second in torch.tensor(ends, dtype=torch.float32):
            if codes.has_offset:
                slope = (second + codes.high - first) / (greatest - least)
                q = _plus_product(first, x - least, slope).clamp(0, codes.high).round()
                sum_xq = _dot(x - least, q) + least * q.sum(0)
                pair = _line_through(x, q, sum_xq)
            else:
                q = (x * ((first + codes.low) / peak)).clamp(codes.low, codes.high).round()
                sum_xq = _dot(x, q)
                pair = torch.stack([sum_xq / _dot(q, q), zero])
            explained = pair[0] * sum_xq - pair[1] * _total(x)
            best = torch.where(explained > most, pair, best)
            most = torch.where(explained > most, explained, most)
        return best.numpy()

    def search(self, values: Array, codes: CodeRange, ends: Pairs, counting: Counting) -> Multiples:
        low, high, moves = counting
        x, pairs = _by_group(values, codes), self.fit(values, codes, ends)
        by_block = pairs.reshape(2, -1, K_BLOCK // codes.group)
        least, greatest = by_block.min(2), by_block.max(2)
        units = to_float16(np.where(greatest > -least, greatest, least) / (low or high))
        spread = torch.from_numpy(units.repeat(by_block.shape[2], 1))
        limits = CodeRange(1, low, high)
        best = nearest = nearest_code((torch.from_numpy(pairs) / spread).nan_to_num(low), limits)
        least_error = torch.full((x.shape[1],), torch.inf)
        for move in torch.tensor(moves, dtype=torch.float32):
            counts = (nearest + move[:, None]).clamp(low, high)
            scale, offset = counts * spread
            shifted = x + offset
            errors = _plus_product(shifted, nearest_code(shifted * (1 / scale), codes), -scale)
            error = _dot(errors, errors)
            best = torch.where(error < least_error, counts, best)
            least_error = torch.where(error < least_error, error, least_error)
        return Multiples(units, best.to(torch.int8).numpy(), (best * spread).numpy())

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


def _plus_product(start: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A fused multiply-add, which does not round the product."""
    return (start.double() + x.double() * y.double()).float()


def _dot(x: Tensor, y: Tensor) -> Tensor:
    """Each group's sum of products, in the order that ``GroupKernels`` sets."""
    sums = x[:4] * y[:4]
    for start in range(4, len(x), 4):
        sums = _plus_product(sums, x[start : start + 4], y[start : start + 4])
    return sums[0] + sums[1] + (sums[2] + sums[3])


def _total(x: Tensor) -> Tensor:
    return _dot(x, torch.ones_like(x))


def _line_through(x: Tensor, q: Tensor, sum_xq: Tensor) -> Tensor:
    """The least-squares pair for x = scale * q - offset, with an offset of at least 0."""
    mean_q, mean_x = _total(q) / len(q), _total(x) / len(x)
    variance = _dot(q, q) - _total(q) * mean_q
    scale = torch.where(variance > 0, (sum_xq - _total(x) * mean_q) / variance, 0)
    offset = scale * mean_q - mean_x
    scale = torch.where(offset < 0, sum_xq / _dot(q, q), scale)
    return torch.stack([scale, offset.clamp(min=0)])
