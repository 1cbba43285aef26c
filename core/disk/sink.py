"""Writing one file from several threads."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from ...kernels.numbers import Array
from ..base.errors import explained, explanation
from . import page_cache
from .background import in_background

_FLUSH_BYTES = 64 << 20
_SMALL_BYTES = 16 << 10
"""Copying this many bytes takes less time than a system call."""
_GATHERED_BYTES = 1 << 20


class Writable(Protocol):
    """Where the bytes of an output go: a file, or tensors in memory."""

    def write(self, offset: int, data: Array | bytes) -> None: ...

    def read(self, offset: int, size: int) -> bytes:
        """Return bytes that one earlier call of ``write`` wrote."""


class Sink:
    """A file that several threads write, each at its own offsets.

    Small writes that continue each other are gathered into one, so they may reach the file only at
    the end of ``flushing``.
    """

    def __init__(self, handle: io.FileIO, final: Path) -> None:
        self._handle, self._final = handle, final
        self._lock = threading.Lock()
        self._gathered = bytearray()
        self._gathered_at = 0
        self._unflushed = 0
        self._flush_wanted = threading.Event()
        self._finished = False
        self._flush_error: OSError | None = None

    def write(self, offset: int, data: Array | bytes) -> None:
        view = memoryview(data if isinstance(data, bytes) else data.data).cast("B")
        with self._lock:
            if len(view) > _SMALL_BYTES:
                self._write_gathered()
                self._write_now(offset, view)
                return
            count = len(self._gathered)
            if offset != self._gathered_at + count or count >= _GATHERED_BYTES:
                self._write_gathered()
                self._gathered_at = offset
            self._gathered += view

    def read(self, offset: int, size: int) -> bytes:
        with self._lock, explained("read", self._final):
            if 0 <= (start := offset - self._gathered_at) < len(self._gathered):
                return bytes(self._gathered[start : start + size])
            self._handle.seek(offset)
            return self._handle.read(size)

    def _write_gathered(self) -> None:
        if gathered := self._gathered:
            self._gathered = bytearray()
            self._write_now(self._gathered_at, memoryview(gathered))

    def _write_now(self, offset: int, rest: memoryview) -> None:
        self._unflushed += len(rest)
        try:
            self._handle.seek(offset)
            while rest:
                rest = rest[self._handle.write(rest) :]
        except OSError as error:
            raise explanation(error, "written", self._final) from error
        if self._unflushed >= _FLUSH_BYTES:
            self._unflushed = 0
            self._flush_wanted.set()

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """Flush in the background during the block, and at its end wait for the last bytes."""
        with in_background("flush", self._flush_behind, self._finish):
            yield
            self._write_gathered()
        if self._flush_error:
            raise self._flush_error
        os.fsync(self._handle.fileno())

    def _finish(self) -> None:
        self._finished = True
        self._flush_wanted.set()

    def _flush_behind(self) -> None:
        try:
            # Use a second handle, because on Windows a flush blocks writes through the same one.
            with io.FileIO(self._handle.name, "r+") as handle:
                while self._flush_wanted.wait() and not self._finished:
                    os.fsync(handle.fileno())
                    page_cache.forget(handle.fileno())
                    self._flush_wanted.clear()
                    if self._finished:
                        return
        except OSError as error:
            self._flush_error = error
