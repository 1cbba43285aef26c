"""What the nodes share: the wire type, ways to describe inputs, errors, progress."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..core.base.errors import WeightpressError
from ..core.model.workers import Progress

CHECKPOINT, CALIBRATION = "WEIGHTPRESS_CHECKPOINT", "WEIGHTPRESS_CALIBRATION"
Input = tuple[Any, dict[str, Any]]
InputTypes = dict[str, dict[str, Any]]

CHECKPOINT_INPUT: Input = (CHECKPOINT, {"tooltip": "From Load Checkpoint (weightpress)."})


class Node:
    CATEGORY = "weightpress"
    FUNCTION = "run"
    RETURN_TYPES: tuple[str, ...] = (CHECKPOINT,)
    RETURN_NAMES: tuple[str, ...] = ("checkpoint",)
    OUTPUT_TOOLTIPS: tuple[str, ...] = ("A plan, not weights: Save Safetensors carries it out.",)


def choice(options: Iterable[str], tooltip: str) -> Input:
    listed = list(options)
    return listed, {"tooltip": tooltip} | ({"default": listed[0]} if listed else {})


def switch(tooltip: str) -> Input:
    return "BOOLEAN", {"default": False, "tooltip": tooltip}


def text(tooltip: str, multiline: bool = False) -> Input:
    return "STRING", {"default": "", "multiline": multiline, "tooltip": tooltip}


def with_panel(document: dict[str, Any], summary: str) -> dict[str, Any]:
    """The document goes as one string, which the frontend stores without looking into it."""
    ui = {"text": [summary], "weightpress": [json.dumps(document, separators=(",", ":"))]}
    return {"ui": ui, "result": (summary,)}


class NodeError(Exception):
    """One of our errors, with its remedy in terms of nodes and inputs."""


@contextmanager
def graph_errors() -> Iterator[None]:
    try:
        yield
    except WeightpressError as error:
        raise NodeError(error.message.text("graph")) from None


def progress_bar() -> Progress:
    """Drives the node's progress bar, and raises when the user presses Cancel."""
    import comfy.model_management
    import comfy.utils

    bar = comfy.utils.ProgressBar(1)

    def show(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, max(total, 1))

    return show
