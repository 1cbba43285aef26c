"""Reading the input once, ahead of the job, into a ring of memory that its threads share.

The disk and the cores then work at the same time. The disk fills the ring directly, past the
system's cache, so the CPU copies nothing. One thread that reads in order also causes fewer seeks on
a hard disk than many threads do. Whatever the ring does not hold is read in the ordinary way, so
the result never depends on it.
"""

from __future__ import annotations

import bisect
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass

from ...kernels.numbers import Array
from ..base.errors import WeightpressError
from .background import in_background
from .page_cache import SECTOR, aligned_bytes
from .reader import Extent, InputFile
from .sectors import SectorReader

LEAST_EXTENT = 1 << 20
"""Smaller tensors are not worth reading ahead."""
_LARGEST_PIECE = 16 << 20
"""The system splits a large read into several that a fast disk serves at the same time."""


@dataclass(eq=False, slots=True)
class Claim:
    """While a task holds this, the bytes from ``position`` on stay in the ring."""

    position: int


def _in_sectors(extent: Extent) -> Extent:
    """Widen an extent to whole sectors. The last of them may reach beyond the file's end."""
    size = extent.offset % SECTOR + extent.size
    return Extent(extent.file, extent.offset - extent.offset % SECTOR, size + -size % SECTOR)


class ReadAhead:
    """The extents' sectors, laid end to end, form one stream. A *position* is a place in that."""

    def __init__(
        self, extents: Sequence[Extent], capacity: int, read_twice: Collection[Extent] = ()
    ) -> None:
        """Extents that are ``read_twice`` go through the system's cache, for the second read."""
        self._positions: dict[Extent, int] = {}
        self._by_file: dict[InputFile, list[Extent]] = defaultdict(list)
        self._read_twice = read_twice
        end = 0
        for extent in dict.fromkeys(extents):
            self._positions[extent] = end + extent.offset % SECTOR
            bisect.insort(self._by_file[extent.file], extent)
            end += _in_sectors(extent).size
        self._end = end
        self._piece = min(max(capacity // 4 // SECTOR, 1) * SECTOR, _LARGEST_PIECE, end)
        self._ring = aligned_bytes(min(capacity - capacity % SECTOR, end + self._piece))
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
                if self._stopped or stop + self._piece > self._used + len(self._ring):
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

    def _pieces(self) -> Iterator[tuple[int, Extent, bool]]:
        """For each read: the position of its end, its sectors, and whether to cache them."""
        for extent, position in self._positions.items():
            file, offset, total = _in_sectors(extent)
            start = position - position % SECTOR
            for done in range(0, total, self._piece):
                piece = Extent(file, offset + done, min(self._piece, total - done))
                yield start + done + piece.size, piece, extent in self._read_twice

    def _read(self) -> None:
        cached: deque[tuple[int, Extent]] = deque()
        # Errors are ignored here. The thread that needs the bytes gets the same one and reports it.
        with closing(SectorReader()) as reader, suppress(WeightpressError, OSError):
            try:
                for stop, piece, caches in self._pieces():
                    if not self._wait_for_room(stop):
                        break
                    runs = self._span(stop - piece.size, stop)
                    if stop > self._used and reader.read(piece.file, piece.offset, runs, caches):
                        cached.append((stop, piece))
                    with self._changed:
                        self._filled = stop
                        self._changed.notify_all()
                    while cached and cached[0][0] <= self._used:
                        reader.forget(cached.popleft()[1])
                with self._changed:
                    self._changed.wait_for(lambda: self._stopped)
                for _, piece in cached:
                    reader.forget(piece)
            finally:
                self._stop()

    def _wait_for_room(self, stop: int) -> bool:
        """Return False if the thread is to end instead."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or stop <= self._used + len(self._ring))
            return not self._stopped
