"""The node through which a fit does its part of each prompt that it queues."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ..core.base.errors import WeightpressError
from ..core.fitting.steps import ANSWER_KEY, STORE
from ..core.saving.options import SaveOptions
from .base import InputTypes, Node, graph_errors, progress_bar, text
from .comfy import this_comfyui
from .fit_routes import waiting_conversion

_FROM_THE_MENU = "Choose Fit this workflow to my PC in the menu."


class WeightpressFitStep(Node):
    DESCRIPTION = (
        "Fit this workflow to my PC puts this into the prompts that it queues. It is not for use "
        "by hand."
    )
    DEV_ONLY = True  # The frontend then leaves it out of its lists.
    OUTPUT_NODE = True
    RETURN_TYPES = ("*",)
    RETURN_NAMES = ("value",)
    OUTPUT_TOOLTIPS = ("What the next step needs.",)

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {
            "required": {"task": text("What to do, as JSON.")},
            "optional": {
                "value": ("*", {"tooltip": "A model or a clip to record, or a result to judge."}),
                "after": ("*", {"tooltip": "What must have run first."}),
            },
        }

    @classmethod
    def IS_CHANGED(cls, **_: object) -> float:
        return float("nan")  # NaN never equals itself, so ComfyUI never skips the node.

    def run(self, task: str, value: Any = None, after: Any = None) -> dict[str, Any]:
        from .comfy import fit_proof, fit_recording

        answer: dict[str, Any] = {}
        with graph_errors():
            match _parsed(task):
                case {"action": "convert", "fit": str(fit)} if convert := waiting_conversion(fit):
                    convert(SaveOptions(progress=progress_bar()), this_comfyui.asked_about)
                case {"action": "record", "key": str(key), "run": int(run)}:
                    value = fit_recording.start(value, _stored(key, ".safetensors"), run)
                case {"action": "keep", "key": str(key), "run": int(run), "runs": int(runs)}:
                    path = _stored(key, ".safetensors")
                    answer["recorded"] = fit_recording.keep(value, path, run + 1, runs)
                case {"action": "clear"}:
                    fit_proof.clear_after_this_prompt()
                case {"action": "meter"}:
                    value = fit_proof.Meter()
                case {"action": "result", "key": str(key)}:
                    answer = after.stop() | fit_proof.judged(value, _stored(key, ".npy"))
                case _:
                    raise WeightpressError("This step belongs to no running fit.", _FROM_THE_MENU)
        return {"ui": {ANSWER_KEY: [json.dumps(answer)]}, "result": (value,)}


def _parsed(task: str) -> object:
    try:
        return json.loads(task)
    except ValueError:
        return None


def _stored(key: str, suffix: str) -> Path:
    import folder_paths

    if not re.fullmatch(r"[0-9a-f]{24}", key):
        raise WeightpressError("This step's key is not one that a fit makes.", _FROM_THE_MENU)
    return Path(folder_paths.get_output_directory()).absolute() / STORE / f"{key}{suffix}"
