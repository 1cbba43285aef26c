"""Decoding in plain numpy, by which the backends' results are checked.

It shares no arithmetic with them, so a fault in a kernel cannot cancel itself out. It is too slow
for more than a few rows.
"""

from __future__ import annotations

import numpy as np

from .backend import Decoder, Scales, Values
from .numbers import BF16, INT8, Array, Loss, exact_loss, widen

_HADAMARD = ((1 - 2 * np.eye(4)[::-1]) / 2).astype(np.float32)


class PlainDecoder(Decoder):
    def decode(self, codes: Array, scales: Scales, table: Array, out: Array) -> Loss:
        grid = scales.grid
        for axis, size in enumerate(scales.block):
            if grid.shape[axis] > 1:
                grid = grid.repeat(size, axis)
        values = table.take(codes, 0).reshape(out.shape)
        with np.errstate(all="ignore"):
            return self.cast(values * grid[: out.shape[0], : out.shape[1]], out)

    def rotate(self, values: Values, group: int) -> Array:
        rotated, stride = widen(values), 1
        while stride < group:
            runs = rotated.reshape(-1, 4, stride).transpose(0, 2, 1)
            with np.errstate(all="ignore"):
                mixed = runs.reshape(-1, 4) @ _HADAMARD
            rotated = mixed.reshape(runs.shape).transpose(0, 2, 1)
            stride *= 4
        return rotated.reshape(values.shape)

    def cast(self, values: Values, out: Array) -> Loss:
        exact = widen(values)
        if out.dtype == BF16:
            bits = exact.view(np.uint32)
            out[:] = np.where(np.isnan(exact), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        else:
            with np.errstate(over="ignore"):
                out[:] = exact
        return exact_loss(exact, widen(out))

    def round_to_int8(self, values: Array, out: Array) -> None:
        out.view(np.int8)[:] = np.rint(values).clip(-INT8.largest, INT8.largest)


PLAIN = PlainDecoder()
