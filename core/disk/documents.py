"""Reading text and JSON files, in UTF-8 or in the UTF-16 that some editors on Windows write."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base import limits
from ..base.errors import PathLike, WeightpressError, explained
from ..base.text import brief
from .reader import absolute

_REMEDY = "Correct it, or download it again."
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_WRONG_FILES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself.",
    b"<!doctype": "it is a web page, not the file itself.",
    b"<html": "it is a web page, not the file itself.",
    b"<?xml": "it is a server's error page, not the file itself.",
    b"entry not found": "it is a server's error message, not the file itself.",
    b"invalid username or password": "it is a server's request to log in, not the file itself.",
    b"access to model": "it is a server's request to log in, not the file itself.",
    bytes(64): "it starts with zeros, as a download does that was never finished.",
}


def wrong_download(path: Path) -> str | None:
    """Say what the file is if it looks like a failed download, such as a web page. Else None."""
    with explained("read", path), path.open("rb") as handle:
        text = handle.read(256).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((cause for start, cause in _WRONG_FILES.items() if text.startswith(start)), None)


def read_text(path: Path) -> str:
    path = absolute(path)
    with explained("read", path), path.open("rb") as file:
        size = path.stat().st_size
        limits.check(size, limits.DOCUMENT_BYTES, "bytes", path)
        data = file.read(size or limits.DOCUMENT_BYTES)  # A pipe has no size.
    if size and (cause := wrong_download(path)):
        raise WeightpressError(cause, "Download it again.", path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise WeightpressError("it is not UTF-8 text.", "Save it as UTF-8.", path) from None


def unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a dict, and raise on a repeated key. Parsers would silently keep the last value."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {brief(key)} occurs twice")
    return mapping


def normalize_keys(document: Mapping[str, Any], what: str, file: PathLike | None) -> dict[str, Any]:
    """Normalize the top-level keys, so that ``Weight-Map`` becomes ``weight_map``."""
    keys = ("_".join(key.lower().replace("-", " ").split()) for key in document)
    try:
        return unique_keys(list(zip(keys, document.values(), strict=True)))
    except ValueError as error:
        raise WeightpressError(f"in {what}, {error}.", "Remove one.", file) from None


def parse_json(
    text: str | bytes, what: str, file: PathLike | None, tensor: str | None = None, **options: Any
) -> dict[str, Any]:
    """Parse a JSON object. ``what`` names it in errors, and ``options`` go to ``json.loads``."""
    if isinstance(text, str):
        _check_size(text, file)
    try:
        document = json.loads(text, object_pairs_hook=unique_keys, **options)
    except (ValueError, RecursionError) as error:
        cause = f"{what} is not valid JSON: {_fault(error)}."
        raise WeightpressError(cause, _REMEDY, file, tensor) from None
    if not isinstance(document, dict):
        raise WeightpressError(f"{what} is not a JSON object.", _REMEDY, file, tensor)
    return document


def _fault(error: Exception) -> str:
    """Say why JSON could not be parsed, and quote the text at that place."""
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    excerpt = error.doc[error.pos : error.pos + 20].partition("\n")[0].rstrip("\r")
    if not excerpt:
        return "it is empty or cut short"
    if excerpt[0] in "]}" and error.doc[: error.pos][-200:].rstrip().endswith(","):
        reason = "a comma must not come before"
    else:
        reason = f"{error.msg.lower().removesuffix(' at')}, at"
    return f"{reason} {excerpt!r} on line {error.lineno}"


def _check_size(text: str, file: PathLike | None) -> None:
    """Limit the number of values before parsing, which can take 20 times the text's memory."""
    if sum(map(text.count, "{[,")) <= limits.DOCUMENT_CONTAINERS:  # Even with those in strings.
        return
    text = _STRING.sub("", text)
    containers = text.count("{") + text.count("[")
    limits.check(containers, limits.DOCUMENT_CONTAINERS, "objects and lists", file)
    limits.check(text.count(","), limits.DOCUMENT_VALUES, "values", file)


def read_json(path: Path, what: str) -> dict[str, Any]:
    return parse_json(read_text(path), what, path)
