"""Bringing input into the page cache before it is needed.

A layer's first pass only reads and its second only computes, so the disk and the cores would take
turns. One thread that reads in order also spares a hard disk the seeks of many.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress

from ..base.errors import WeightpressError
from .background import in_background
from .reader import Extent, Reader

_LEAD = 512 << 20
"""Room for the layer in hand and the next."""
_PIECE = 1 << 20


class ReadAhead:
    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = extents
        self._used, self._stopped = 0, False
        self._changed = threading.Condition()

    def advance(self, count: int) -> None:
        """So many more of the bytes have been used."""
        with self._changed:
            self._used += count
            self._changed.notify()

    def running(self) -> AbstractContextManager[None]:
        return in_background("read", self._read, self._stop)

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def _read(self) -> None:
        position = 0
        # Whoever needs the bytes will meet the same error, and report it.
        with closing(Reader()) as reader, suppress(WeightpressError):
            for file, offset, size in self._extents:
                for start in range(0, size, _PIECE) if size >= _PIECE else ():
                    if not self._wait_for(position + start):
                        return
                    if position + start >= self._used:
                        with reader.borrowing():
                            reader.read(file, offset + start, min(_PIECE, size - start))
                position += size

    def _wait_for(self, position: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or position < self._used + _LEAD)
            return not self._stopped
