"""What the phases of a fit ask ComfyUI to run, and the node that does our part of each prompt."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..base.errors import explained
from ..containers.base import Container
from ..loaders.comfyui import ComfyUI
from ..saving.options import SaveOptions
from ..workflows.graph import Document, Link

T = TypeVar("T")
STEP_NODE = "WeightpressFitStep"
ANSWER_KEY = "weightpress_fit"
"""The key of that node's answer among its outputs in ComfyUI's history."""
STORE = Path("weightpress", "fit")
"""The folder for statistics and proofs, below ComfyUI's output folder."""


class Request(NamedTuple):
    """One piece of work. It is either a prompt for ComfyUI, or a conversion."""

    label: str
    prompt: Document | None = None
    conversion: Callable[[SaveOptions, Callable[[Container], ComfyUI]], None] | None = None
    may_fail: bool = False


Answers = dict[str, Any]
"""The answer of each of our nodes in a prompt, by its id."""
Phase = Generator[Request, Answers, T]
"""Whoever runs a phase sends it the answers to each request, or throws ``PromptFailed`` into it."""


class PromptFailed(Exception):
    """ComfyUI refused a prompt, or a node of it failed. The message says why."""


def step_node(action: str, inputs: dict[str, Link] | None = None, **details: Any) -> Document:
    wires = {name: list(link) for name, link in (inputs or {}).items()}
    task = json.dumps({"action": action, **details})
    return {"class_type": STEP_NODE, "inputs": {"task": task, **wires}}


def answers_in(outputs: dict[str, Any]) -> Answers:
    """Our nodes' answers among the outputs of a prompt."""
    return {id: json.loads(ui[ANSWER_KEY][0]) for id, ui in outputs.items() if ANSWER_KEY in ui}


def store_key(settings: object, files: Iterable[Path]) -> str:
    """A name for a result, which changes if the settings or one of the files do."""
    stamps = []
    for path in files:
        with explained("read", path):
            stamps.append((path.name, path.stat().st_size, path.stat().st_mtime_ns))
    return hashlib.sha256(json.dumps([settings, stamps], sort_keys=True).encode()).hexdigest()[:24]


def unfinished_path(calibration: Path, runs: int) -> Path:
    """Where a recording lies after so many runs, until it has had them all."""
    return calibration.with_suffix(f".{runs}.runs")
