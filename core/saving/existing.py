"""Finding out whether an output is there already, and measuring it again if it is.

This reads the source and the output once, and writes nothing. Nothing is taken from a file's name
or time.
"""

from __future__ import annotations

import heapq
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter

from ..base.errors import Message, explained
from ..conventions.writer import Entry
from ..disk.reader import InputFile
from ..disk.tensors import FileTensor, Tensor
from ..formats.typical import typical_weight_error
from ..output.files import Output, WeightFile
from ..output.origin import content_of, options_digest, origin_span
from ..output.replacing import has_content
from ..weights.encoded import Encoded, distance
from ..weights.weights import Stored, pieces_of
from ..weights.workers import Pool, Task, Worker
from .stats import EncodingStats, LayerStats
from .stream import copied_tensors

_OTHER_OPTIONS = "it exists already, but was not made with these options"
_OTHER_WEIGHTS = "it exists already, but was made from other weights, LoRAs or statistics"
_DAMAGED = "it exists already, but has changed since it was written"
_SUSPECT = 2.0
"""Rows with this many times the typical error are encoded again, to see if that does better."""


def has_same_options(output: Output) -> bool:
    """Whether its files exist, with the size, header and options that this job would give them."""
    if not all(_stored_content(file, output) for file in output.all_files):
        return False
    with explained("read", output.folder):
        return all(has_content(path, content) for path, content in output.documents.items())


def measure_existing(outputs: Sequence[Output], pool: Pool) -> list[EncodingStats | Message | None]:
    """For each output of one input: its figures, or why it is not this job's, or None if absent."""
    comparisons = {}
    for output in filter(has_same_options, outputs):
        for file in output.all_files:
            pool.digests.track(content_of(file, output.layout.plan))
        comparisons[id(output)] = _Comparison(output, pool)
    layers = heapq.merge(*(one.layers() for one in comparisons.values()), key=itemgetter(0))
    pool.run(task for _, tasks in layers for task in tasks)
    pool.check_unchanged()

    def result(output: Output) -> EncodingStats | Message | None:
        if not (comparison := comparisons.get(id(output))):
            cause = _OTHER_OPTIONS if any(map(os.path.lexists, output.paths)) else None
        elif not has_same_content(output, pool):
            cause = _OTHER_WEIGHTS
        elif comparison.differs:
            cause = _DAMAGED
        else:
            return comparison.stats
        remedy = "Choose another name for the output, or replace it with {overwrite}."
        return Message(f"{cause}.", remedy, output.path) if cause else None

    return [result(output) for output in outputs]


def has_same_content(output: Output, pool: Pool) -> bool:
    """Whether the output was made from this job's tensors. This reads what the pool has not."""
    return all(
        _stored_content(file, output) == pool.digest_of(content_of(file, output.layout.plan))
        for file in output.all_files
    )


def _stored_content(file: WeightFile, output: Output) -> str | None:
    """The second half of the existing file's origin, if all else in its header is as planned."""
    planned = file.header.data
    with explained("read", file.path):
        if not file.path.is_file() or file.path.stat().st_size != file.header.file_size:
            return None
        with file.path.open("rb") as handle:
            stored = handle.read(len(planned))
    span = origin_span(file.header)
    if stored[: span.start] + planned[span] + stored[span.stop :] != planned:
        return None
    options, _, content = stored[span].decode("latin-1").partition(":")
    return content if options == options_digest(file, output.layout.plan) else None


class _Comparison:
    """The tasks that compare an existing output with its source."""

    def __init__(self, output: Output, pool: Pool) -> None:
        self.stats = EncodingStats()
        self.differs = False
        self._output, self._pool = output, pool
        self._roles: dict[str, dict[str, Tensor]] = {}
        """The existing tensors of each weight, by role. A sidecar may hold some of them."""
        self._files = {file.path: InputFile.at(file.path) for file in output.all_files}
        for file in output.all_files:
            for entry in file.entries:
                for role, name in entry.names.items():
                    tensor = self._tensor(file, name, entry.weight.layout[role].nbytes)
                    self._roles.setdefault(entry.name, {})[role] = tensor

    def layers(self) -> Iterator[tuple[int, Iterator[Task]]]:
        """The tasks of each weight, after the number of values that come before it."""
        position = 0
        for file in self._output.all_files:
            for entry in file.entries:
                yield position, self._tasks(file, entry)
                position += math.prod(entry.weight.shape)

    def _tensor(self, file: WeightFile, name: str, size: int) -> Tensor:
        return FileTensor("U8", (size,), self._files[file.path], file.header.offsets[name])

    def _tasks(self, file: WeightFile, entry: Entry) -> Iterator[Task]:
        weight = entry.weight
        if isinstance(weight, Encoded) and "weight" in entry.names:
            self.stats.layers[entry.name] = LayerStats()
            roles = self._roles[entry.name]
            existing = Stored(
                name=entry.name, shape=weight.shape, format=weight.format, tensors=roles
            )
            for rows in weight.chunks(self._pool.backend.chunk_elements):
                size = weight.nbytes * len(rows) // weight.matrix[0]
                yield Task(size, partial(self._measure, entry, existing, rows))
        for name, role, tensor in copied_tensors(entry):
            pair = tensor, self._tensor(file, name, tensor.nbytes)
            for piece in pieces_of(weight, tensor):
                yield Task(len(piece), partial(self._compare, entry, role, pair, piece))

    def _compare(
        self,
        entry: Entry,
        role: str | None,
        pair: tuple[Tensor, Tensor],
        piece: range,
        worker: Worker,
    ) -> None:
        source, existing = (worker.read_source(tensor, piece.start, piece.stop) for tensor in pair)
        self.differs |= source.tobytes() != existing.tobytes()
        if role:
            self.stats.look_at(entry, role, piece.start, source)

    def _measure(self, entry: Entry, existing: Stored, rows: range, worker: Worker) -> None:
        if self.differs:
            return
        weight = entry.weight
        loss = self.stats.add(entry, rows, existing.parts(rows, worker), None, worker)
        if not loss.relative <= _SUSPECT * (typical_weight_error(weight.format) or 0) + 1e-6:
            exact, fresh = weight.original.float32(rows, worker), weight.float32(rows, worker)
            self.differs |= not loss.error <= 1.01 * distance(exact, fresh, worker).error
