"""The nodes that only look: at one checkpoint, or at two."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..core.checkpoint import Checkpoint
from ..core.compare import compare
from ..core.inspection import inspect
from ..core.reporting import report_of
from ..core.save import prepare
from ..core.weights import Stored
from . import host
from .base import CHECKPOINT, InputTypes, Node, graph_errors, progress_bar, with_panel


class _Viewer(Node):
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("The panel's summary, as text.",)


class WeightpressInspect(_Viewer):
    DESCRIPTION = (
        "Shows what a file is, where it loads, and what ComfyUI would get wrong in it, with the "
        "repair. After a quantize node it shows the plan and its exact size. It is instant."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = "Straight from Load Checkpoint for the file, or from a later node for its plan."
        return {"required": {"checkpoint": (CHECKPOINT, {"tooltip": tooltip})}}

    def run(self, checkpoint: Checkpoint) -> dict[str, Any]:
        source = checkpoint.container
        with graph_errors():
            if source.loaded or not all(isinstance(w, Stored) for w in checkpoint.weights.values()):
                plan = report_of(*prepare(checkpoint), {})
                plan = replace(plan, notes=[*plan.notes, *host.unloadable(checkpoint)])
                return with_panel(plan.to_dict("graph"), plan.text("graph"))
            found = inspect(
                source.path,
                source_layout=checkpoint.layout,
                gpu=host.gpu(),
                weights_key=source.weights_key,
            )
        found = replace(found, notes=[*found.notes, *host.unloadable(checkpoint)])
        return with_panel(found.view("graph"), found.text("graph"))


class WeightpressCompare(_Viewer):
    DESCRIPTION = (
        "Measures the weight error of b against a, layer by layer, whatever their formats. Either "
        "may be a plan that was never saved."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {
            "required": {
                "a": (CHECKPOINT, {"tooltip": "The reference, usually the unquantized model."}),
                "b": (CHECKPOINT, {"tooltip": "The checkpoint to measure."}),
            }
        }

    def run(self, a: Checkpoint, b: Checkpoint) -> dict[str, Any]:
        with graph_errors():
            comparison = compare(a, b, progress=progress_bar())
        return with_panel(comparison.to_dict(), str(comparison))
