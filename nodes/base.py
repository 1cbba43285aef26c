"""What the nodes share: their link types, input helpers, errors and the progress bar."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..core.base.errors import WeightpressError
from ..core.weights.workers import Progress

CHECKPOINT = "WEIGHTPRESS_CHECKPOINT"
CALIBRATION = "WEIGHTPRESS_CALIBRATION"
Input = tuple[Any, dict[str, Any]]
InputTypes = dict[str, dict[str, Any]]

CHECKPOINT_INPUT: Input = (CHECKPOINT, {"tooltip": "From Load Checkpoint (weightpress)."})
NEW_FILES = {"weightpress_new_files": [True]}
"""In a node's output, this makes the browser refresh its lists of files."""


class Node:
    CATEGORY = "weightpress"
    FUNCTION = "run"
    RETURN_TYPES: tuple[str, ...] = (CHECKPOINT,)
    RETURN_NAMES: tuple[str, ...] = ("checkpoint",)
    OUTPUT_TOOLTIPS: tuple[str, ...] = ("A plan, not weights: Save Model carries it out.",)


def choice(options: Iterable[str], tooltip: str) -> Input:
    """A drop-down list whose default is its first option."""
    listed = list(options)
    settings = {"tooltip": tooltip}
    if listed:
        settings["default"] = listed[0]
    return listed, settings


def switch(tooltip: str) -> Input:
    return "BOOLEAN", {"default": False, "tooltip": tooltip}


def text(tooltip: str, multiline: bool = False) -> Input:
    return "STRING", {"default": "", "multiline": multiline, "tooltip": tooltip}


def with_panel(document: dict[str, Any], summary: str) -> dict[str, Any]:
    """The result of a node that shows ``document`` in its panel and outputs ``summary``.

    The document is sent as one JSON string, so that the frontend stores it without processing it.
    """
    ui = {"text": [summary], "weightpress": [json.dumps(document, separators=(",", ":"))]}
    return {"ui": ui, "result": (summary,)}


class NodeError(Exception):
    """A ``WeightpressError`` whose remedy is worded in terms of nodes and their inputs."""


@contextmanager
def graph_errors() -> Iterator[None]:
    """Turn each ``WeightpressError`` into a ``NodeError``."""
    try:
        yield
    except WeightpressError as error:
        raise NodeError(error.message.without_folder().text("graph")) from None


def progress_bar() -> Progress:
    """A callback that updates the node's progress bar, and raises when the user presses Cancel."""
    import comfy.model_management
    import comfy.utils

    bar = comfy.utils.ProgressBar(1)

    def show(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, max(total, 1))

    return show
