"""Keeping a recording on disk between its runs. Importing this module imports torch."""

from __future__ import annotations

import pickle
import random
from pathlib import Path

import numpy as np
import torch

from ..base.errors import Message, WeightpressError, explained
from ..disk.staging import staging
from .prompts import PromptLog
from .recorder import RecordedLayer, RecordedRuns
from .sums import InputSums, RowSample

_CLASSES = [
    RecordedRuns, RecordedLayer, InputSums, RowSample, PromptLog, Message, random.Random, frozenset,
    object, np.ndarray, np.dtype, type(np.dtype("f4")), np.zeros(1).__reduce__()[0],
]  # fmt: skip
"""All that a recording is made of. Loading one builds nothing else, so it runs no code."""


def save_runs(recorded: RecordedRuns, path: Path) -> None:
    with staging([path]) as area, explained("written", path):
        with area.path_of(path).open("wb") as file:
            torch.save(recorded, file)
        area.commit()


def load_runs(path: Path) -> RecordedRuns:
    """A file that cannot be loaded is deleted, so that the next fit starts its recording again."""
    try:
        with torch.serialization.safe_globals(_CLASSES):  # type: ignore[arg-type]
            recorded: RecordedRuns = torch.load(path, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        with explained("written", path):
            path.unlink(missing_ok=True)
        cause = "the unfinished recording was damaged, and is now deleted."
        raise WeightpressError(cause, "Start again.", path.name) from None
    return recorded
