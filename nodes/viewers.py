"""The nodes that show information and write nothing: Inspect and Compare."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..core.analysis.compare import compare_plans
from ..core.analysis.inspection import inspect_with
from ..core.checkpoint import Checkpoint
from ..core.opening import LoadOptions
from ..core.output.files import place
from ..core.output.layout import lay_out
from ..core.saving.findings import report_of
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
            loader = capabilities.loader(source)
            destination = checkpoint.usual_destination(loader)
            plan = checkpoint.plan(destination, progress_bar())
            unloadable = capabilities.unloadable(plan.formats)
            if destination.is_gguf:
                unloadable += capabilities.gguf_pack_notes()
            if source.loaded or checkpoint.steps or (source.part and not source.pipeline):
                report = report_of(place(lay_out(plan, destination), None, ()))
                report = replace(report, notes=list(dict.fromkeys([*report.notes, *unloadable])))
                return with_panel(report.to_dict("graph"), report.text("graph"))
            options = LoadOptions(
                source_layout=source.source_layout,
                weights_key=source.weights_key,
                part=source.part or None,
            )
            inspection = inspect_with(loader, source.whole, options, capabilities.gpu())
        unsaid = [note for note in unloadable if note not in inspection.messages]
        inspection = replace(inspection, notes=[*inspection.notes, *unsaid])
        return with_panel(inspection.view("graph"), inspection.text("graph"))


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
