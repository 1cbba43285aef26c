"""Sampling the user's own prompt and seed before and after, and comparing the results."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import WeightpressError, explained
from ..disk.documents import read_json
from ..disk.staging import write_file
from ..workflows.documents import graph_of
from ..workflows.folders import ModelFolders
from ..workflows.graph import Document, Link
from ..workflows.sampling import needed_for, result_of
from ..workflows.uses import uses_in
from .steps import Phase, PromptFailed, Request, step_node, store_key

Proof = dict[str, Any]
"""``before`` and ``after``, the ``psnr`` between them, and the ``failure`` if there is one.

Each side has ``picture``, ``seconds``, ``peak_ram``, ``peak_vram`` and ``fault``. If the original
did not run, ``before`` is None, and ``why_no_before`` says why.
"""
_METER, _RESULT = "weightpress_meter", "weightpress_result"


def prove(before: Document, after: Document, folders: ModelFolders, store: Path) -> Phase[Proof]:
    """A proof that succeeded is kept, and is not sampled again while nothing has changed."""
    keys = [_key(prompt, folders) for prompt in (before, after)]
    file = store / f"{store_key(keys, ())}.json"
    with suppress(WeightpressError):
        if (kept := read_json(file, "the proof")).keys() >= {"before", "after", "psnr"}:
            return kept
    proof: Proof = {"before": None, "after": None, "why_no_before": None, "psnr": None}
    frames = [store / f"{key}.npy" for key in keys]
    try:
        try:
            proof["after"] = yield from _sample(after, keys[1], "Sampling the new workflow")
        except PromptFailed as failure:
            return proof | {
                "failure": f"The new workflow does not run: {_without_folders(failure)}"
            }
        try:
            proof["before"] = yield from _sample(before, keys[0], "Sampling the original", True)
        except PromptFailed as failure:
            proof["why_no_before"] = _without_folders(failure)
        proof["psnr"] = _psnr(*frames)
    finally:
        for path in frames:
            with explained("written", path):
                path.unlink(missing_ok=True)
    fault = proof["after"]["fault"]
    proof["failure"] = fault and f"The new workflow's result is {fault}."
    if not fault:
        with write_file(file) as sink:
            sink.write(0, json.dumps(proof).encode())
    return proof


def _without_folders(failure: PromptFailed) -> str:
    """A proof is for sharing, and ComfyUI's errors may hold the paths of this PC."""
    return re.sub(r"""(\b[A-Za-z]:[\\/]|\\\\|(?<![\w.])/)[^\n'":]*[\\/]""", "", str(failure))


def _sample(prompt: Document, key: str, label: str, may_fail: bool = False) -> Phase[Any]:
    # ComfyUI first unloads its models and results, so that both sides do all the work.
    yield Request(label, {_METER: step_node("clear")})
    prompt = prompt | {_METER: step_node("meter")}
    answers = yield Request(label, _up_to_result(prompt, key), may_fail=may_fail)
    return answers[_RESULT]


def _up_to_result(prompt: Document, key: str) -> Document:
    result = result_of(graph_of(prompt))
    assert result
    wires = {"value": result, "after": Link(_METER, 0)}
    return needed_for(prompt, {_RESULT: step_node("result", wires, key=key)})


def _key(prompt: Document, folders: ModelFolders) -> str:
    needed = _up_to_result(prompt, "")
    settings = {id: [node["class_type"], node.get("inputs")] for id, node in needed.items()}
    files = (folders.find(use.kind, use.name) for use in uses_in(graph_of(needed)) if use.kind)
    values = (value for node in needed.values() for value in node.get("inputs", {}).values())
    pictures = (folders.find_input(value) for value in values if isinstance(value, str))
    return store_key(settings, filter(None, [*files, *pictures]))


def _psnr(before: Path, after: Path) -> float | None:
    """In dB, over some 8-bit frames. It is None if they are the same, or cannot be compared."""
    if not (before.is_file() and after.is_file()):
        return None
    a, b = (np.load(path) for path in (before, after))
    if a.shape != b.shape:
        return None
    squares = [np.mean(np.square(x.astype("f4") - y)) for x, y in zip(a, b, strict=True)]
    return 10 * math.log10(255**2 / np.mean(squares)) if any(squares) else None
