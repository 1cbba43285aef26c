"""Finding the models whose files have the same bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress

import xxhash

from ..base.errors import WeightpressError
from ..disk.reader import InputFile, Reader
from ..weights.workers import Progress

Files = tuple[InputFile, ...]
"""The files of one model."""
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 14
_PIECE = 1 << 22


def groups_of_copies(models: Iterable[Files], progress: Progress | None) -> list[list[Files]]:
    """Only models that agree in size and in a few samples are read to their end."""
    groups = _split([list(models)], lambda files: tuple(file.size for file in files))
    groups = _split(groups, lambda files: _digest(files, _samples))
    total, done = sum(file.size for group in groups for files in group for file in files), 0

    def pieces(size: int) -> Iterator[range]:
        nonlocal done
        for start in range(0, size, _PIECE):
            yield (piece := range(start, min(start + _PIECE, size)))
            done += len(piece)
            if progress:
                progress(done, total)

    return _split(groups, lambda files: _digest(files, pieces))


def _split(groups: Sequence[list[Files]], key: Callable[[Files], Hashable]) -> list[list[Files]]:
    """Divide each group by a key, and keep the parts that have several members."""
    parts = defaultdict(list)
    for number, group in enumerate(groups):
        for files in group:
            with suppress(WeightpressError):  # What cannot be read is not known to be a copy.
                parts[number, key(files)].append(files)
    return [part for part in parts.values() if len(part) > 1]


def _samples(size: int) -> Iterator[range]:
    for number in range(_SAMPLES):
        start = max(size - _SAMPLE_BYTES, 0) * number // (_SAMPLES - 1)
        yield range(start, min(start + _SAMPLE_BYTES, size))


def _digest(files: Files, spans: Callable[[int], Iterator[range]]) -> bytes:
    digest = xxhash.xxh3_128()
    with closing(Reader()) as reader:
        for file in files:
            for span in spans(file.size):
                with reader.borrowing():
                    digest.update(reader.read(file, span.start, len(span)).data)
    return digest.digest()
