"""Writing output files in a work folder, and moving them into place when all are complete.

Each destination has one work folder beside it, which the run that writes there locks. So anything
in an unlocked work folder was left by a run that died: shards to resume from, a swap to finish, or
files to delete.

``tests/saving/test_interruption.py`` fails every write, flush and rename in turn, and resumes from
a copy of the folder before each such step. ``python tests/support/kills.py 200`` kills real runs.
"""

from __future__ import annotations

import fnmatch
import io
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..base.errors import WeightpressError, explained
from ..base.sizes import format_size
from . import journal
from .documents import read_json
from .sink import Sink, sink_for

LOCK_NAME = "lock"
_WORK_FOLDERS = ".weightpress-" + "[0-9a-f]" * 8
_WORK_FILE = re.compile(r"\d+\.(partial|done|old|new)|journal\.new")
_LONGEST_NAME = 255
# Locking is retried, since another run may hold the lock briefly to clean up the folder.
_LOCK_ATTEMPTS = 10
_LOCK_PAUSE_SECONDS = 0.05


class _NoLocksError(OSError):
    """The file system does not support locks, as on some network drives."""


class Staging:
    """The files of one output while they are being written.

    ``finals`` are their final paths, all in one folder, in the order in which ``commit`` moves the
    files there.
    """

    def __init__(self, work: Path, finals: Sequence[Path]) -> None:
        self._work = work
        self._staged = {final: journal.staged_path(work, n) for n, final in enumerate(finals)}
        self.kept: set[Path] = set()
        """The files that a killed run finished. They are kept even if this run fails."""

    def path_of(self, final: Path) -> Path:
        """Return where the file for ``final`` lies until it is committed."""
        return self._staged[final]

    def resume(self, keys: Mapping[Path, str]) -> dict[Path, Any]:
        """Keep the files that an earlier run finished under the same key. Return their results."""
        results, self.kept = {}, set()
        for final, key in keys.items():
            staged = self._staged[final]
            with suppress(WeightpressError, OSError, KeyError):
                note = read_json(staged.with_suffix(".done"), "the note")
                if note["key"] == _stamped(key, staged):
                    results[final] = note["result"]
                    self.kept |= {staged, staged.with_suffix(".done")}
        return results

    def make_room(self, size: int) -> None:
        """Delete leftover work files, and raise if fewer than ``size`` bytes are free."""
        _clear(self._work, self.kept)
        with explained("written", self._work.parent):
            free = shutil.disk_usage(self._work).free
        if size > free:
            cause = f"the output needs {format_size(size)}, but {format_size(free)} is free."
            remedy = "Free some space, or choose another disk with {output}."
            raise WeightpressError(cause, remedy, self._work.parent)

    @contextmanager
    def create(self, final: Path, divisor: int = 1) -> Iterator[Sink]:
        """See ``sink_for``."""
        with (
            explained("written", final),
            io.FileIO(self._staged[final], "x+") as handle,
            sink_for(handle, final, divisor) as sink,
        ):
            yield sink

    def finish(self, final: Path, key: str, result: object) -> None:
        """Record that a file is complete, so that ``resume`` finds it if this run is killed."""
        staged = self._staged[final]
        with explained("written", final):
            note = {"key": _stamped(key, staged), "result": result}
            journal.write_note(staged.with_suffix(".done"), note)

    def commit(self, replaced: Sequence[Path] = ()) -> None:
        """Move the files to their final paths, and remove the old files in ``replaced``."""
        if len(self._staged) == 1 and set(replaced) <= set(self._staged):
            ((final, staged),) = self._staged.items()
            with explained("written", final):
                journal.rename(staged, final)
            journal.flush_folder(final.parent)
        else:
            old = [path.name for path in replaced]
            new = [path.name for path in self._staged]
            journal.swap(self._work, old, new)
        self.kept.clear()


