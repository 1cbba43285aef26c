"""Finding the model's weights among everything else that a trainer saved in a pickle."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import WeightpressError
from ..base.text import brief, some
from .unpickling import StandIn, View

TOP = "."
"""The ``weights_key`` that selects the outermost dict."""
_USUAL_KEYS = ("state_dict", "module", "model")
_DEEPEST = 8
_SAVE_ALONE = "Save the model's state_dict by itself, with plain tensors."
Keys = tuple[str, ...]


class StateDict(NamedTuple):
    """The weights that were found in a pickle, and the names of what was left out."""

    values: dict[str, View | float]
    left_out: list[str]
    alternatives: list[str]
    """The keys of the other dicts that could have been the weights."""


def find_state_dict(loaded: Any, weights_key: str | None, path: Path) -> StateDict:
    """Choose the dict that holds the weights. Optimizer states and whole modules are skipped."""
    contents = dict(_walk(loaded, (), set()))
    modules = [keys for keys, value in contents.items() if _is_module(value)]
    hidden = {keys for keys, value in contents.items() if _is_optimizer(value)} | set(modules)
    dicts = {
        keys: _children(value)
        for keys, value in contents.items()
        if _is_dict(value) and not any(keys[:depth] in hidden for depth in range(len(keys) + 1))
    }
    candidates = _candidates(dicts, _holds_matrix(contents.values()))
    if modules and weights_key is None and not any(map(_is_usual, candidates)):
        cause = f"it holds a {contents[modules[0]].name}, which is a whole module."
        raise WeightpressError(cause, _SAVE_ALONE, path)
    if not candidates:
        kind = "tensor" if isinstance(loaded, View) else getattr(loaded, "name", None)
        held = "no dict of weights" if dicts else f"a {kind or type(loaded).__name__}"
        raise WeightpressError(
            f"it holds {held}, where named tensors should be.", _SAVE_ALONE, path
        )
    if weights_key is None:  # If one dict is saved under two keys, keep only the first.
        distinct = {id(contents[keys]): keys for keys in reversed(candidates)}
        candidates = list(reversed(distinct.values()))
    keys = _choose(candidates, weights_key, path)
    chosen = dicts[keys]
    left_out = [
        name
        for depth, key in enumerate(keys)
        for name in _children(contents[keys[:depth]])
        if name != key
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
    return StateDict(values, left_out, [_key_path(other) for other in candidates if other != keys])


def _walk(value: Any, keys: Keys, seen: set[int]) -> Iterator[tuple[Keys, Any]]:
    """Yield ``value`` and each tensor, container and object in it, each with its path of keys."""
    yield keys, value
    if id(value) not in seen and len(keys) < _DEEPEST:
        seen.add(id(value))
        for key, child in _children(value).items():
            if isinstance(child, dict | list | tuple | StandIn):
                yield from _walk(child, (*keys, key), seen)


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, StandIn):
        states = [state for state in value.arguments if isinstance(state, dict)]
        value = value.entries or {key: item for state in states for key, item in state.items()}
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items() if isinstance(key, str | int)}
    return {str(n): item for n, item in enumerate(value)} if type(value) in (list, tuple) else {}


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, StandIn) and bool(value.entries))


def _is_module(value: Any) -> bool:
    return isinstance(value, StandIn) and "_modules" in _children(value)


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, dict | StandIn) and "param_groups" in _children(value)


def _is_usual(keys: Keys) -> bool:
    return bool(keys) and set(keys) <= set(_USUAL_KEYS)


def _is_foreign_tensor(value: Any) -> bool:
    """Whether this is a tensor or array that weightpress cannot read, such as a tensor subclass."""
    return isinstance(value, StandIn) and (
        "tensor" in value.name.lower() or value.name.endswith(("_reconstruct", "_frombuffer"))
    )


def _candidates(dicts: dict[Keys, dict[str, Any]], has_matrix: bool) -> list[Keys]:
    """List the dicts that hold a matrix, or in a pickle with none, other tensors or floats."""
    tests = [_holds_matrix] if has_matrix else [_holds_tensor, _holds_only_numbers]
    for test in tests:
        candidates = [keys for keys, entries in dicts.items() if test(entries.values())]
        if candidates:
            return candidates
    return []


def _holds_matrix(values: Collection[Any]) -> bool:
    """Whether any value may be a weight matrix. numpy arrays do not count: trainers log in them."""
    return any(
        len(value.shape) > 1
        if isinstance(value, View)
        else _is_foreign_tensor(value) and not value.name.startswith("numpy")
        for value in values
    )


def _holds_tensor(values: Collection[Any]) -> bool:
    return any(isinstance(value, View) or _is_foreign_tensor(value) for value in values)


def _holds_only_numbers(values: Collection[Any]) -> bool:
    """Whether all values are Python floats, as in the scale files of HunyuanVideo and AngelSlim."""
    return bool(values) and all(type(value) is float for value in values)


def _choose(candidates: list[Keys], weights_key: str | None, path: Path) -> Keys:
    listed = some(map(_key_path, candidates), 10)
    if weights_key is not None:
        for keys in candidates:
            if _key_path(keys) == weights_key:
                return keys
        cause = f"it has no weights under {brief(weights_key)}, but under: {listed}."
        raise WeightpressError(cause, "Give one of those in {weights_key}.", path)
    if len(candidates) == 1:
        return candidates[0]
    usual = list(filter(_is_usual, candidates))
    if usual:  # ComfyUI also looks for the weights under such keys.
        return min(usual, key=lambda keys: [_USUAL_KEYS.index(key) for key in keys])
    cause = f"several of its dicts could be the weights: {listed}."
    raise WeightpressError(
        cause,
        "Choose one with {weights_key}. Where there is no such option, put it through {convert}.",
        path,
    )


def _key_path(keys: Keys) -> str:
    return "/".join(keys) or TOP
