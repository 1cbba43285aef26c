"""Telling the system which bytes will not be needed again.

Otherwise a job would fill the system's cache with tens of GB, which takes longer than the job's own
work, and pushes out the models that ComfyUI keeps there.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress


def open_in_order(path: str, flags: int) -> int:
    """An ``opener`` for a file that is read once. Windows then reuses its cache pages first."""
    return os.open(path, flags | getattr(os, "O_SEQUENTIAL", 0))


def forget(descriptor: int, offset: int = 0, size: int = 0) -> None:
    """On Linux, free the cache of these bytes, or of the whole file. Unflushed ones stay."""
    if sys.platform == "linux":
        with suppress(OSError):  # Some file systems take no advice.
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
