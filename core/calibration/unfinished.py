"""Keeping a recording on disk between its runs. Importing this module imports torch."""

from __future__ import annotations

import pickle
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base.errors import Message, WeightpressError, explained
from ..disk.staging import staging
from .prompts import PromptLog
from .recorder import RecordedLayer, RecordedRuns
from .sums import InputSums, RowSample

_OURS = {
    kind.__name__: kind
    for kind in (RecordedRuns, RecordedLayer, InputSums, RowSample, PromptLog, Message)
}
"""These are stored as dicts, because their modules' names depend on where the pack is installed."""
_CLASS_KEY = "__class__"
_OTHERS = [
    random.Random, frozenset, object, np.ndarray, np.dtype, type(np.dtype("f4")),
    np.zeros(1).__reduce__()[0],
]  # fmt: skip
"""Besides tensors, loading a recording builds only these, so it runs no code."""


def _as_dicts(value: Any, done: dict[int, Any]) -> Any:
    """``done`` keeps an object shared that several layers share."""
    if type(value) in _OURS.values():
        if id(value) not in done:
            done[id(value)] = _as_dicts(vars(value), done) | {_CLASS_KEY: type(value).__name__}
        return done[id(value)]
    if isinstance(value, dict):
        return {key: _as_dicts(item, done) for key, item in value.items()}
    return value


def _as_objects(value: Any, done: dict[int, Any]) -> Any:
    if not isinstance(value, dict):
        return value
    if id(value) not in done:
        fields = {key: _as_objects(item, done) for key, item in value.items() if key != _CLASS_KEY}
        done[id(value)] = fields
        if _CLASS_KEY in value:
            done[id(value)] = made = object.__new__(_OURS[value[_CLASS_KEY]])
            vars(made).update(fields)
    return done[id(value)]


def save_runs(recorded: RecordedRuns, path: Path) -> None:
    with staging([path]) as area, explained("written", path):
        with area.path_of(path).open("wb") as file:
            torch.save(_as_dicts(recorded, {}), file)
        area.commit()


def load_runs(path: Path) -> RecordedRuns:
    """A file that cannot be loaded is deleted, so that the next fit starts its recording again."""
    try:
        with torch.serialization.safe_globals(_OTHERS):  # type: ignore[arg-type]
            recorded: RecordedRuns = _as_objects(torch.load(path, weights_only=True), {})
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError):
        with explained("written", path):
            path.unlink(missing_ok=True)
        cause = "the unfinished recording was damaged, and is now deleted."
        raise WeightpressError(cause, "Start again.", path.name) from None
    return recorded
