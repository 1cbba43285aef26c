"""Finding the tensors of a diffusers or transformers module in a file that is for ComfyUI."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array
from ..architectures.prefixes import align
from ..base.dtypes import Shape
from ..disk.tensors import BytesTensor
from ..renaming.rename import library_of, to_comfy_names
from ..weights.weights import Stored, Weight
from ..weights.workers import Pool, Worker


class Place(NamedTuple):
    """Where a file holds one tensor of a module."""

    name: str
    rows: Sequence[range] = ()
    """The tensor's rows within the file's weight, in order. Empty if it is the whole weight."""
    height: int = 0
    """The number of rows that the file's weight must have, if ``rows`` is given."""


def places_in_file(shapes: Mapping[str, Shape], names: Collection[str]) -> dict[str, Place]:
    """The place of each of a module's tensors. It is empty unless the file has renamed them.

    Stand-ins that hold only the numbers of their rows are renamed as a conversion would rename the
    tensors. The result shows where each row goes when layers are fused or reordered.
    """
    if not library_of(shapes) or library_of(names):
        return {}
    heights = {key: shape[0] if shape else 1 for key, shape in shapes.items()}
    grouped = to_comfy_names({key: _numbered(key, 0, height) for key, height in heights.items()})
    if grouped is None:
        return {}
    stand_ins, spans = dict[str, Weight](), dict[str, slice]()
    for parts in grouped.sources.values():
        first = 0
        for key in parts:
            stand_ins[key] = _numbered(key, first, heights[key])
            spans[key] = slice(first, first + heights[key])
            first += heights[key]
    renamed = to_comfy_names({key: _numbered(key, 0, n) for key, n in heights.items()} | stand_ins)
    assert renamed
    # Flux's norms are called "scale" in some files and "weight" in others.
    ours, theirs = (
        {name.replace("_norm.scale", "_norm.weight"): name for name in side}
        for side in (renamed.weights, names)
    )
    places = {}
    with closing(Worker(Pool("auto"))) as worker:
        for spelled, in_file in align(ours, theirs).items():
            weight, parts = renamed.weights[ours[spelled]], renamed.sources[ours[spelled]]
            with worker.borrowing():
                order = np.argsort(weight.float32(range(weight.matrix[0]), worker).ravel())
            for key in parts:
                runs = _runs(order[spans[key]])
                is_whole = len(parts) == 1 and len(runs) <= 1
                places[key] = Place(theirs[in_file], () if is_whole else runs, len(order))
    return places


def _numbered(name: str, first: int, count: int) -> Weight:
    numbers = np.arange(first, first + count, dtype="<f4")
    return Stored.plain(name, BytesTensor("F32", (count, 1), numbers.tobytes()))


def _runs(rows: Array) -> list[range]:
    """The same row numbers, as runs of consecutive ones."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
