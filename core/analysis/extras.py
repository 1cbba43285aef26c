"""The small files that may be written with a model: its report and its recipe."""

from __future__ import annotations

from pathlib import Path

from ..job import Extra
from ..model.plan import Plan
from ..output.replacing import has_content
from ..planning.recipes import recipe_text
from .html_page import document_bytes, is_report


def report_extra(path: Path) -> Extra:
    return Extra(
        path, lambda report: document_bytes(report.to_dict(), path, report.output.name), is_report
    )


def recipe_extra(path: Path, plan: Plan) -> Extra:
    recipe = recipe_text(plan, path).encode()
    return Extra(path, lambda report: recipe, lambda path: has_content(path, recipe))
