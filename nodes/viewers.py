"""The nodes that show information and write nothing: Inspect and Compare."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..core.analysis.compare import compare_plans
from ..core.analysis.inspection import Inspection, inspect_with
from ..core.checkpoint import Checkpoint
from ..core.job import prepare
from ..core.opening import LoadOptions
from ..core.saving.options import SaveOptions
from .base import CHECKPOINT, InputTypes, Node, graph_errors, progress_bar, with_panel
from .host import capabilities


class _Viewer(Node):
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("The panel's summary, as text.",)


class WeightpressInspect(_Viewer):
    DESCRIPTION = (
        "Shows what a file is, where it loads, and what ComfyUI would get wrong in it, with the "
        "repair. After a quantize node it shows the plan and its exact size. It reads no weights."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = "Straight from Load Checkpoint for the file, or from a later node for its plan."
        return {"required": {"checkpoint": (CHECKPOINT, {"tooltip": tooltip})}}

    def run(self, checkpoint: Checkpoint) -> dict[str, Any]:
        source = checkpoint.opened.container
        with graph_errors():
            if source.loaded or checkpoint.steps or (source.part and not source.pipeline):
                options = SaveOptions(progress=progress_bar())
                job = prepare(checkpoint, options, capabilities.loader(source))
                report = job.report_with()
                notes = [
                    *report.notes,
                    *capabilities.notes_on(job.plan.formats, checkpoint.is_gguf),
                ]
                report = replace(report, notes=list(dict.fromkeys(notes)))
                return with_panel(report.to_dict("graph"), report.text("graph"))
            inspection = inspected(checkpoint)
        return with_panel(inspection.view("graph"), inspection.text("graph"))


def inspected(checkpoint: Checkpoint) -> Inspection:
    """What this ComfyUI makes of the file that a checkpoint was opened from."""
    source = checkpoint.opened.container
    options = LoadOptions(
        source_layout=source.source_layout, weights_key=source.weights_key, part=source.part or None
    )
    loader = capabilities.loader(source)
    inspection = inspect_with(loader, source.whole, options, capabilities.gpu())
    notes = capabilities.notes_on(checkpoint.opened.formats, checkpoint.is_gguf)
    unsaid = [note for note in notes if note not in inspection.messages]
    return replace(inspection, notes=[*inspection.notes, *unsaid])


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
            plans = [one.plan(capabilities.destination(one), progress_bar()) for one in (a, b)]
            comparison = compare_plans(plans[0], plans[1], "auto", progress_bar())
        return with_panel(comparison.to_dict(), str(comparison))
