"""The GGML types that can be written: where each keeps its bits, and what its search tries.

In all of them a value is ``scale * code - offset``, with a scale for each group of 16 or 32 values.
A block of Q8_0, Q5_0 or Q4_0 is one group, and its scale is a float16. A block of a K-quant has 256
values, and its groups' scales and offsets are small whole multiples of two float16 units.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.groups import CodeRange, GroupKernels, Pairs, Plane
from ...kernels.numbers import Array


class Counts(NamedTuple):
    """How a K-quant stores the multiples of its units."""

    low: int
    high: int
    store: Callable[[Array, Array, GroupKernels], None]
    """Writes the counts, which are int8 of shape [2, block, group], into the blocks."""


class Search(NamedTuple):
    """The trials of a search. At the fast effort, only the first of each kind is used.

    They were chosen on Gaussian values and on T5-base. More trials lowered the error by at most
    0.7% of itself.
    """

    ends: Pairs
    """For ``GroupKernels.fit``, as distances from the lowest and the highest code."""
    moves: Pairs = ((0, 0),)
    """For ``GroupKernels.search``."""
    gptq_moves: Pairs = ()
    """The moves that GPTQ tries. It changes the values after the fit, so it gains more by them."""


class BlockType(NamedTuple):
    size: int
    """The bytes in one block."""
    codes: CodeRange
    planes: Sequence[Plane]
    units_at: int
    """The position of the scale's unit in the block. The offset's unit, if any, follows it."""
    counts: Counts | None
    search: Search
    fallback: str | None = None


def _q6_k_counts(counts: Array, blocks: Array, kernels: GroupKernels) -> None:
    blocks[:, 192:208] = counts[0].view(np.uint8)


def _q4_k_counts(counts: Array, blocks: Array, kernels: GroupKernels) -> None:
    """The first four groups have a byte each. The other four lie in what those leave free."""
    (scales, later_scales), (offsets, later_offsets) = counts.view("<u4").transpose(0, 2, 1)
    words = blocks.view("<u4")
    words[:, 1] = scales | (later_scales & 0x30303030) << 2
    words[:, 2] = offsets | (later_offsets & 0x30303030) << 2
    words[:, 3] = later_scales & 0x0F0F0F0F | (later_offsets & 0x0F0F0F0F) << 4


def _q3_k_counts(counts: Array, blocks: Array, kernels: GroupKernels) -> None:
    unsigned = (counts[0] + 32).view(np.uint8)
    kernels.pack(unsigned, Plane(96, bits=4, run=8), blocks)
    kernels.pack(unsigned, Plane(104, bits=2, run=4, shift=4), blocks)


def _q2_k_counts(counts: Array, blocks: Array, kernels: GroupKernels) -> None:
    scales, offsets = counts.view(np.uint8)
    blocks[:, :16] = scales | offsets << 4


def _signed(*distances: float) -> Pairs:
    return tuple((distance, 0) for distance in (0, *distances))


_AROUND = (0, 0), (0, -1), (0, 1), (1, 1), (-1, -1), (1, 0), (-1, 0), (1, -1), (-1, 1)
_ACROSS = (0, 0), (0, -1), (0, 1), (-1, 0), (1, 0)

BLOCK_TYPES = {
    "Q8_0": BlockType(
        34,
        CodeRange(32, -128, 127),
        [Plane(2, bits=8, run=32)],
        units_at=0,
        counts=None,
        search=Search(_signed(1, 2, 3, 4, 5, 6, 7)),
    ),
    "Q6_K": BlockType(
        210,
        CodeRange(16, -32, 31),
        [Plane(0, bits=4, run=64), Plane(128, bits=2, run=32, shift=4)],
        units_at=208,
        counts=Counts(-128, 127, _q6_k_counts),
        search=Search(_signed(-0.5, 1, 2, 3, 4, 4.75), gptq_moves=_signed(-1, 1)),
        fallback="q8_0",
    ),
    "Q5_K": BlockType(
        176,
        CodeRange(32, 0, 31),
        [Plane(48, bits=4, run=32), Plane(16, bits=1, run=32, shift=4)],
        units_at=0,
        counts=Counts(0, 63, _q4_k_counts),
        search=Search(
            ((0, 0), (0.3, 0.3), (-0.3, -0.15)),
            ((0, 0), (1, 0), (0, 1), (1, 1), (0, -1)),
            ((0, 0), (-1, -1), (1, 1), (-1, 0), (1, 0)),
        ),
        fallback="q5_0",
    ),
    "Q4_K": BlockType(
        144,
        CodeRange(32, 0, 15),
        [Plane(16, bits=4, run=32)],
        units_at=0,
        counts=Counts(0, 63, _q4_k_counts),
        search=Search(
            ((0, 0), (-0.45, -0.15), (-0.3, 0.45), (-0.3, 0), (0.15, 0.45), (0.15, 0.15)),
            _AROUND[:7],
            _AROUND,
        ),
        fallback="q5_0",
    ),
    "Q3_K": BlockType(
        110,
        CodeRange(16, -4, 3),
        [Plane(32, bits=2, run=32), Plane(0, bits=1, run=32, shift=2)],
        units_at=108,
        counts=Counts(-32, 31, _q3_k_counts),
        search=Search(_signed(-0.8, -0.4, 0.3, 0.8), gptq_moves=_signed(-1, 1)),
        fallback="q4_0",
    ),
    "Q2_K": BlockType(
        84,
        CodeRange(16, 0, 3),
        [Plane(16, bits=2, run=32)],
        units_at=80,
        counts=Counts(0, 15, _q2_k_counts),
        search=Search(((0, 0), (0, 0.6), (-0.45, 0.3), (-0.3, 0.45), (-0.6, 0)), _ACROSS, _AROUND),
        fallback="q4_0",
    ),
    "Q5_0": BlockType(
        22,
        CodeRange(32, -16, 15),
        [Plane(6, bits=4, run=16), Plane(2, bits=1, run=1, shift=4)],
        units_at=0,
        counts=None,
        search=Search(_signed(-0.8, -0.4, 0.4, 0.8, 1.2)),
    ),
    "Q4_0": BlockType(
        18,
        CodeRange(32, -8, 7),
        [Plane(2, bits=4, run=16)],
        units_at=0,
        counts=None,
        search=Search(_signed(-0.8, -0.4, 0.4, 0.8, 1.2)),
    ),
}
