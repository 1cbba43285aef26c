"""YAML files, such as recipes and the configs of amax artefacts."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import yaml

from ..base import limits
from ..base.errors import PathLike, WeightpressError
from .documents import parse_json, unique_keys


class _Loader(yaml.BaseLoader):
    """Reads every scalar as text and ignores tags, as its base does. It adds merges and a check."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = self.construct_pairs(node, deep=True)  # type: ignore[no-untyped-call]
        if not all(isinstance(key, str) for key, _ in pairs):
            raise ValueError("a key is not text")
        own = unique_keys(pairs)
        merged = own.pop("<<") if isinstance(own.get("<<"), dict) else {}
        return own | {key: value for key, value in merged.items() if key not in own}


def parse_yaml(text: str, what: str, file: PathLike | None) -> dict[str, Any]:
    """A YAML or JSON mapping, with every scalar as text, so that ``1.10`` stays a pattern."""
    text = text.lstrip("\ufeff")
    with suppress(WeightpressError):  # YAML 1.1 is not quite a superset of JSON.
        return parse_json(text, what, file, parse_int=str, parse_float=str, parse_constant=str)
    limits.check(len(text), limits.YAML_CHARACTERS, "characters of YAML", file)
    try:
        documents = [found for found in yaml.load_all(text.expandtabs(2), _Loader) if found]
    except RecursionError:
        raise WeightpressError(f"{what} is nested too deeply.", "Correct it.", file) from None
    except (yaml.YAMLError, ValueError) as error:
        cause = f"{what} is not valid YAML: {' '.join(str(error).split())[:400]}."
        raise WeightpressError(cause, "Put patterns that hold * in quotes.", file) from error
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise WeightpressError(f"{what} is not one mapping of keys to values.", "Correct it.", file)
    return documents[0] if documents else {}
