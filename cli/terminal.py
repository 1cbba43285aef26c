"""Printing to the terminal: progress bars, reports and other results."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ..core.base.errors import Message, WeightpressError

if TYPE_CHECKING:
    from ..core.reports.report import Report
    from ..core.weights.workers import Progress


def prepare_streams() -> None:
    """Make stdout and stderr safe to print any text to."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # It was closed when the program started.
            setattr(sys, name, Path(os.devnull).open("w", errors="backslashreplace"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):  # A Windows console may not be UTF-8.
            stream.reconfigure(errors="backslashreplace")


def say(text: str, stream: TextIO) -> OSError | None:
    """Print ``text``. If the stream is full or closed, return the error instead of raising it."""
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        # Python flushes the stream again at exit, and a failure then would change the exit code.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


def answer(text: str) -> None:
    """Print a command's main result, and raise an error if that fails.

    A closed pipe is not an error, because a reader such as ``head`` may stop early.
    """
    error = say(text, sys.stdout)
    # Windows reports a closed pipe as an invalid argument.
    if error and error.errno not in (errno.EPIPE, errno.EINVAL):
        raise WeightpressError(f"The answer cannot be printed: {error.strerror}.")


def show_report(report: Report, quiet: bool) -> None:
    """Print the summary and the notes. Warnings are printed even if ``quiet`` is set."""
    if not quiet and report.backend:
        say(report.summary("cli"), sys.stdout)
    for note in report.notes:
        show_note(note, quiet)
    if not quiet and not report.backend:  # In a dry run, the summary is the command's main result.
        answer(report.summary("cli"))


def show_note(note: Message, quiet: bool, prefix: str = "") -> None:
    if not note.is_note:
        say(f"Warning: {prefix}{note.text('cli')}", sys.stderr)
    elif not quiet:
        say(f"Note: {prefix}{note.text('cli')}", sys.stdout)


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Progress | None]:
    """Yield a callback that draws a progress bar, or None if no bar should be shown."""
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with ExitStack() as stack:
        bar = None

        def show(done: int, total: int) -> None:
            nonlocal bar
            if bar is None:  # Planning usually reads nothing, and then shows no bar.
                bar = tqdm(total=total, unit="B", unit_scale=True, leave=False, dynamic_ncols=True)
                stack.enter_context(bar)
            bar.total = total
            bar.update(done - bar.n)

        yield show
