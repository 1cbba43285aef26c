"""Writing one output file: reading, decoding, encoding and writing one chunk of rows at a time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from operator import attrgetter, methodcaller
from typing import NamedTuple, TypeGuard

import numpy as np

from ...kernels.numbers import Loss
from ..base.dtypes import NUMPY
from ..containers.safetensors import ALIGNMENT
from ..conventions.writer import Entry
from ..disk.read_ahead import LEAST_EXTENT, ReadAhead
from ..disk.reader import Extent
from ..disk.sink import Writable
from ..disk.tensors import BytesTensor, Tensor
from ..formats.base import Arrays, narrowed
from ..formats.gptq import forget_factors
from ..output.files import WeightFile
from ..weights.checks import check_chunk
from ..weights.computed import is_patched
from ..weights.encoded import Encoded
from ..weights.weights import Stored, Weight, pieces_of
from ..weights.workers import Pool, Task, Worker
from .stats import EncodingStats, LayerStats

_HELD_BYTES = 4096
_SMALL_VALUES = 1 << 14
"""Up to this many values or bytes, a tensor takes more time in Python than in the kernels."""
_LEAD = 24 << 20
"""The unit of the ring's room for reading ahead. A job gets more where it has the memory."""
_LARGEST_HELD_LAYER = 136 << 20
"""This holds the largest layers of Flux.1 and of Wan 14B, and keeps a job below 400 MB."""
_MOST_HEAVY_THREADS = 4
"""Each holds up to 35 MB for GPTQ or for several formats, so more would exceed 400 MB in all."""


def stream(
    files: Sequence[WeightFile], sinks: Sequence[Writable], pool: Pool
) -> list[EncodingStats]:
    """Write files of one model to their sinks, a layer of each in turn.

    The first to need a layer reads it from the disk, and the others find it in memory.
    """
    ahead = _read_ahead(files, pool)
    streams = [
        _Stream(file, sink, pool, ahead, is_last=file is files[-1])
        for file, sink in zip(files, sinks, strict=True)
    ]

    def layers() -> Iterator[_Layer]:
        return heapq.merge(*(one.layers() for one in streams), key=attrgetter("position"))

    calibrated = [layer.weight for layer in layers() if _is_calibrated(layer.weight)]
    following = dict(pairwise(calibrated))

    def tasks() -> Iterator[Task]:
        for layer in layers():
            if layer.weight in following:  # One thread prepares the next layer meanwhile.
                yield Task(0, following[layer.weight].prepare_factors)
            yield from layer.tasks

    try:
        with ahead.running():
            pool.run(tasks(), _MOST_HEAVY_THREADS if calibrated or len(files) > 1 else None)
    finally:
        forget_factors()
    return [one.finish() for one in streams]


def sink_divisor(files: Sequence[WeightFile]) -> int:
    """Files that are written side by side share one sink's memory, and GPTQ takes most of that."""
    return len(files) * (8 if _has_calibrated(files) else 1)


def copied_tensors(entry: Entry) -> Iterator[tuple[str, str | None, Tensor]]:
    """Each tensor of an entry that is written as it is, after its name and its role, if any."""
    for name, tensor in entry.extras.items():
        yield name, None, tensor
    if isinstance(entry.weight, Stored):
        for role, name in entry.names.items():
            yield name, role, entry.weight.tensors[role]


class _Layer(NamedTuple):
    position: int
    """The number of values in the file's entries before this one."""
    weight: Weight
    tasks: Iterator[Task]


def _is_calibrated(weight: Weight) -> TypeGuard[Encoded]:
    return isinstance(weight, Encoded) and weight.gptq is not None


def _has_calibrated(files: Sequence[WeightFile]) -> bool:
    return any(_is_calibrated(entry.weight) for file in files for entry in file.entries)


def _entries_in_order(file: WeightFile) -> list[Entry]:
    offsets = file.header.offsets
    return sorted(file.entries, key=lambda entry: offsets[next(iter(entry.names.values()))])


