"""Replacing one set of files with another, in a way that the next run can finish after a crash.

The new files wait in a work folder as ``N.partial``, and a journal there lists the old and the new
names. First all old files move into the work folder, starting with the index. Then the new files
move out of it, ending with the index. So the two sets never mix, and while the journal exists,
carrying out the remaining moves gives the complete new set.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..base.errors import WeightpressError, explained
from .documents import read_json

NAME = "journal"
_RETRY_PAUSES = (0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ()
"""Seconds between attempts to rename. Virus scanners and indexers briefly hold new files open."""
Move = tuple[Path, Path]


def staged_path(work: Path, number: int) -> Path:
    return work / f"{number}.partial"  # ComfyUI does not list files with this extension.


def rename(source: Path, target: Path) -> None:
    for pause in _RETRY_PAUSES:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    return os.replace(source, target)


def flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder, and some file systems cannot flush one.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_note(path: Path, document: object) -> None:
    """Write a small JSON file atomically: after a crash it is either complete or absent."""
    with path.with_suffix(".new").open("wb") as file:
        file.write(json.dumps(document).encode())
        file.flush()
        os.fsync(file.fileno())
    rename(path.with_suffix(".new"), path)
    flush_folder(path.parent)


def swap(work: Path, old: Sequence[str], new: Sequence[str]) -> None:
    """Replace the files named ``old`` with the staged files, which get the names ``new``.

    After an error the moves are undone. If that fails too, the journal stays for ``recover``.
    """
    leaving, arriving = _moves(work, old, new)
    begun: list[Move] = []
    try:
        with explained("written", work.parent):
            write_note(work / NAME, {"old": old, "new": new})
        _carry_out(leaving, work, begun)
        _carry_out(arriving, work, begun)
    except BaseException:
        with suppress(OSError):
            for source, target in reversed(begun):
                if not os.path.lexists(source):
                    rename(target, source)
            (work / NAME).unlink()
        raise
    with suppress(OSError):
        (work / NAME).unlink()


def recover(work: Path) -> None:
    """Finish the swap that an earlier run left in this work folder, if there is one."""
    if not (work / NAME).exists():
        return
    journal = read_json(work / NAME, "the journal")
    old, new = journal.get("old"), journal.get("new")
    if not (
        isinstance(old, list) and isinstance(new, list) and all(map(_is_plain_name, old + new))
    ):
        raise WeightpressError("its journal is damaged.", "Delete this folder.", work)
    leaving, arriving = _moves(work, old, new)
    waiting = [move for move in arriving if move[0].exists()]
    if waiting == arriving:  # No new file is in place yet, so some old ones may still be there.
        _carry_out([move for move in leaving if os.path.lexists(move[0])], work, [])
    _carry_out(waiting, work, [])
    (work / NAME).unlink()


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name == os.path.basename(name) and name.strip(". \0") != ""


def _moves(work: Path, old: Sequence[str], new: Sequence[str]) -> tuple[list[Move], list[Move]]:
    """Return the moves that take the old files away, and those that put the new ones in place."""
    leaving = [(work.parent / name, work / f"{n}.old") for n, name in enumerate(old)]
    arriving = [(staged_path(work, n), work.parent / name) for n, name in enumerate(new)]
    return leaving, arriving


def _carry_out(moves: Sequence[Move], work: Path, begun: list[Move]) -> None:
    for source, target in moves:
        begun.append((source, target))
        with explained("written", target if source.parent == work else source):
            rename(source, target)
        flush_folder(work.parent)  # The moves must reach the disk in this order.
