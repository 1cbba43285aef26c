"""JSON and YAML files, in the encodings that editors on Windows save them in."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from .messages import PathLike, WeightpressError, brief, explained

_LARGEST = 100_000_000
_REMEDY = "Correct it, or download it again."


def read_text(path: Path) -> str:
    with explained("read", path), path.open("rb") as file:
        if path.stat().st_size > _LARGEST:
            raise WeightpressError("it is over 100 MB.", "Check that it is the right file.", path)
        data = file.read()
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


def parse_json(
    text: str | bytes, what: str, file: PathLike | None, tensor: str | None = None
) -> dict[str, Any]:
    try:
        document = json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        cause = f"{what} is not valid JSON: {error}."
        raise WeightpressError(cause, _REMEDY, file, tensor) from error
    if not isinstance(document, dict):
        raise WeightpressError(f"{what} is not a JSON object.", _REMEDY, file, tensor)
    return document


def read_json(path: Path, what: str) -> dict[str, Any]:
    return parse_json(read_text(path), what, path)


def parse_yaml(text: str, what: str, file: PathLike | None) -> dict[Any, Any]:
    """A YAML (or JSON) mapping, with every scalar as text, so that ``1.10`` stays a pattern."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            return unique_keys(self.construct_pairs(node, deep=True))

    try:
        document = yaml.load(text.lstrip("\ufeff").expandtabs(2), Loader)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        cause = f"{what} is not valid YAML: {' '.join(str(error).split())}."
        raise WeightpressError(cause, "Put patterns that hold * in quotes.", file) from error
    if document and not isinstance(document, dict):
        raise WeightpressError(f"{what} is not a mapping of keys to values.", _REMEDY, file)
    return document or {}
