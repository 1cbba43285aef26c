"""Finding the model's weights among everything else that a trainer saved in a pickle."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..messages import WeightpressError, brief, some
from .unpickling import StandIn, View

TOP = "."
"""The key of the outermost dict."""
_USUAL_KEYS = ("state_dict", "module", "model")
_DEEPEST = 8
_SAVE_ALONE = "Save the model's state_dict by itself, with plain tensors."
Keys = tuple[str, ...]


class StateDict(NamedTuple):
    values: dict[str, View | float]
    left_out: list[str]
    alternatives: list[str]
    """The keys of the other dicts that could have been the weights."""


def find_state_dict(loaded: Any, weights_key: str | None, path: Path) -> StateDict:
    dicts = dict(_dicts(loaded, (), set()))
    if not dicts:
        kind = loaded.name if isinstance(loaded, StandIn) else type(loaded).__name__
        kind = "tensor" if isinstance(loaded, View) else kind
        raise WeightpressError(f"it holds a {kind}, not named tensors.", _SAVE_ALONE, path)
    candidates = _candidates(dicts)
    keys = _choose(candidates, weights_key, dicts, path)
    chosen = dicts[keys]
    left_out = [
        name for depth, key in enumerate(keys) for name in dicts[keys[:depth]] if name != key
    ]
    only_numbers = _holds_only_numbers(chosen.values())
    values = {}
    for name, value in chosen.items():
        if only_numbers or isinstance(value, View):
            values[name] = value
        elif _is_foreign_tensor(value):
            cause = f"it is a {value.name}, which weightpress does not read."
            raise WeightpressError(cause, _SAVE_ALONE, path, name)
        else:
            left_out.append(name)
    return StateDict(values, left_out, [_spelled(other) for other in candidates if other != keys])


def _dicts(value: Any, keys: Keys, seen: set[int]) -> Iterator[tuple[Keys, dict[str, Any]]]:
    """Every dict within ``value`` with the keys that lead to it, other than an optimizer's."""
    entries = value.entries or None if isinstance(value, StandIn) else value
    if not isinstance(entries, dict) or id(entries) in seen or len(keys) > _DEEPEST:
        return
    seen.add(id(entries))
    if "param_groups" in entries:
        return
    named = {str(key): item for key, item in entries.items() if isinstance(key, str | int)}
    yield keys, named
    for key, item in named.items():
        yield from _dicts(item, (*keys, key), seen)


def _is_foreign_tensor(value: Any) -> bool:
    return isinstance(value, StandIn) and (
        "tensor" in value.name.lower() or value.name.endswith(("_reconstruct", "_frombuffer"))
    )


def _candidates(dicts: dict[Keys, dict[str, Any]]) -> list[Keys]:
    """The dicts that hold a matrix; failing that, any tensor; failing that, only numbers."""
    for test in (_holds_matrix, _holds_tensor, _holds_only_numbers):
        if found := [keys for keys, entries in dicts.items() if test(entries.values())]:
            return found
    return []


def _holds_matrix(values: Collection[Any]) -> bool:
    """A numpy array does not count, since trainers keep their logs in those."""
    return any(
        len(value.shape) > 1
        if isinstance(value, View)
        else _is_foreign_tensor(value) and not value.name.startswith("numpy")
        for value in values
    )


def _holds_tensor(values: Collection[Any]) -> bool:
    return any(isinstance(value, View) or _is_foreign_tensor(value) for value in values)


def _holds_only_numbers(values: Collection[Any]) -> bool:
    """HunyuanVideo and AngelSlim save their scales so."""
    return bool(values) and all(type(value) is float for value in values)


def _choose(
    candidates: list[Keys], weights_key: str | None, dicts: dict[Keys, dict[str, Any]], path: Path
) -> Keys:
    if not candidates:
        objects = [v.name for v in dicts[()].values() if isinstance(v, StandIn)]
        only = f", only objects such as {some(objects)}" if objects else ""
        raise WeightpressError(f"it holds no dict of tensors{only}.", _SAVE_ALONE, path)
    listed = some(map(_spelled, candidates), 10)
    if weights_key is not None:
        for keys in candidates:
            if _spelled(keys) == weights_key:
                return keys
        cause = f"it has no weights under {brief(weights_key)}, but under: {listed}."
        raise WeightpressError(cause, "Give one of those in {weights_key}.", path)
    if len(candidates) == 1:
        return candidates[0]
    usual = [keys for keys in candidates if keys and set(keys) <= set(_USUAL_KEYS)]
    if usual:  # ComfyUI takes these too.
        return min(usual, key=lambda keys: [_USUAL_KEYS.index(key) for key in keys])
    cause = f"several of its dicts could be the weights: {listed}."
    raise WeightpressError(cause, "Choose one with {weights_key}.", path)


def _spelled(keys: Keys) -> str:
    return "/".join(keys) or TOP
