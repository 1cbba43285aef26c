"""Refusing a loaded model whose file ComfyUI misreads, since its weights in memory are wrong."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...core.analysis.inspection import inspect_with
from ...core.base.errors import Message, WeightpressError
from ...core.containers import open_container
from ...core.opening import LoadOptions
from . import this_comfyui

_HARMLESS = ("container",)
"""The model is in memory, so some loader did open this kind of file."""
_UNDECIDED = ("unknown_method", "unreadable")
"""weightpress cannot decode such a file, but a newer ComfyUI may have."""


def check_loaded_file(path: Path) -> list[Message]:
    """Raise the fault that Inspect finds in the file. Return a warning if it cannot be judged."""
    try:
        comfyui = this_comfyui.asked_about(open_container(path))
        problems = inspect_with(comfyui, path, LoadOptions(), None).problems
    except WeightpressError as error:
        return [_unchecked(error.message)] if path.exists() else []
    faults = [one for one in problems if one.blocks_loading and one.kind not in _HARMLESS]
    for fault in faults:
        if fault.kind not in _UNDECIDED:
            cause = f"{fault.message.cause} So the model that ComfyUI loaded from it is wrong."
            remedy = (
                "Open the file with Load Checkpoint (weightpress) instead. Inspect Checkpoint says "
                "whether it can be repaired."
            )
            raise WeightpressError(cause, remedy, path, fault.message.tensor)
    return [_unchecked(fault.message) for fault in faults[:1]]


def _unchecked(message: Message) -> Message:
    cause = f"{message.cause} So it is not known whether ComfyUI loaded the file correctly."
    return replace(message, cause=cause, remedy="Sample from the result before you rely on it.")
