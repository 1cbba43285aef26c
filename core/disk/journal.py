"""Putting a set of files in place of another, so that the next run can finish what a crash cut off.

The new files wait in a work folder as ``N.partial``. The journal lists the old names and the new.
All the old files leave, the index first, before the new ones arrive, the index last. So the two
sets never mix, and as long as the journal exists, going on leads to the whole new set.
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
_PATIENCE = (0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ()
"""Virus scanners and the search indexer hold a new file open for a moment."""
Move = tuple[Path, Path]


def staged_path(work: Path, number: int) -> Path:
    return work / f"{number}.partial"  # The ending keeps it out of ComfyUI's lists.


def rename(source: Path, target: Path) -> None:
    for pause in _PATIENCE:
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
    """A small JSON file that is either whole on the disk or absent."""
    with path.with_suffix(".new").open("wb") as file:
        file.write(json.dumps(document).encode())
        file.flush()
        os.fsync(file.fileno())
    rename(path.with_suffix(".new"), path)
    flush_folder(path.parent)


def swap(work: Path, old: Sequence[str], new: Sequence[str]) -> None:
    """After an error the old set is back, or else the journal stays."""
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
    if not (work / NAME).exists():
        return
    journal = read_json(work / NAME, "the journal")
    old, new = journal.get("old"), journal.get("new")
    if not (isinstance(old, list) and isinstance(new, list) and all(map(_plain, old + new))):
        raise WeightpressError("its journal is damaged.", "Delete this folder.", work)
    leaving, arriving = _moves(work, old, new)
    waiting = [move for move in arriving if move[0].exists()]
    if waiting == arriving:
        _carry_out([move for move in leaving if os.path.lexists(move[0])], work, [])
    _carry_out(waiting, work, [])
    (work / NAME).unlink()


def _plain(name: object) -> bool:
    return isinstance(name, str) and name == os.path.basename(name) and name.strip(". \0") != ""


def _moves(work: Path, old: Sequence[str], new: Sequence[str]) -> tuple[list[Move], list[Move]]:
    leaving = [(work.parent / name, work / f"{n}.old") for n, name in enumerate(old)]
    return leaving, [(staged_path(work, n), work.parent / name) for n, name in enumerate(new)]


def _carry_out(moves: Sequence[Move], work: Path, begun: list[Move]) -> None:
    for source, target in moves:
        begun.append((source, target))
        with explained("written", target if source.parent == work else source):
            rename(source, target)
        flush_folder(work.parent)  # The order must hold on the disk too.
