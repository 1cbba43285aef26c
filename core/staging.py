"""Files are written under temporary names, and get their own only when all are complete."""

from __future__ import annotations

import io
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..kernels.numbers import Array
from .messages import WeightpressError, explained
from .sizes import format_size

_FLUSH_BYTES = 64 << 20


class Sink:
    """A file that several threads write, each at its own offsets."""

    def __init__(self, handle: io.FileIO, final: Path) -> None:
        self._handle, self._final = handle, final
        self._lock = threading.Lock()
        self._unflushed = 0
        self._flush_wanted = threading.Event()
        self._finished = False
        self._flush_error: OSError | None = None

    def write(self, offset: int, data: Array | bytes) -> None:
        rest = memoryview(data if isinstance(data, bytes) else data.data).cast("B")
        with self._lock, explained("written", self._final):
            self._unflushed += len(rest)
            self._handle.seek(offset)
            while rest:
                rest = rest[self._handle.write(rest) :]
            if self._unflushed >= _FLUSH_BYTES:
                self._unflushed = 0
                self._flush_wanted.set()

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """Keep the disk busy while the block computes, and end with everything on it."""
        thread = threading.Thread(target=self._flush_behind, name="weightpress-flush")
        thread.start()
        try:
            yield
        finally:
            self._finished = True
            self._flush_wanted.set()
            thread.join()
        if self._flush_error:
            raise self._flush_error
        os.fsync(self._handle.fileno())

    def _flush_behind(self) -> None:
        try:
            # A handle of its own: on Windows, a flush holds its handle's lock.
            with io.FileIO(self._handle.name, "r+") as handle:
                while self._flush_wanted.wait() and not self._finished:
                    os.fsync(handle.fileno())
                    self._flush_wanted.clear()
                    if self._finished:
                        return
        except OSError as error:
            self._flush_error = error


class Staging:
    def __init__(self, folder: Path) -> None:
        self._folder, self._token = folder, os.urandom(4).hex()
        self._staged: dict[Path, Path] = {}
        self._made: list[Path] = []

    def prepare(self, size: int) -> None:
        for folder in reversed([self._folder, *self._folder.parents]):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                self._made.append(folder)
        if size > (free := shutil.disk_usage(self._folder).free):
            cause = f"the output needs {format_size(size)}, but {format_size(free)} is free."
            remedy = "Free some space, or choose another disk with {output}."
            raise WeightpressError(cause, remedy, self._folder)

    def path_of(self, final: Path) -> Path:
        return self._staged[final]

    @contextmanager
    def create(self, final: Path) -> Iterator[Sink]:
        self._staged[final] = self._temporary(final, len(self._staged), "partial")
        with explained("written", final), io.FileIO(self._staged[final], "x") as handle:
            sink = Sink(handle, final)
            with sink.flushing():
                yield sink

    def commit(self, replaced: Sequence[Path]) -> None:
        """Give each file its name, in order of creation, in place of the files ``replaced``."""
        if len(self._staged) == 1 and set(replaced) <= set(self._staged):
            ((final, staged),) = self._staged.items()
            with explained("written", final):
                os.replace(staged, final)
        else:
            self._swap(replaced)
        self._made.clear()
        with suppress(OSError):  # Windows cannot open a folder, and needs no flush of one.
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def discard(self) -> None:
        for staged in self._staged.values():
            with suppress(OSError):
                staged.unlink()
        for folder in reversed(self._made):
            with suppress(OSError):
                folder.rmdir()

    def _swap(self, replaced: Sequence[Path]) -> None:
        """The old set leaves before the new one arrives, so the two never mix."""
        aside = [(old, self._temporary(old, number, "old")) for number, old in enumerate(replaced)]
        moves = [*aside, *((staged, final) for final, staged in self._staged.items())]
        done = []
        try:
            for source, target in moves:
                with explained("written", target if target in self._staged else source):
                    os.replace(source, target)
                done.append((source, target))
        except BaseException:
            for source, target in reversed(done):
                with suppress(OSError):
                    os.replace(target, source)
            raise
        for _, old in aside:
            with suppress(OSError):
                old.unlink()

    def _temporary(self, final: Path, number: int, ending: str) -> Path:
        # The ending keeps it out of ComfyUI's lists; the cut keeps it within the limit for names.
        return final.with_name(f"{final.name[:48]}.{self._token}-{number}.{ending}")


@contextmanager
def staging(folder: Path, size: int) -> Iterator[Staging]:
    """Room for ``size`` bytes in ``folder``. Whatever is not committed is removed."""
    area = Staging(folder)
    try:
        with explained("written", folder):
            area.prepare(size)
        yield area
    finally:
        area.discard()


@contextmanager
def write_file(path: Path, size: int = 0) -> Iterator[Sink]:
    """One file, which appears, or replaces the old one, if the block ends well."""
    with staging(path.parent, size) as area:
        with area.create(path) as sink:
            yield sink
        area.commit([])