def _main_extents(entry: Entry) -> list[Extent]:
    """What an entry reads from its first row to its last, without scales and LoRAs."""
    if (
        entry.weight.matrix[0] * entry.weight.matrix[1] * 4 < LEAST_EXTENT
        or "weight" not in entry.names
    ):
        return []
    extents = entry.weight.extents
    least = max(LEAST_EXTENT, max((extent.size for extent in extents), default=0) // 4)
    return [extent for extent in extents if extent.size >= least]


def _read_ahead(files: Sequence[WeightFile], pool: Pool) -> ReadAhead:
    """Its ring holds a whole layer if that is read twice: for its amax, or for several files.

    The second read of a layer that is too large for that comes from the system's cache.
    """
    layers = [(entry.weight, _main_extents(entry)) for entry in _entries_in_order(files[0])]
    # GPTQ needs the memory itself, and takes far longer than the reading does.
    is_calibrated = _has_calibrated(files)
    held, too_large = 0, set()
    for weight, extents in layers:
        if len(files) > 1 or (isinstance(weight, Encoded) and weight.format.needs_amax):
            size = sum(extent.size for extent in extents)
            if is_calibrated or size > _LARGEST_HELD_LAYER:
                too_large.update(extents)
            else:
                held = max(held, size)
    in_use = pool.backend.threads * 2 * pool.backend.chunk_elements
    capacity = _LEAD // 3 if is_calibrated else max(held + _LEAD, in_use + 2 * _LEAD)
    return ReadAhead([extent for _, extents in layers for extent in extents], capacity, too_large)


def _is_small(weight: Encoded) -> bool:
    """A calibration, a LoRA or an earlier step can make even a few values slow to encode."""
    is_simple = isinstance(weight.source, Stored) and not weight.gptq
    return is_simple and math.prod(weight.shape) <= _SMALL_VALUES


def _is_held(size: int) -> bool:
    """Whether a copied tensor of ``size`` bytes is among those at the end of the file."""
    return size <= _HELD_BYTES and size % ALIGNMENT != 0


def _share(total: int, rows: range, height: int) -> int:
    """The part of ``total`` that belongs to ``rows``. The parts of all rows add up exactly."""
    return total * rows.stop // height - total * rows.start // height


class _Stream:
    def __init__(
        self, file: WeightFile, sink: Writable, pool: Pool, ahead: ReadAhead, is_last: bool
    ) -> None:
        """``is_last`` says that no other file needs a layer's rows after this one."""
        self._ahead, self._is_last = ahead, is_last
        self._file = file
        self._sink = sink
        self._pool = pool
        self._offsets = file.header.offsets
        self._entries = _entries_in_order(file)
        self._stats = EncodingStats()
        # Scales and declarations lie at the end of the file. Writing them early would make Windows
        # fill the gap before them with zeros, so they are held here, by offset, until the end.
        self._held: dict[int, bytes] = {}
        sink.write(0, file.header.data)

    def layers(self) -> Iterator[_Layer]:
        position = 0
        for entry in self._entries:
            yield _Layer(position, entry.weight, self._claiming(entry))
            position += math.prod(entry.weight.shape)

    def finish(self) -> EncodingStats:
        if padding := self._file.header.padding:
            self._held[self._file.header.file_size - padding] = bytes(padding)
        for offset in sorted(self._held):
            self._sink.write(offset, self._held[offset])
        return self._stats

    def _claiming(self, entry: Entry) -> Iterator[Task]:
        """The entry's tasks, each with a claim on the bytes that were read ahead for it."""
        extents = _main_extents(entry)
        if not extents or (start := self._ahead.position_of(extents[0])) is None:
            return self._tasks(entry)
        return self._claimed(entry, start, sum(extent.size for extent in extents))

    def _claimed(self, entry: Entry, start: int, size: int) -> Iterator[Task]:
        tasks, done = list(self._tasks(entry)), 0
        total = sum(task.size for task in tasks) or 1
        for task in tasks:
            # A task's share of the output tells where its input lies, to within a few rows.
            passed = max(size * done // total - LEAST_EXTENT, 0) if self._is_last else 0
            claim = self._ahead.claim(start + passed)
            yield task._replace(run=methodcaller("run_claimed", self._ahead, claim, task.run))
            done += task.size

    def _tasks(self, entry: Entry) -> Iterator[Task]:
        weight = entry.weight
        if isinstance(weight, Encoded) and "weight" not in entry.names:
            # This file holds only the layer's per-tensor scales, which any one chunk gives.
            yield Task(entry.nbytes, partial(self._write, entry, weight, weight.chunks(1)[0]))
        elif isinstance(weight, Encoded):
            self._stats.layers[entry.name] = LayerStats()
            height, small = weight.matrix[0], _is_small(weight)
            output_bytes = sum(weight.layout[role].nbytes for role in entry.names)
            for rows in weight.chunks(self._pool.backend.chunk_elements):
                encode = partial(self._encode, entry, weight, rows)
                yield Task(_share(output_bytes, rows, height), encode, small)
        for name, role, tensor in copied_tensors(entry):
            if role is None and isinstance(tensor, BytesTensor) and _is_held(tensor.nbytes):
                self._held[self._offsets[name]] = tensor.data  # It needs no worker.
                self._pool.skip(tensor.nbytes)
                continue
            for piece in pieces_of(weight, tensor):
                copy = partial(self._copy, entry, name, role, tensor, piece)
                yield Task(len(piece), copy, small=tensor.nbytes <= _SMALL_VALUES)

    def _copy(
        self,
        entry: Entry,
        name: str,
        role: str | None,
        tensor: Tensor,
        piece: range,
        worker: Worker,
    ) -> None:
        data = worker.read_source(tensor, piece.start, piece.stop)
        if role:
            self._stats.look_at(entry, role, piece.start, data)
        if _is_held(tensor.nbytes):
            self._held[self._offsets[name]] = data.tobytes()
        else:
            self._sink.write(self._offsets[name] + piece.start, data)

    def _write(
        self, entry: Entry, weight: Encoded, rows: range, worker: Worker
    ) -> tuple[Arrays, Loss]:
        parts, loss = weight.encode(rows, worker)
        for role, name in entry.names.items():
            part = weight.layout[role]
            offset = self._offsets[name] + part.span(rows, weight.matrix[0])[0]
            if part.stripe is None:
                self._held[offset] = parts[role].tobytes()
            else:
                self._sink.write(offset, parts[role])
        return parts, loss

    def _encode(self, entry: Entry, weight: Encoded, rows: range, worker: Worker) -> None:
        parts, loss = self._write(entry, weight, rows, worker)
        height = weight.matrix[0]

        def written(wanted: range) -> Arrays:
            arrays = narrowed(parts, weight.layout, height, rows, wanted)
            for role, name in entry.names.items():
                if (part := weight.layout[role]).stripe:  # The others are written at the end.
                    start, stop, stripes = part.span(wanted, height)
                    data = self._sink.read(self._offsets[name] + start, stop - start)
                    arrays[role] = np.frombuffer(data, NUMPY[part.dtype]).reshape(stripes, -1)
            return arrays

        check_chunk(weight, weight.source, rows, loss, written, worker)
        is_one_step = weight.source is weight.original and not is_patched(weight)
        self._stats.add(entry, rows, parts, loss if is_one_step else None, worker)
