"""Reading the input into the page cache before it is needed.

The first pass over a layer mostly waits for the disk, and the second mostly computes. Without
reading ahead, the disk and the cores would take turns being idle. One thread that reads in order
also causes fewer seeks on a hard disk than many threads do.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress

from ..base.errors import WeightpressError
from .background import in_background
from .reader import Extent, Reader

_LEAD = 512 << 20
"""How many bytes to stay ahead of the job: enough for the current layer and the next one."""
_PIECE = 1 << 20


class ReadAhead:
    """Reads ``extents`` in order on a background thread, and discards the bytes."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = extents
        self._used = 0
        self._stopped = False
        self._changed = threading.Condition()

    def advance(self, count: int) -> None:
        """Report that the job has used ``count`` more bytes, so the thread may read on."""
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
        # Errors are ignored here. The thread that needs the bytes gets the same one and reports it.
        with closing(Reader()) as reader, suppress(WeightpressError):
            for file, offset, size in self._extents:
                if size < _PIECE:  # Small tensors are not read ahead.
                    position += size
                    continue
                for start in range(0, size, _PIECE):
                    if not self._wait_for(position + start):
                        return
                    if position + start >= self._used:
                        with reader.borrowing():
                            reader.read(file, offset + start, min(_PIECE, size - start))
                position += size

    def _wait_for(self, position: int) -> bool:
        """Wait until ``position`` is within the lead. Return False if the thread is to stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or position < self._used + _LEAD)
            return not self._stopped
