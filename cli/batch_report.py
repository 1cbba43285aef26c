"""The closing table of a batch, and the data of the page that compares its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.base.sizes import format_size
from ..core.base.text import printable
from ..core.batch import BatchItem
from ..core.reports.report import VERSION

_VERDICTS = {"loads": "yes", "wrong": "no", "unverified": "not verified"}


def batch_table(items: Sequence[BatchItem]) -> str:
    rows = [["Status", "Size", "Weight error", "Loads", "Output"], *map(_row, items)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(map(printable, lines))


def _row(item: BatchItem) -> list[str]:
    if (report := item.report) is None:
        return [item.status, "", "", "", str(item.job.output.path) if item.job else item.label]
    error = "" if report.error is None else f"{report.error:.2%}"
    loads = _VERDICTS[report.loader.verdict] if report.loader else ""
    return [item.status, format_size(report.output_bytes), error, loads, str(report.output)]


def batch_document(items: Sequence[BatchItem]) -> dict[str, Any]:
    """Like a report, it names no folders."""
    outputs, failures = [], []
    for item in items:
        if item.failure:
            failures.append({"job": item.label, **item.failure.to_dict("cli")})
        if item.report:
            figures = item.report.to_dict()
            del figures["tensors"]
            outputs.append(figures | {"status": item.status, "model": item.model})
    return {"version": VERSION, "kind": "batch", "outputs": outputs, "failures": failures}
