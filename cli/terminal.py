"""What the commands show as they work, and when they are done."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..core.report import Report
    from ..core.workers import Progress


def show_report(report: Report, quiet: bool) -> None:
    if not quiet:
        print(report.summary(), flush=True)
    for note in report.notes:
        if note.advice and not quiet:
            print(f"Note: {note.text('cli')}", flush=True)
        elif not note.advice:
            print(f"Warning: {note.text('cli')}", file=sys.stderr)


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Progress | None]:
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(unit="B", unit_scale=True, leave=False, dynamic_ncols=True) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
