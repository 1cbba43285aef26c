"""The plain torch backend. It is the reference that the other backends are tested against."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from .backend import Backend, Candidates, GptqStep, Levels, Neighbours, Scales, Values
from .groups import CodeRange, GroupKernels
from .numbers import (
    BF16,
    E4M3,
    E5M2,
    Array,
    Block,
    Element,
    Integer,
    Loss,
    Packing,
    SmallFloat,
    grid_shape,
)
from .reference_groups import TorchGroups, nearest_code

_TORCH_FP8 = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}


class TorchBackend(Backend):
    name = "torch"
    groups: GroupKernels = TorchGroups()
    threads = 2  # torch spreads each operation over the cores itself.

    def __init__(self, device: str | None = None) -> None:
        if device is None:
            device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
        self.device = device
        if device != "cpu":
            self.threads, self.chunk_elements = 4, 1 << 22

    def buffer(self, count: int) -> Array:
        return torch.empty(count, dtype=torch.uint8, pin_memory=self.device != "cpu").numpy()

    def on_thread(self) -> AbstractContextManager[object]:
        """Give each thread its own CUDA stream, so that its copies overlap another's kernels."""
        return torch.cuda.stream(None if self.device == "cpu" else torch.cuda.Stream(self.device))

    def is_full(self, error: Exception) -> bool:
        return self.device != "cpu" and "out of memory" in str(error)

    def resident(self, values: Values) -> Tensor:
        return (values if isinstance(values, Tensor) else shared_tensor(values)).to(self.device)

    def block_amax(self, values: Values, block: Block) -> Array:
        x = self.resident(values).abs()
        down, across = grid_shape(x.shape, block)
        rows, columns = min(block[0], x.shape[0]), min(block[1], x.shape[1])
        padding = (0, across * columns - x.shape[1], 0, down * rows - x.shape[0])
        x = torch.nn.functional.pad(x, padding) if any(padding) else x
        return x.reshape(down, rows, across, columns).amax((1, 3)).float().cpu().numpy()

    def encode(
        self, values: Values, scales: Scales, element: Element, packing: Packing, out: Array
    ) -> Loss:
        x = self.resident(values).float()
        codes, rounded = self._round(x, scales, element)
        if packing != "byte":
            even, odd = codes[:, 0::2], codes[:, 1::2]
            codes = even << 4 | odd if packing == "high_first" else odd << 4 | even
        shared_tensor(out).copy_(codes)
        return _loss(x, rounded)

    def errors(self, values: Values, row_scales: Array, element: Integer) -> Array:
        x = self.resident(values).float().abs()
        errors = [
            ((x / scale).round().clamp(max=element.largest) * scale - x).square().sum(1)
            for scale in self.resident(row_scales).split(1, 1)
        ]
        return torch.stack(errors, 1).cpu().numpy()

    def encode_levels(self, values: Values, levels: Levels, out: Array) -> Loss:
        x = self.resident(values).float()
        codes, rounded = self._nearest_levels(x, levels)
        shared_tensor(out).copy_(codes)
        return _loss(x, rounded)

    def search(self, values: Values, row_scales: Array, neighbours: Neighbours) -> Array:
        candidates = neighbours.candidates()
        x, tried = self.resident(values).float(), self.resident(candidates.picks)
        x = (x / self.resident(row_scales)).unflatten(1, (tried.shape[2], -1))
        errors = [
            (_round_with_picks(x, picks.int()[..., None], candidates) - x).square().sum(2)
            for picks in tried
        ]
        return tried.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0].cpu().numpy()

    def gptq_round(
        self, values: Array, row_scales: Array, steps: Sequence[GptqStep], candidates: Candidates
    ) -> Array:
        # This stays on the CPU: it has thousands of tiny steps, and GPU launches would dominate.
        scales, tried = shared_tensor(row_scales), shared_tensor(candidates.picks)
        columns, picks = (shared_tensor(values) / scales).T.contiguous(), tried[0].clone()
        carried = torch.zeros(len(steps[0].factor), len(values))
        group_size = candidates.group_size(values.shape[1])
        for step in steps:
            order, feed, weights, correction, factor = map(shared_tensor, step[1:])
            order = step.start + order.long()
            x = columns[order] + correction @ carried
            for first in range(0, len(x), group_size or len(x)):
                group = int(order[first]) // group_size if group_size else 0
                span = slice(first, first + (group_size or len(x)))
                among = candidates._replace(picks=candidates.picks[:, :, group])
                best, errors = _round_group(x[span], feed[span, span], weights[span], among)
                x[span.stop :] += feed[span.stop :, span] @ errors
                picks[:, group] = best
            carried += factor @ (x - columns[order])
            columns[order] = x
        shared_tensor(values).copy_(columns.T * scales)
        return picks.numpy()

    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        x = self.resident(table)[self.resident(codes).int()].flatten(1)
        return self.cast(x * self._spread(scales, x.shape), out)

    def rotate(self, values: Values, group: int) -> Tensor:
        x = self.resident(values).float() * group**-0.5
        for _ in range(group.bit_length() // 2):
            a, b, c, d = x.reshape(len(values), -1, group // 4, 4).unbind(-1)
            x = torch.cat([a + b + (c - d), a + b - (c - d), c + d + (a - b), c + d - (a - b)], -1)
        return x.reshape(values.shape)

    def cast(self, values: Values, out: Array) -> Loss:
        x, target = self.resident(values).float(), shared_tensor(out)
        rounded = x.to(target.dtype)
        target.copy_(rounded)
        return _loss(x, rounded.float())

    def distance(self, reference: Array, other: Array) -> Loss:
        return _loss(self.resident(reference).float(), self.resident(other))

    def _round(self, x: Tensor, scales: Scales, element: Element) -> tuple[Tensor, Tensor]:
        """Return the nearest codes, and the values that they decode to."""
        scale = self._spread(scales, x.shape)
        quotient = torch.where(scale > 0, x.abs() / scale, 0)
        quotient = quotient.nan_to_num(element.largest).clamp(max=element.largest)
        if isinstance(element, Integer):
            codes = (quotient.round().copysign(x).int() % 2**element.bits).to(torch.uint8)
        else:
            sign = x.signbit().to(torch.uint8) << (element.bits - 1)
            codes = self._nearest(quotient, element) | sign
        return codes, self.resident(element.values)[codes.int()] * scale

    def _nearest_levels(self, x: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
        scale, picks = self.resident(levels.row_scales), self.resident(levels.picks).int()
        halves = (x / scale * 2).nan_to_num(255).clamp(-256, 255).floor().int()
        picks = picks.repeat_interleave(x.shape[1] // picks.shape[1], 1)
        words = self.resident(levels.table)[picks, halves + 256]
        return (words & 0xFF).to(torch.uint8), (words >> 8) * scale

    def _nearest(self, magnitude: Tensor, element: SmallFloat) -> Tensor:
        if element in _TORCH_FP8:
            return magnitude.to(_TORCH_FP8[element]).view(torch.uint8)
        levels = self.resident(element.values[: 1 << (element.bits - 1)])
        midpoints = (levels[1:] + levels[:-1]) / 2
        below = torch.bucketize(magnitude, midpoints)
        above = torch.bucketize(magnitude, midpoints, right=True)  # Differs only on a tie.
        return torch.where(below % 2 == 0, below, above).to(torch.uint8)

    def _spread(self, scales: Scales, shape: torch.Size) -> Tensor:
        """Repeat the scales, so that they broadcast over values of this shape."""
        grid = self.resident(scales.grid)
        for axis, size in enumerate(scales.block):
            if grid.shape[axis] > 1:
                grid = grid.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
        return grid


def shared_tensor(array: Array) -> Tensor:
    """Return a tensor that shares ``array``'s memory, or a copy if the array is read-only."""
    array = np.require(array, requirements="W")
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _round_group(
    x: Tensor, feed: Tensor, weights: Tensor, candidates: Candidates
) -> tuple[Tensor, Tensor]:
    """Round a group in place with each row's best candidate. Return its pick and its errors.

    ``x`` is [column, row], and the picks of ``candidates`` are [candidate, row].
    """
    tried = shared_tensor(candidates.picks)
    trials = x[:, None].repeat(1, len(tried), 1)
    errors = torch.empty_like(trials)
    for column, shares in enumerate(feed.T):
        rounded = _round_with_picks(trials[column], tried.int(), candidates)
        errors[column], trials[column] = trials[column] - rounded, rounded
        trials[column + 1 :] += shares[column + 1 :, None, None] * errors[column]
    best = (weights[:, None, None] * errors * errors).sum(0).argmin(0)
    rows = torch.arange(x.shape[1])
    x[:] = trials[:, best, rows]
    return tried[best, rows], errors[:, best, rows]


def _round_with_picks(x: Tensor, picks: Tensor, candidates: Candidates) -> Tensor:
    """Return the values that ``x`` rounds to with the scales or levels that ``picks`` select."""
    if candidates.table is not None:
        halves = (x * 2).nan_to_num(255).clamp(-256, 255).floor().int()
        return (shared_tensor(candidates.table).to(x.device)[picks, halves + 256] >> 8).float()
    element, scales = candidates.element, shared_tensor(candidates.scales).to(x.device)
    if isinstance(element, CodeRange):
        scale, offset = scales[:, picks]
        return nearest_code((x + offset) / scale, element) * scale - offset
    scale = scales[picks]
    quotient = (x.abs() / scale).nan_to_num(element.largest).clamp(max=element.largest)
    exponent = (quotient.view(torch.int32) & 0x7F800000).clamp(min=element.smallest_normal_bits)
    step = exponent.view(torch.float32) * 2.0**-element.mantissa_bits
    return ((quotient / step).round() * step * scale).copysign(x)


def _loss(exact: Tensor, rounded: Tensor) -> Loss:
    return Loss(*torch.stack([(rounded - exact).square().sum(), exact.square().sum()]).tolist())
