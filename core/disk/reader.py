"""Reading input files into reused buffers, with ordinary reads and no memory map."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array
from ..base.errors import PathLike, WeightpressError, explained, explanation

_OPEN_FILES = 4
_LONG_PATH = 180
"""Paths longer than this get Windows' extended form, which lifts its limit of 260 characters.

The margin leaves room for the file names that are appended later.
"""


def absolute(given: PathLike) -> Path:
    """Make a path absolute without resolving links.

    In Hugging Face's cache only the links have the real file names; their targets are hashes.
    """
    path = os.path.abspath(given)
    if os.name == "nt" and len(path) > _LONG_PATH and not path.startswith(("\\\\?", "\\\\.")):
        path = "\\\\?\\" + ("UNC" + path[1:] if path.startswith("\\\\") else path)
    return Path(path)


def identity(given: PathLike) -> object:
    """Return a key that is equal for all paths and links to one file, even if it does not exist."""
    path = absolute(given)
    with suppress(OSError):
        status = path.stat()
        if status.st_ino:  # Some network drives give every file the inode number 0.
            return status.st_dev, status.st_ino
    with suppress(OSError):
        path = Path(os.path.realpath(path))
    return os.path.normcase(path)


class InputFile(NamedTuple):
    """A file's path, with the size and modification time that it had when it was opened."""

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
    """A range of bytes in an input file."""

    file: InputFile
    offset: int
    size: int


class _Loans:
    """Counts the buffers in use. A ``with`` block gives back those that were taken inside it."""

    def __init__(self) -> None:
        self.taken = 0
        self._marks: list[int] = []

    def __enter__(self) -> None:
        self._marks.append(self.taken)

    def __exit__(self, *error: object) -> None:
        self.taken = self._marks.pop()


class Reader:
    """One thread's open files and buffers."""

    def __init__(self) -> None:
        self._handles: dict[InputFile, io.FileIO] = {}
        self._buffers: list[Array] = []
        self._loans = _Loans()
        self.opened: set[InputFile] = set()
        self.held: object = None
        """Keeps alive the band of a ``StridedTensor`` that this thread read last."""

    def close(self) -> None:
        self.held = None
        while self._handles:
            self._handles.popitem()[1].close()

    def borrowing(self) -> AbstractContextManager[None]:
        """Arrays from ``empty`` and ``read`` are valid until this block ends, and then reused."""
        return self._loans

    def empty(self, shape: tuple[int, ...], dtype: str = "u1") -> Array:
        """Return an uninitialized array in a reused buffer: see ``borrowing``."""
        element = np.dtype(dtype)
        count = math.prod(shape) * element.itemsize
        index = self._loans.taken
        if index == len(self._buffers):
            self._buffers.append(self._buffer(count))
        elif self._buffers[index].size < count:
            self._buffers[index] = self._buffer(count)
        self._loans.taken += 1
        return np.ndarray(shape, element, self._buffers[index])

    def read(self, file: InputFile, offset: int, count: int) -> Array:
        out = self.empty((count,))
        self.read_runs(file, [offset], [out])
        return out

    def read_runs(self, file: InputFile, offsets: Iterable[int], runs: Iterable[Array]) -> None:
        """Fill each byte array in ``runs`` from the corresponding offset in the file."""
        try:
            handle = self._handles.get(file) or self._open(file)
            for offset, run in zip(offsets, runs, strict=True):
                handle.seek(offset)
                rest = run.data
                while rest:
                    count = handle.readinto(rest)
                    if not count:
                        raise file.changed()
                    rest = rest[count:]
        except OSError as error:
            raise explanation(error, "read", file.path) from error

    def _buffer(self, count: int) -> Array:
        return np.empty(count, np.uint8)

    def _open(self, file: InputFile) -> io.FileIO:
        file.check_unchanged()
        self.opened.add(file)
        if len(self._handles) == _OPEN_FILES:
            self._handles.pop(next(iter(self._handles))).close()
        self._handles[file] = io.FileIO(os.fspath(file.path))
        return self._handles[file]
