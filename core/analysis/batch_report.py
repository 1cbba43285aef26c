"""The closing table of a batch, and the data of the page that compares its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..base.sizes import format_size
from ..base.text import printable
from ..saving.batch import Job
from ..saving.report import VERSION

_VERDICTS = {"loads": "yes", "wrong": "no", "unverified": "not verified"}


def batch_table(jobs: Sequence[Job]) -> str:
    rows = [["Status", "Size", "Weight error", "Loads", "Output"], *map(_row, jobs)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(map(printable, lines))


def _row(job: Job) -> list[str]:
    if (report := job.report) is None:
        return [job.status, "", "", "", str(job.output.path) if job.output else job.label]
    error = "" if report.error is None else f"{report.error:.2%}"
    loads = _VERDICTS[report.loader.verdict] if report.loader else ""
    return [job.status, format_size(report.output_bytes), error, loads, str(report.output)]


def batch_document(jobs: Sequence[Job]) -> dict[str, Any]:
    """Like a report, it names no folders."""
    outputs, failures = [], []
    for job in jobs:
        if job.failure:
            failures.append({"job": job.label, **job.failure.to_dict("cli")})
        elif job.report:
            figures = job.report.to_dict()
            del figures["tensors"]
            outputs.append(figures | {"status": job.status, "model": job.model})
    return {"version": VERSION, "kind": "batch", "outputs": outputs, "failures": failures}
