"""Reading whole sectors of input files, past the system's cache where that is possible."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from contextlib import ExitStack

from ...kernels.numbers import Array
from . import page_cache
from .reader import Extent, InputFile


class SectorReader:
    """Keeps one file open at a time. Its errors are not explained, because nobody is shown them."""

    _cached: io.FileIO
    _uncached: io.FileIO | None

    def __init__(self) -> None:
        self._file: InputFile | None = None
        self._handles = ExitStack()

    def close(self) -> None:
        self._file = None
        self._handles.close()

    def read(self, file: InputFile, offset: int, runs: Sequence[Array], caches: bool) -> bool:
        """Fill the arrays one after another. Return whether the bytes went through the cache."""
        if file != self._file:
            self._open(file)
        if self._uncached and not caches:
            try:
                _fill(self._uncached, file, offset, runs)
                return False
            except OSError:  # Some drives refuse uncached access only now.
                self._uncached = None
        _fill(self._cached, file, offset, runs)
        return True

    def forget(self, extent: Extent) -> None:
        """Say that these bytes will not be read again."""
        if extent.file == self._file:
            page_cache.forget(self._cached.fileno(), extent.offset, extent.size)

    def _open(self, file: InputFile) -> None:
        self.close()
        file.check_unchanged()
        path = os.fspath(file.path)
        self._cached = self._handles.enter_context(io.FileIO(path, opener=page_cache.open_in_order))
        self._uncached = page_cache.open_uncached(path, "r")
        if self._uncached:
            self._handles.enter_context(self._uncached)
        self._file = file


def _fill(handle: io.FileIO, file: InputFile, offset: int, runs: Sequence[Array]) -> None:
    handle.seek(offset)
    for rest in (run.data for run in runs):
        while rest and offset < file.size:
            if not (count := handle.readinto(rest)):
                raise file.changed()
            rest, offset = rest[count:], offset + count
