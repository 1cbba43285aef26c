"""Reading input files into reused buffers, with plain reads: no mapping."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array
from ..base.errors import PathLike, WeightpressError, explained

_OPEN_FILES = 4
_LONG_PATH = 180
"""Windows stops at 260 characters unless a path is in extended form, and names get added."""


def absolute(given: PathLike) -> Path:
    """Links stay unresolved: in Hugging Face's cache, only they have the files' names."""
    path = os.path.abspath(given)
    if os.name == "nt" and len(path) > _LONG_PATH and not path.startswith(("\\\\?", "\\\\.")):
        path = "\\\\?\\" + ("UNC" + path[1:] if path.startswith("\\\\") else path)
    return Path(path)


def identity(given: PathLike) -> object:
    """Equal for any two paths to one file, through links too, whether or not it exists yet."""
    path = absolute(given)
    with suppress(OSError):
        if (status := path.stat()).st_ino:  # Some network drives number every file 0.
            return status.st_dev, status.st_ino
    with suppress(OSError):
        path = Path(os.path.realpath(path))
    return os.path.normcase(path)


class InputFile(NamedTuple):
    """A file as it was when its header was read."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> InputFile:
        with explained("read", path):
            status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def check_unchanged(self) -> None:
        if InputFile.at(self.path) != self:
            raise self.changed()

    def changed(self) -> WeightpressError:
        return WeightpressError(
            "the file changed after it was opened.",
            "Wait until it is completely written, then run again.",
            self.path,
        )


class Extent(NamedTuple):
    file: InputFile
    offset: int
    size: int


class Reader:
    """One thread's open files and buffers."""

    def __init__(self) -> None:
        self._handles: dict[InputFile, io.FileIO] = {}
        self._buffers: list[Array] = []
        self._taken = 0
        self.opened: set[InputFile] = set()
        self.held: object = None
        """Something that was costly to read, kept alive while this thread may need it again."""

    def close(self) -> None:
        self.held = None
        while self._handles:
            self._handles.popitem()[1].close()

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Arrays that ``empty`` and ``read`` give inside this block are reused after it."""
        taken = self._taken
        try:
            yield
        finally:
            self._taken = taken

    def empty(self, shape: tuple[int, ...], dtype: str = "u1") -> Array:
        count = math.prod(shape) * np.dtype(dtype).itemsize
        if self._taken == len(self._buffers):
            self._buffers.append(self._buffer(count))
        elif self._buffers[self._taken].size < count:
            self._buffers[self._taken] = self._buffer(count)
        self._taken += 1
        return np.ndarray(shape, dtype, self._buffers[self._taken - 1])

    def read(self, file: InputFile, offset: int, count: int) -> Array:
        out = self.empty((count,))
        self.read_runs(file, [offset], [out])
        return out

    def read_runs(self, file: InputFile, offsets: Iterable[int], runs: Iterable[Array]) -> None:
        """Fill each array of bytes from its own place in the file."""
        with explained("read", file.path):
            handle = self._handle(file)
            for offset, run in zip(offsets, runs, strict=True):
                handle.seek(offset)
                rest = run.data
                while rest:
                    if not (got := handle.readinto(rest)):
                        raise file.changed()
                    rest = rest[got:]

    def _buffer(self, count: int) -> Array:
        return np.empty(count, np.uint8)

    def _handle(self, file: InputFile) -> io.FileIO:
        if file not in self._handles:
            file.check_unchanged()
            self.opened.add(file)
            if len(self._handles) == _OPEN_FILES:
                self._handles.pop(next(iter(self._handles))).close()
            self._handles[file] = io.FileIO(os.fspath(file.path))
        return self._handles[file]
