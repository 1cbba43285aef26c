"""Writing a report as one HTML file, with the JavaScript modules that also draw it on a node."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from pathlib import Path
from typing import Any

from ..base.text import printable

_MODULES = (
    "text",
    "style",
    "outcome",
    "summary",
    "map",
    "table",
    "chart",
    "batch",
    "advice",
    "fit",
    "panel",
)
"""The modules are joined in this order, so each must come after those that it imports."""
_FOLDER = Path(__file__).parents[2] / "web" / "report"
_START = """
showReport(document.querySelector("main"), JSON.parse(document.getElementById("data").textContent));
"""
_OPENING = re.compile(
    rb"<noscript>This weightpress report|\A<!-- This is a weightpress report"
    rb'|\A{\s*"version": \d+,\s*"kind": "(conversion|batch|fit)",'
)
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline';
    script-src 'sha256-{digest}'">
<title>{title}</title>
<main style="max-width: 62em; margin: auto; font-size: 14px"></main>
<noscript>This weightpress report needs JavaScript.</noscript>
<script type="application/json" id="data">{data}</script>
<script type="module">{script}</script>
</html>
"""


def is_report(path: Path) -> bool:
    """Whether the file is a report that weightpress wrote, as HTML, JSON or Markdown."""
    try:
        with path.open("rb") as file:
            return bool(_OPENING.search(file.read(1024)))
    except OSError:
        return False


def document_bytes(document: dict[str, Any], path: Path, title: str) -> bytes:
    """The document as an HTML page if ``path`` ends in .html, and otherwise as JSON."""
    if path.suffix.lower() != ".html":
        return json.dumps(document, indent=2, allow_nan=False).encode() + b"\n"
    sources = ((_FOLDER / f"{name}.js").read_text("utf-8") for name in _MODULES)
    script = re.sub(r"^import .*\n", "", "".join(sources), flags=re.M) + _START
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=html.escape(printable(title)),
        data=json.dumps(document, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
    ).encode()
