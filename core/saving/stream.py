"""Writing one output file: reading, decoding, encoding and writing one chunk of rows at a time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple, TypeGuard

import numpy as np

from ...kernels.numbers import Loss
from ..base.dtypes import NUMPY
from ..containers.safetensors import ALIGNMENT
from ..conventions.writer import Entry
from ..disk.read_ahead import ReadAhead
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
_MOST_GPTQ_THREADS = 4
"""Each holds up to 35 MB while it rounds a calibrated layer, so more would exceed 400 MB in all."""


def stream(
    files: Sequence[WeightFile], sinks: Sequence[Writable], pool: Pool
) -> list[EncodingStats]:
    """Write files of one model to their sinks, a layer of each in turn.

    The first to need a layer reads it from the disk, and the others find it in the page cache.
    """
    streams = [_Stream(file, sink, pool) for file, sink in zip(files, sinks, strict=True)]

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
        with streams[0].ahead.running():
            pool.run(tasks(), _MOST_GPTQ_THREADS if calibrated else None)
    finally:
        forget_factors()
    return [one.finish() for one in streams]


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


def _is_read_ahead(entry: Entry) -> bool:
    weight = entry.weight
    return isinstance(weight, Encoded) and "weight" in entry.names and not _is_small(weight)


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
    def __init__(self, file: WeightFile, sink: Writable, pool: Pool) -> None:
        self._file = file
        self._sink = sink
        self._pool = pool
        self._offsets = file.header.offsets
        self._entries = sorted(file.entries, key=self._offset_of)
        large = (entry.weight for entry in self._entries if _is_read_ahead(entry))
        self.ahead = ReadAhead([extent for weight in large for extent in weight.extents])
        self._stats = EncodingStats()
        # Scales and declarations lie at the end of the file. Writing them early would make Windows
        # fill the gap before them with zeros, so they are held here, by offset, until the end.
        self._held: dict[int, bytes] = {}
        sink.write(0, file.header.data)

    def layers(self) -> Iterator[_Layer]:
        position = 0
        for entry in self._entries:
            yield _Layer(position, entry.weight, self._tasks(entry))
            position += math.prod(entry.weight.shape)

    def finish(self) -> EncodingStats:
        if padding := self._file.header.padding:
            self._held[self._file.header.file_size - padding] = bytes(padding)
        for offset in sorted(self._held):
            self._sink.write(offset, self._held[offset])
        return self._stats

    def _offset_of(self, entry: Entry) -> int:
        return self._offsets[next(iter(entry.names.values()))]

    def _tasks(self, entry: Entry) -> Iterator[Task]:
        weight = entry.weight
        if isinstance(weight, Encoded) and "weight" not in entry.names:
            # This file holds only the layer's per-tensor scales, which any one chunk gives.
            yield Task(entry.nbytes, partial(self._write, entry, weight, weight.chunks(1)[0]))
        elif isinstance(weight, Encoded):
            self._stats.layers[entry.name] = LayerStats()
            height, small = weight.matrix[0], _is_small(weight)
            output_bytes = sum(weight.layout[role].nbytes for role in entry.names)
            input_bytes = 0 if small else sum(extent.size for extent in weight.extents)
            for rows in weight.chunks(self._pool.backend.chunk_elements):
                encode = partial(self._encode, entry, weight, rows)
                yield Task(_share(output_bytes, rows, height), encode, small)
                if input_bytes:
                    self.ahead.advance(_share(input_bytes, rows, height))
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
