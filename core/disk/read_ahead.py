"""Reading the input once, ahead of the job, into a ring of memory that its threads share.

The disk and the cores then work at the same time, and a layer that needs two passes is copied out
of the system's cache only once. One thread that reads in order also causes fewer seeks on a hard
disk than many threads do. Whatever the ring does not hold is read in the ordinary way, so the
result never depends on it.
"""

from __future__ import annotations

import bisect
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass

import numpy as np

from ...kernels.numbers import Array
from ..base.errors import WeightpressError
from .background import in_background
from .reader import Extent, InputFile, Reader

LEAST_EXTENT = 1 << 20
"""Smaller tensors are not worth reading ahead."""
_PIECE = 2 << 20
_ALIGNMENT = 64
_FORGOTTEN_BYTES = 16 << 20
"""The system is told about this many used bytes at a time."""


@dataclass(eq=False, slots=True)
class Claim:
    """While a task holds this, the bytes from ``position`` on stay in the ring."""

    position: int


class ReadAhead:
    """The extents, laid end to end, form one stream. A *position* is a place in that."""

    def __init__(self, extents: Sequence[Extent], capacity: int) -> None:
        self._positions: dict[Extent, int] = {}
        self._by_file: dict[InputFile, list[Extent]] = defaultdict(list)
        end = 0
        for extent in dict.fromkeys(extents):
            self._positions[extent] = end
            bisect.insort(self._by_file[extent.file], extent)
            end += extent.size + -extent.size % _ALIGNMENT
        self._end = end
        self._ring = np.empty(min(capacity - capacity % _ALIGNMENT, end + _PIECE), np.uint8)
        self._claims: set[Claim] = set()
        self._latest = 0
        """The furthest position that has been claimed."""
        self._used = self._filled = 0
        """The ring holds the bytes between these two positions."""
        self._stopped = False
        self._changed = threading.Condition()

    def position_of(self, extent: Extent) -> int | None:
        return self._positions.get(extent)

    def claim(self, position: int) -> Claim:
        """Tasks are claimed in their order, so no later one needs the bytes before ``position``."""
        with self._changed:
            self._claims.add(claim := Claim(position))
            self._latest = max(self._latest, position)
            self._advance()
            return claim

    def release(self, claim: Claim) -> None:
        with self._changed:
            self._claims.discard(claim)
            self._advance()

    def _advance(self) -> None:
        needed = min(self._latest, *(claim.position for claim in self._claims), self._end)
        if needed > self._used:
            self._used = needed
            self._changed.notify_all()

    def views(self, claim: Claim, wanted: Extent) -> list[Array]:
        """The bytes as one array, as two at the ring's end, or as none if it cannot hold them.

        They are valid until the claim is released.
        """
        extents = self._by_file.get(wanted.file, ())
        index = bisect.bisect_right(extents, wanted.offset, key=lambda extent: extent.offset) - 1
        if index < 0 or wanted.offset + wanted.size > extents[index].offset + extents[index].size:
            return []
        start = self._positions[extents[index]] + wanted.offset - extents[index].offset
        stop = start + wanted.size
        with self._changed:
            if start < self._used or claim not in self._claims:
                return []
            claim.position = min(claim.position, start)
            while stop > self._filled:
                if self._stopped or stop + _PIECE > self._used + len(self._ring):
                    return []
                self._changed.wait()
        views = self._span(start, stop)
        for view in views:
            view.flags.writeable = False
        return views

    def running(self) -> AbstractContextManager[None]:
        return in_background("read", self._read, self._stop)

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _span(self, start: int, stop: int) -> list[Array]:
        first = self._ring[start % len(self._ring) :][: stop - start]
        rest = stop - start - len(first)
        return [first, self._ring[:rest]] if rest else [first]

    def _pieces(self, size: int) -> Iterator[tuple[int, Extent]]:
        """The stream in pieces of at most this size, each after the position of its end."""
        for (file, offset, total), position in self._positions.items():
            for done in range(0, total, size):
                piece = Extent(file, offset + done, min(size, total - done))
                yield position + done + piece.size, piece

    def _read(self) -> None:
        cached = deque(self._pieces(_FORGOTTEN_BYTES))
        # Errors are ignored here. The thread that needs the bytes gets the same one and reports it.
        with closing(Reader(in_order=True)) as reader, suppress(WeightpressError):
            try:
                for stop, piece in self._pieces(_PIECE):
                    if not self._wait_for_room(stop):
                        break
                    if stop > self._used:
                        runs = self._span(stop - piece.size, stop)
                        offsets = piece.offset, piece.offset + len(runs[0])
                        reader.read_runs(piece.file, offsets[: len(runs)], runs)
                    with self._changed:
                        self._filled = stop
                        self._changed.notify_all()
                    while cached and cached[0][0] <= self._used:
                        reader.forget(cached.popleft()[1])
            finally:
                self._stop()

    def _wait_for_room(self, stop: int) -> bool:
        """Return False if the thread is to end instead."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or stop <= self._used + len(self._ring))
            return not self._stopped
