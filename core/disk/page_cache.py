"""Keeping a job's bytes out of the system's cache.

Copying tens of GB through that cache takes as much CPU time as encoding them does. It also pushes
out the models that ComfyUI keeps there.
"""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress

from ...kernels.numbers import Array, aligned_empty

SECTOR = 4096
"""The offset, the size and the address of every uncached read or write are multiples of this."""


def aligned_bytes(count: int) -> Array:
    """Return an uninitialized array that an uncached read or write can use."""
    return aligned_empty((count,), "u1", SECTOR)


def open_uncached(path: str, mode: str) -> io.FileIO | None:
    """Open an existing file so that its bytes go straight between the disk and our memory.

    ``mode`` is "r" or "r+". The result is None where the file system cannot do that.
    """
    with suppress(OSError):
        return io.FileIO(path, mode, opener=_uncached)
    return None


def open_in_order(path: str, flags: int) -> int:
    """An ``opener`` for a file that is read in order. Windows then reuses its cache pages first."""
    return os.open(path, flags | getattr(os, "O_SEQUENTIAL", 0))


def forget(descriptor: int, offset: int = 0, size: int = 0) -> None:
    """On Linux, free the cache of these bytes, or of the whole file. Unflushed ones stay."""
    if sys.platform == "linux":
        with suppress(OSError):  # Some file systems take no advice.
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _GENERIC_READ, _GENERIC_WRITE = 0x80000000, 0x40000000
    _SHARE_READ_AND_WRITE, _OPEN_EXISTING, _NO_BUFFERING = 3, 3, 0x20000000
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.restype = wintypes.HANDLE

    def _uncached(path: str, flags: int) -> int:
        access = wintypes.DWORD(_GENERIC_READ | (_GENERIC_WRITE if flags & os.O_RDWR else 0))
        handle = _create_file(
            path, access, _SHARE_READ_AND_WRITE, None, _OPEN_EXISTING, _NO_BUFFERING, None
        )
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, flags)

elif sys.platform == "darwin":
    import fcntl

    def _uncached(path: str, flags: int) -> int:
        descriptor = os.open(path, flags)
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        return descriptor

else:

    def _uncached(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_DIRECT)
