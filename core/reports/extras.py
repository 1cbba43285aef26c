"""The small files that may be written with a model: its report and its recipe."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..output.replacing import has_content
from ..planning.recipes import recipe_text
from ..weights.plan import Plan
from .html import document_bytes, is_report
from .report import Report


class Extra(NamedTuple):
    """A small file that is written with a model, such as its report or its recipe."""

    path: Path
    make: Callable[[Report], bytes]
    is_earlier_copy: Callable[[Path], bool]
    """Whether an existing file is one that ``skip_existing`` may replace."""


def report_extra(path: Path) -> Extra:
    return Extra(
        path, lambda report: document_bytes(report.to_dict(), path, report.output.name), is_report
    )


def recipe_extra(path: Path, plan: Plan) -> Extra:
    recipe = recipe_text(plan, path).encode()
    return Extra(path, lambda report: recipe, lambda path: has_content(path, recipe))
