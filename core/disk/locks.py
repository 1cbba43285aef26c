"""Locking a folder for one run. The operating system releases the lock if the process dies."""

from __future__ import annotations

import errno
import io
import os
import sys
from contextlib import suppress
from pathlib import Path

NAME = "lock"
_HELD = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)


class NoLocksError(OSError):
    """The file system does not support locks, as on some network drives."""


def acquire(folder: Path) -> io.FileIO | None:
    """Lock the folder and return the open lock file, or None if another run holds or removes it."""
    try:
        handle = io.FileIO(folder / NAME, "a")
    except FileNotFoundError:
        return None
    try:
        _lock(handle)
        if os.path.samestat(os.fstat(handle.fileno()), os.stat(folder / NAME)):
            return handle
    except OSError as error:
        if error.errno not in (*_HELD, errno.ENOENT):
            handle.close()
            raise NoLocksError from error
    handle.close()
    return None


def release(folder: Path, handle: io.FileIO) -> None:
    """Release the lock, and remove the folder if nothing else is in it."""
    # Windows cannot delete an open file, so close it first. For the same reason, the unlink
    # cannot remove a lock file that another run has opened in the meantime.
    if sys.platform == "win32":
        handle.close()
    with suppress(OSError):
        (folder / NAME).unlink()
        handle.close()
        folder.rmdir()
    handle.close()


def _lock(handle: io.FileIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(handle.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
