"""Timing commands in fresh processes."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float
    """The time until the output is on the disk."""
    peak: int
    """The peak resident memory, in bytes."""
    read: int
    """The bytes read from the disk and not from the page cache. It is 0 on Windows."""
    user: float
    system: float
    """The CPU's seconds in the program, and in the system for it."""
    error: float = 0.0
    floor: Run | None = None
    """The run straight after this one, which only reads the input and writes as many bytes."""


def files_of(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.iterdir())
    return [path] if path.exists() else []


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    for file in files_of(path):
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())


def warm(path: Path) -> None:
    """Read a file or a folder's files into the page cache."""
    buffer = bytearray(1 << 20)
    for file in files_of(path):
        with file.open("rb", buffering=0) as handle:
            while handle.readinto(buffer):
                pass


def evict(path: Path) -> None:
    """Drop a file or a folder's files from the page cache."""
    for file in files_of(path):
        with file.open("rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(
    command: Sequence[object], output: Path | None = None, environment: dict[str, str] | None = None
) -> Run:
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | (environment or {})
        )
        usage = _wait(process)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    if output:
        flush(output)
    return Run(time.perf_counter() - started, *usage)


def _wait(process: subprocess.Popen[bytes]) -> tuple[int, int, float, float]:
    """Wait for the process. Return its peak memory, the bytes from the disk, and its CPU times."""
    if sys.platform == "win32":
        import psutil

        peak, user, system = 0, 0.0, 0.0
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            try:  # A virtual environment's python.exe is only a launcher.
                family = [watched, *watched.children(recursive=True)]
                peak = max(peak, *(member.memory_info().peak_wset for member in family))
                times = [member.cpu_times() for member in family]
                user, system = sum(t.user for t in times), sum(t.system for t in times)
            except psutil.Error:
                pass
            time.sleep(0.02)
        return peak, 0, user, system
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak, usage.ru_inblock * 512, usage.ru_utime, usage.ru_stime
