"""Writing one file from several threads, in large blocks that bypass the system's cache."""

from __future__ import annotations

import errno
import io
import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from ...kernels.numbers import Array
from ..base.errors import explained
from . import page_cache

_BLOCK_BYTES = 8 << 20
_MOST_QUEUED = 2
_MOST_UNFINISHED = 8
"""With more blocks than this, the one that has waited longest is written with its gaps."""
_FLUSH_BYTES = 64 << 20


class Writable(Protocol):
    """Where the bytes of an output go: a file, or tensors in memory."""

    def write(self, offset: int, data: Array | bytes) -> None: ...

    def read(self, offset: int, size: int) -> bytes:
        """Return bytes that one earlier call of ``write`` wrote."""


@contextmanager
def sink_for(handle: io.FileIO, final: Path, divisor: int = 1) -> Iterator[Sink]:
    """Yield a sink for a new file, which is on the disk when the block ends.

    Its blocks, and so its memory, are smaller than usual by the ``divisor``.
    """
    block_bytes = max(_BLOCK_BYTES // divisor // page_cache.SECTOR, 1) * page_cache.SECTOR
    uncached = page_cache.open_uncached(os.fspath(handle.name), "r+")
    with uncached or nullcontext(), ThreadPoolExecutor(1, "weightpress-write") as writer:
        sink = Sink(_File(handle, uncached), final, writer, block_bytes)
        yield sink
        sink.finish()
    handle.truncate(sink.size)  # The last block was written in whole sectors.
    os.fsync(handle.fileno())


class _File:
    """Reads and writes whole sectors, past the cache if the file system allows that."""

    def __init__(self, cached: io.FileIO, uncached: io.FileIO | None) -> None:
        self._cached, self._handle = cached, uncached or cached
        self._unflushed = 0

    def read(self, offset: int, out: Array) -> None:
        self._transfer("readinto", offset, out)

    def write(self, offset: int, data: Array) -> None:
        self._transfer("write", offset, data)
        if self._handle is self._cached:
            self._unflushed += len(data)
            if self._unflushed >= _FLUSH_BYTES:
                self._unflushed = 0
                os.fsync(self._handle.fileno())
                page_cache.forget(self._handle.fileno())

    def _transfer(self, method: Literal["readinto", "write"], offset: int, sectors: Array) -> None:
        try:
            self._handle.seek(offset)
            rest = sectors.data
            while rest:
                if not (count := getattr(self._handle, method)(rest)):
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                rest = rest[count:]
        except OSError as error:
            if error.errno != errno.EINVAL or self._handle is self._cached:
                raise
            self._handle = self._cached  # Some drives refuse uncached access only now.
            self._transfer(method, offset, sectors)


class _Block:
    """One block of the file in memory."""

    def __init__(self, number: int, memory: Array) -> None:
        self.number, self.memory = number, memory
        self.missing = len(memory)
        self._filled: list[tuple[int, int]] = []

    def put(self, start: int, data: Array) -> None:
        self.memory[start : start + len(data)] = data
        self.missing -= len(data)
        self._filled.append((start, start + len(data)))

    def keep(self, count: int) -> None:
        """Say that the first ``count`` bytes of the memory have been read back from the file."""
        self._filled.append((0, count))

    def sectors(self) -> Array:
        """Return the sectors up to the last byte that was put in, with zeros in their gaps."""
        end = 0
        for start, stop in sorted(self._filled):
            if start > end:
                self.memory[end:start] = 0
            end = max(end, stop)
        sectors = self.memory[: end + -end % page_cache.SECTOR]
        sectors[end:] = 0
        return sectors


class Sink:
    """A file that several threads write, each at its own offsets.

    The bytes are gathered in blocks, and another thread writes the full ones. It writes them in
    order, because Windows would first fill a gap with zeros. If more bytes come for a block that
    has been written, it is read back first.
    """

    def __init__(
        self, file: _File, final: Path, writer: ThreadPoolExecutor, block_bytes: int
    ) -> None:
        self._file, self._final, self._writer, self._block_bytes = file, final, writer, block_bytes
        self._lock = threading.Lock()
        self._unfinished: dict[int, _Block] = {}
        """By their numbers, with the one that was used last at the end."""
        self._queued: deque[tuple[_Block, Future[None]]] = deque()
        self._written: dict[int, int] = {}
        """How many bytes of each block have been given to the writing thread."""
        self._spare: list[Array] = []
        self.size = 0

    def write(self, offset: int, data: Array | bytes) -> None:
        rest = np.frombuffer(data, np.uint8)
        with self._lock, explained("written", self._final):
            self.size = max(self.size, offset + len(rest))
            for number, start, count in self._pieces(offset, len(rest)):
                self._open(number).put(start, rest[:count])
                rest = rest[count:]
                while self._unfinished and self._unfinished[min(self._unfinished)].missing <= 0:
                    self._queue(min(self._unfinished))

    def read(self, offset: int, size: int) -> bytes:
        with self._lock, explained("written", self._final):
            return b"".join(self._read(*piece) for piece in self._pieces(offset, size))

    def finish(self) -> None:
        for number in sorted(self._unfinished):
            self._queue(number)
        self._wait()

    def _pieces(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """For each block that these bytes touch: its number, their start in it, and their count."""
        while size:
            number, start = divmod(offset, self._block_bytes)
            count = min(size, self._block_bytes - start)
            yield number, start, count
            offset, size = offset + count, size - count

    def _read(self, number: int, start: int, count: int) -> bytes:
        for block in (*self._unfinished.values(), *(block for block, _ in self._queued)):
            if block.number == number:
                return block.memory[start : start + count].tobytes()
        self._wait()
        skipped = start % page_cache.SECTOR
        sectors = page_cache.aligned_bytes(skipped + count + -(start + count) % page_cache.SECTOR)
        self._file.read(number * self._block_bytes + start - skipped, sectors)
        return sectors[skipped : skipped + count].tobytes()

    def _open(self, number: int) -> _Block:
        block = self._unfinished.pop(number, None) or self._load(number)
        self._unfinished[number] = block
        return block

    def _load(self, number: int) -> _Block:
        if len(self._unfinished) == _MOST_UNFINISHED:
            self._queue(next(iter(self._unfinished)))
        self._wait(_MOST_QUEUED)
        memory = self._spare.pop() if self._spare else page_cache.aligned_bytes(self._block_bytes)
        block = _Block(number, memory)
        if count := self._written.get(number):
            self._wait()
            self._file.read(number * self._block_bytes, memory[:count])
            block.keep(count)
        return block

    def _queue(self, number: int) -> None:
        self._wait(_MOST_QUEUED - 1)
        block = self._unfinished.pop(number)
        sectors = block.sectors()
        self._written[number] = len(sectors)
        writing = self._writer.submit(self._file.write, number * self._block_bytes, sectors)
        self._queued.append((block, writing))

    def _wait(self, most_queued: int = 0) -> None:
        """Take back the memory of the written blocks, and wait while more than these are left.

        If a write has failed, every call raises its error.
        """
        while self._queued and (len(self._queued) > most_queued or self._queued[0][1].done()):
            self._queued[0][1].result()
            self._spare.append(self._queued.popleft()[0].memory)