@contextmanager
def staging(finals: Sequence[Path], name: str | None = None) -> Iterator[Staging]:
    """Lock a work folder for ``finals``. What is not committed in the block is removed after it.

    Only one run at a time can write under one ``name``, which defaults to that of the first file.
    """
    folder = finals[0].parent
    name = name or finals[0].name
    for final in finals:  # Without this check, the job would fail only at its last step.
        if len(final.name) > _LONGEST_NAME:
            raise WeightpressError(
                "it cannot be written: its name is too long.", "Shorten it.", final
            )
    missing = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    try:
        with explained("written", folder):
            work, lock = _lock_work_folder(folder, name)
        area = Staging(work, finals)
        try:
            with explained("written", folder):
                journal.recover(work)
            clear_dead_work(folder, work)
            yield area
        finally:
            _clear(work, area.kept)
            _unlock(work, lock)
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def write_file(path: Path, size: int = 0) -> Iterator[Sink]:
    """Write one file, which appears or replaces the old one only if the block does not raise."""
    with staging([path]) as area:
        area.make_room(size)
        with area.create(path) as sink:
            yield sink
        area.commit()


def _lock_work_folder(folder: Path, name: str) -> tuple[Path, io.FileIO]:
    work = folder / f".weightpress-{zlib.crc32(ascii(name.casefold()).encode()):08x}"
    for _ in range(_LOCK_ATTEMPTS):
        work.mkdir(parents=True, exist_ok=True)
        if work.is_symlink():
            raise WeightpressError("it is a link, not a work folder.", "Delete it.", work)
        try:
            if lock := _try_lock(work):
                return work, lock
        except _NoLocksError:  # Use a folder with a random name, which other runs ignore.
            _unlock(work, io.FileIO(work / LOCK_NAME, "a"))
            work = work.with_name(f"{work.name}-{os.urandom(4).hex()}")
            work.mkdir()
            return work, io.FileIO(work / LOCK_NAME, "a")
        time.sleep(_LOCK_PAUSE_SECONDS)
    remedy = "Wait until it ends, or change {output}."
    raise WeightpressError("another run is writing it.", remedy, folder / name)


def _try_lock(work: Path) -> io.FileIO | None:
    """Lock a work folder and return the open lock file, or None if another run has the folder.

    The operating system releases the lock if the process dies. ``filelock.FileLock`` would not do,
    because on a drive with no locks it falls back to a marker file, which outlives a killed run.
    """
    from filelock import lock_descriptor

    try:
        handle = io.FileIO(work / LOCK_NAME, "a")
    except FileNotFoundError:
        return None
    try:
        is_locked = lock_descriptor(handle.fileno(), blocking=False)
    except OSError as error:
        handle.close()
        raise _NoLocksError from error
    # The run that held the lock may have deleted the file since it was opened here.
    with suppress(OSError):
        if is_locked and os.path.samestat(os.fstat(handle.fileno()), os.stat(work / LOCK_NAME)):
            return handle
    handle.close()
    return None


def _unlock(work: Path, handle: io.FileIO) -> None:
    """Release the lock, and remove the folder if nothing else is in it."""
    # Windows cannot delete an open file, so close it first. For the same reason, the unlink
    # cannot remove a lock file that another run has opened in the meantime.
    if sys.platform == "win32":
        handle.close()
    with suppress(OSError):
        (work / LOCK_NAME).unlink()
        handle.close()
        work.rmdir()
    handle.close()


def clear_dead_work(folder: Path, current: Path | None = None) -> int:
    """Clean the work folders of dead runs. Return the bytes of the shards that stay, to resume."""
    kept = 0
    with suppress(OSError):
        for name in fnmatch.filter(os.listdir(folder), _WORK_FOLDERS):
            if (work := folder / name) == current or work.is_symlink():
                continue
            with suppress(OSError):
                if lock := _try_lock(work):
                    try:
                        notes = list(work.glob("*.done"))
                        shards = [note.with_suffix(".partial") for note in notes]
                        sizes = [shard.stat().st_size for shard in shards if shard.exists()]
                        _clear(work, {*notes, *shards} if sizes else ())
                        kept += sum(sizes)
                    finally:
                        _unlock(work, lock)
    return kept


def _clear(work: Path, kept: Collection[Path]) -> None:
    """Delete the work files that are not in ``kept``.

    Nothing is deleted while a journal exists, since its files may be the only complete set.
    """
    with suppress(OSError):
        if (work / journal.NAME).exists():
            return
        for path in list(work.iterdir()):
            if _WORK_FILE.fullmatch(path.name) and path not in kept:
                with suppress(OSError):
                    path.unlink()


def _stamped(key: str, staged: Path) -> str:
    """Add the file's size and modification time to ``key``, to detect a changed file."""
    status = staged.stat()
    return f"{key} {status.st_size} {status.st_mtime_ns}"
