"""YAML files, such as recipes and the configs of amax artefacts."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import yaml

from ..base import limits
from ..base.errors import PathLike, WeightpressError
from .documents import parse_json, unique_keys


class _Loader(yaml.BaseLoader):
    """Adds merge keys (``<<``) and a check for repeated keys to ``BaseLoader``.

    Like its base, it reads every scalar as text and ignores tags.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = self.construct_pairs(node, deep=True)  # type: ignore[no-untyped-call]
        if not all(isinstance(key, str) for key, _ in pairs):
            raise ValueError("a key is not text")
        mapping = unique_keys(pairs)
        merged = mapping.pop("<<") if isinstance(mapping.get("<<"), dict) else {}
        return mapping | {key: value for key, value in merged.items() if key not in mapping}


def parse_yaml(text: str, what: str, file: PathLike | None) -> dict[str, Any]:
    """Parse a YAML or JSON mapping. Numbers stay text, so the pattern ``1.10`` keeps its zero."""
    text = text.lstrip("\ufeff")
    with suppress(WeightpressError):  # YAML 1.1 is not quite a superset of JSON.
        return parse_json(text, what, file, parse_int=str, parse_float=str, parse_constant=str)
    limits.check(len(text), limits.YAML_CHARACTERS, "characters of YAML", file)
    try:
        documents = [item for item in yaml.load_all(text.expandtabs(2), _Loader) if item]
    except RecursionError:
        raise WeightpressError(f"{what} is nested too deeply.", "Correct it.", file) from None
    except (yaml.YAMLError, ValueError) as error:
        cause = f"{what} is not valid YAML: {' '.join(str(error).split())[:400]}."
        raise WeightpressError(cause, "Put patterns that hold * in quotes.", file) from error
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise WeightpressError(f"{what} is not one mapping of keys to values.", "Correct it.", file)
    return documents[0] if documents else {}
