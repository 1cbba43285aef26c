"""Files are written in a work folder beside their place, and get their names when all are complete.

A destination has one work folder, which one run locks. So whatever an unlocked one holds was left
by a run that died: shards to resume from, a swap to finish, or rubbish.
"""

from __future__ import annotations

import io
import os
import re
import shutil
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..base.errors import WeightpressError, explained
from ..base.sizes import format_size
from . import journal, locks
from .documents import read_json
from .sink import Sink

_WORK_FOLDER = re.compile(r"\.weightpress-[0-9a-f]{8}")
_WORK_FILE = re.compile(r"\d+\.(partial|done|old|new)|journal\.new")
_LONGEST_NAME = 255
_TRIES, _PAUSE = 10, 0.05
"""Another run may hold the lock for a moment, only to see whether the folder is rubbish."""


class Staging:
    """``finals`` are the paths to fill, all in one folder, in the order in which they appear."""

    def __init__(self, work: Path, finals: Sequence[Path]) -> None:
        self._work = work
        self._staged = {final: journal.staged_path(work, n) for n, final in enumerate(finals)}
        self.kept: set[Path] = set()
        """What a killed run finished. It outlives a failure of this one."""

    def path_of(self, final: Path) -> Path:
        return self._staged[final]

    def resume(self, keys: Mapping[Path, str]) -> dict[Path, Any]:
        """The results of the files that were finished under the same key."""
        results = {}
        for final, key in keys.items():
            staged = self._staged[final]
            with suppress(WeightpressError, OSError, KeyError):
                note = read_json(staged.with_suffix(".done"), "the note")
                if note["key"] == _stamped(key, staged):
                    results[final] = note["result"]
                    self.kept |= {staged, staged.with_suffix(".done")}
        return results

    def make_room(self, size: int) -> None:
        _clear(self._work, self.kept)
        with explained("written", self._work.parent):
            free = shutil.disk_usage(self._work).free
        if size > free:
            cause = f"the output needs {format_size(size)}, but {format_size(free)} is free."
            remedy = "Free some space, or choose another disk with {output}."
            raise WeightpressError(cause, remedy, self._work.parent)

    @contextmanager
    def create(self, final: Path) -> Iterator[Sink]:
        with explained("written", final), io.FileIO(self._staged[final], "x") as handle:
            sink = Sink(handle, final)
            with sink.flushing():
                yield sink

    def finish(self, final: Path, key: str, result: object) -> None:
        staged = self._staged[final]
        with explained("written", final):
            note = {"key": _stamped(key, staged), "result": result}
            journal.write_note(staged.with_suffix(".done"), note)

    def commit(self, replaced: Sequence[Path] = ()) -> None:
        """Give each file its name, in place of the files ``replaced``."""
        if len(self._staged) == 1 and set(replaced) <= set(self._staged):
            ((final, staged),) = self._staged.items()
            with explained("written", final):
                journal.rename(staged, final)
            journal.flush_folder(final.parent)
        else:
            old, new = ([path.name for path in paths] for paths in (replaced, self._staged))
            journal.swap(self._work, old, new)
        self.kept.clear()


@contextmanager
def staging(finals: Sequence[Path], name: str | None = None) -> Iterator[Staging]:
    """Whatever is not committed is removed. Runs with one ``name`` exclude each other."""
    folder, name = finals[0].parent, name or finals[0].name
    for final in finals:  # Else only the last rename would find out.
        if len(final.name) > _LONGEST_NAME:
            raise WeightpressError(
                "it cannot be written: its name is too long.", "Shorten it.", final
            )
    missing = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    try:
        with explained("written", folder):
            work, lock = _own_work_folder(folder, name)
        area = Staging(work, finals)
        try:
            with explained("written", folder):
                journal.recover(work)
            _sweep(folder, work)
            yield area
        finally:
            _clear(work, area.kept)
            locks.release(work, lock)
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def write_file(path: Path, size: int = 0) -> Iterator[Sink]:
    """One file, which appears, or replaces the old one, if the block ends well."""
    with staging([path]) as area:
        area.make_room(size)
        with area.create(path) as sink:
            yield sink
        area.commit()


def _own_work_folder(folder: Path, name: str) -> tuple[Path, io.FileIO]:
    work = folder / f".weightpress-{zlib.crc32(ascii(name.casefold()).encode()):08x}"
    for _ in range(_TRIES):
        work.mkdir(parents=True, exist_ok=True)
        if work.is_symlink():
            raise WeightpressError("it is a link, not a work folder.", "Delete it.", work)
        try:
            if lock := locks.acquire(work):
                return work, lock
        except locks.NoLocksError:  # Then this run gets a folder that no other will look at.
            locks.release(work, io.FileIO(work / locks.NAME, "a"))
            work = work.with_name(f"{work.name}-{os.urandom(4).hex()}")
            work.mkdir()
            return work, io.FileIO(work / locks.NAME, "a")
        time.sleep(_PAUSE)
    remedy = "Wait until it ends, or change {output}."
    raise WeightpressError("another run is writing it.", remedy, folder / name)


def _sweep(folder: Path, own: Path) -> None:
    """Clear up after dead runs to other names, but for what one of them could resume from."""
    for work in folder.glob(".weightpress-*"):
        if work == own or not _WORK_FOLDER.fullmatch(work.name) or work.is_symlink():
            continue
        with suppress(OSError):
            if lock := locks.acquire(work):
                try:
                    notes = list(work.glob("*.done"))
                    shards = [note.with_suffix(".partial") for note in notes]
                    _clear(work, {*notes, *shards} if any(map(Path.exists, shards)) else ())
                finally:
                    locks.release(work, lock)


def _clear(work: Path, kept: Collection[Path]) -> None:
    """While a journal exists, the files that it names may be the only whole set."""
    with suppress(OSError):
        for path in [] if (work / journal.NAME).exists() else list(work.iterdir()):
            if _WORK_FILE.fullmatch(path.name) and path not in kept:
                with suppress(OSError):
                    path.unlink()


def _stamped(key: str, staged: Path) -> str:
    status = staged.stat()
    return f"{key} {status.st_size} {status.st_mtime_ns}"
