"""Recording one prompt of a fit. Importing this module imports torch.

Each prompt starts from the disk and ends there, so an interrupted one leaves no trace, and a fit
that goes on later gives the same statistics.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...core.base.errors import explained
from ...core.calibration.unfinished import load_runs, save_runs
from ...core.fitting.calibrating import MOST_STEPS
from ...core.fitting.steps import unfinished_path
from .recording_hooks import (
    SAMPLER_WRAPPER,
    Recording,
    is_clip,
    recording_clip,
    recording_model,
    recording_of,
)


class _OnePrompt(Recording):
    def __init__(self, module: Any, calibration: Path, runs: int) -> None:
        super().__init__(module)
        self.is_kept = False
        if runs:
            self.recorder.recorded = load_runs(unfinished_path(calibration, runs))

    @contextmanager
    def one_run(self) -> Iterator[None]:
        with nullcontext() if self.is_kept else super().one_run():
            yield


def start(given: Any, calibration: Path, runs: int) -> Any:
    """The model or the clip, recording on top of so many earlier prompts."""
    make = partial(_OnePrompt, calibration=calibration, runs=runs)
    if is_clip(given):
        return recording_clip(given, make)
    model = recording_model(given, make)
    model.add_wrapper_with_key(SAMPLER_WRAPPER, "weightpress_fewer_steps", _with_fewer_steps)
    return model


def keep(given: Any, calibration: Path, runs: int, all_runs: int) -> bool:
    """Write what has been recorded, and free its memory. Return whether there was anything."""
    recording = recording_of(given)
    if not (isinstance(recording, _OnePrompt) and recording.recorder.recorded.layers):
        return False
    if runs < all_runs:
        save_runs(recording.recorder.recorded, unfinished_path(calibration, runs))
    else:
        recording.recorder.snapshot().save(calibration)
    with explained("written", earlier := unfinished_path(calibration, runs - 1)):
        earlier.unlink(missing_ok=True)
    recording.is_kept = True
    recording.recorder.reset()
    return True


def _with_fewer_steps(executor: Any, guider: Any, sigmas: Any, *others: Any, **options: Any) -> Any:
    if len(sigmas) > MOST_STEPS + 1:
        sigmas = sigmas[torch.linspace(0, len(sigmas) - 1, MOST_STEPS + 1).round().long()]
    return executor(guider, sigmas, *others, **options)
