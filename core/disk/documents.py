"""Reading text, JSON and YAML files, in UTF-8 or in the UTF-16 of some Windows editors."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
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
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        cause = f"{what} is not valid JSON: {reason}."
        raise WeightpressError(cause, _REMEDY, file, tensor) from None
    if not isinstance(document, dict):
        raise WeightpressError(f"{what} is not a JSON object.", _REMEDY, file, tensor)
    return document


def _check_size(text: str, file: PathLike | None) -> None:
    """Limit the number of values before parsing, which can take 20 times the text's memory."""
    if sum(map(text.count, "{[,")) <= limits.DOCUMENT_CONTAINERS:  # Counts those in strings too.
        return
    text = _STRING.sub("", text)
    containers = text.count("{") + text.count("[")
    limits.check(containers, limits.DOCUMENT_CONTAINERS, "objects and lists", file)
    limits.check(text.count(","), limits.DOCUMENT_VALUES, "values", file)


def read_json(path: Path, what: str) -> dict[str, Any]:
    return parse_json(read_text(path), what, path)


def parse_yaml(text: str, what: str, file: PathLike | None) -> dict[str, Any]:
    """Parse a YAML or JSON mapping. Numbers stay text, so the pattern ``1.10`` keeps its zero."""
    text = text.lstrip("\ufeff")
    with suppress(WeightpressError):  # YAML 1.1 is not quite a superset of JSON.
        return parse_json(text, what, file, parse_int=str, parse_float=str, parse_constant=str)
    limits.check(len(text), limits.YAML_CHARACTERS, "characters of YAML", file)
    import yaml

    class Loader(yaml.BaseLoader):
        """Reads every scalar as text and ignores tags, as its base does."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            return _yaml_mapping(self.construct_pairs(node, deep=True))  # type: ignore[no-untyped-call]

    try:
        documents = [item for item in yaml.load_all(text.expandtabs(2), Loader) if item]
    except RecursionError:
        raise WeightpressError(f"{what} is nested too deeply.", "Correct it.", file) from None
    except (yaml.YAMLError, ValueError) as error:
        cause = f"{what} is not valid YAML: {' '.join(str(error).split())[:400]}."
        raise WeightpressError(cause, "Put patterns that hold * in quotes.", file) from error
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise WeightpressError(f"{what} is not one mapping of keys to values.", "Correct it.", file)
    return documents[0] if documents else {}


def _yaml_mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a mapping with its merge key (``<<``) applied, and raise on a repeated key."""
    if not all(isinstance(key, str) for key, _ in pairs):
        raise ValueError("a key is not text")
    mapping = unique_keys(pairs)
    merged = mapping.pop("<<") if isinstance(mapping.get("<<"), dict) else {}
    return mapping | {key: value for key, value in merged.items() if key not in mapping}
