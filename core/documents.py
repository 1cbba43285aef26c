"""JSON and YAML files, in the encodings that editors on Windows save them in."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import limits
from .files import absolute
from .messages import PathLike, WeightpressError, brief, explained

_REMEDY = "Correct it, or download it again."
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
_PIECE = 1 << 20


def wrong_download(path: Path) -> str | None:
    with explained("read", path), path.open("rb") as handle:
        text = handle.read(256).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((cause for start, cause in _WRONG_FILES.items() if text.startswith(start)), None)


def read_text(path: Path) -> str:
    path = absolute(path)
    with explained("read", path), path.open("rb") as file:
        limits.check(size := path.stat().st_size, limits.DOCUMENT_BYTES, "bytes", path)
        data = file.read(size or limits.DOCUMENT_BYTES)  # A pipe has no size.
    if size and (cause := wrong_download(path)):
        raise WeightpressError(cause, "Download it again.", path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Parsers let the last of two equal keys win, without a word."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {brief(key)} occurs twice")
    return mapping


def any_case(document: Mapping[str, Any], what: str, file: PathLike | None) -> dict[str, Any]:
    """With its own keys in lower case, and with underscores between their words."""
    spelled = ("_".join(key.lower().replace("-", " ").split()) for key in document)
    try:
        return unique_keys(list(zip(spelled, document.values(), strict=True)))
    except ValueError as error:
        raise WeightpressError(f"in {what}, {error}.", "Remove one.", file) from None


def parse_json(
    text: str | bytes, what: str, file: PathLike | None, tensor: str | None = None, **how: Any
) -> dict[str, Any]:
    if isinstance(text, str) and len(text) > limits.DOCUMENT_CONTAINERS:
        _check_size(text, file)
    try:
        document = json.loads(text, object_pairs_hook=unique_keys, **how)
    except (ValueError, RecursionError) as error:
        cause = f"{what} is not valid JSON: {_fault(error)}."
        raise WeightpressError(cause, _REMEDY, file, tensor) from None
    if not isinstance(document, dict):
        raise WeightpressError(f"{what} is not a JSON object.", _REMEDY, file, tensor)
    return document


def _fault(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if not (found := error.doc[error.pos : error.pos + 20].partition("\n")[0].rstrip("\r")):
        return "it is empty or cut short"
    comma = found[0] in "]}" and error.doc[: error.pos][-200:].rstrip().endswith(",")
    why = (
        "a comma must not come before" if comma else f"{error.msg.lower().removesuffix(' at')}, at"
    )
    return f"{why} {found!r} on line {error.lineno}"


def _check_size(text: str, file: PathLike | None) -> None:
    """Counted before parsing, since each value takes twenty times its text in memory."""
    bare = text.replace("\\\\", "").replace('\\"', "")
    containers = values = quotes = 0
    for start in range(0, len(bare), _PIECE):
        pieces = bare[start : start + _PIECE].split('"')
        outside = "".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        containers += outside.count("{") + outside.count("[")
        values += outside.count(",")
        limits.check(containers, limits.DOCUMENT_CONTAINERS, "objects and lists", file)
        limits.check(values, limits.DOCUMENT_VALUES, "values", file)


def read_json(path: Path, what: str) -> dict[str, Any]:
    return parse_json(read_text(path), what, path)


def parse_yaml(text: str, what: str, file: PathLike | None) -> dict[str, Any]:
    """A YAML (or JSON) mapping, with every scalar as text, so that ``1.10`` stays a pattern."""
    import yaml

    text = text.lstrip("\ufeff")
    limits.check(len(text), limits.DOCUMENT_BYTES, "characters", file)
    with suppress(WeightpressError):  # YAML 1.1 is not quite a superset of JSON.
        return parse_json(text, what, file, parse_int=str, parse_float=str, parse_constant=str)
    try:
        events = yaml.parse(text.expandtabs(2), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        documents = [document for document in _Builder(events, file).documents() if document]
    except (yaml.YAMLError, ValueError) as error:
        cause = f"{what} is not valid YAML: {' '.join(str(error).split())[:400]}."
        raise WeightpressError(cause, "Put patterns that hold * in quotes.", file) from error
    if documents and not (len(documents) == 1 and isinstance(documents[0], dict)):
        raise WeightpressError(f"{what} is not one mapping of keys to values.", _REMEDY, file)
    return documents[0] if documents else {}


class _Builder:
    """PyYAML's own has no bound on depth, or on what aliases expand to."""

    def __init__(self, events: Iterator[Any], file: PathLike | None) -> None:
        self._events, self._file = events, file
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if type(event).__name__ == "DocumentStartEvent":
                yield self._value(next(self._events), 0)

    def _value(self, event: Any, depth: int) -> Any:
        limits.check(depth, limits.YAML_DEPTH, "levels of nesting", self._file)
        kind, before = type(event).__name__, self._count
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise ValueError(
                    f"*{event.anchor} on line {event.start_mark.line + 1} is no anchor"
                )
            value, size = self._anchors[event.anchor]
        else:
            value, size = event.value if kind == "ScalarEvent" else self._items(depth), 1
            value = _mapping(value) if kind == "MappingStartEvent" else value
        self._count += size
        limits.check(
            self._count, limits.DOCUMENT_CONTAINERS, "values, aliases expanded", self._file
        )
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _items(self, depth: int) -> list[Any]:
        items = []
        while not type(event := next(self._events)).__name__.endswith("EndEvent"):
            items.append(self._value(event, depth + 1))
        return items


def _mapping(items: list[Any]) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in items[::2]):
        raise ValueError("a key is not text")
    own = unique_keys(list(zip(items[::2], items[1::2], strict=True)))
    merged = own.pop("<<") if isinstance(own.get("<<"), dict) else {}
    return own | {key: value for key, value in merged.items() if key not in own}
