"""The nodes that open a checkpoint, decode it, and show what is in it."""

from __future__ import annotations

from typing import Any

from ..core.analysis.compare import compare_plans
from ..core.analysis.inspection import Inspection, inspect_with
from ..core.checkpoint import Checkpoint
from ..core.containers import locate, side_files
from ..core.containers.folders import DESCRIPTIONS
from ..core.hardware.machine import Machine
from ..core.job import prepare
from ..core.opening import LoadOptions, load
from ..core.planning.convert import dequantize
from ..core.planning.options import DequantizeOptions
from ..core.saving.options import SaveOptions
from .base import (
    CHECKPOINT,
    CHECKPOINT_INPUT,
    InputTypes,
    Node,
    choice,
    graph_errors,
    progress_bar,
    with_panel,
)
from .comfy import folders, this_comfyui
from .inputs import folded, inputs_for, keywords, other_inputs


class LoadCheckpointFP8(Node):
    DESCRIPTION = (
        "Opens a checkpoint: safetensors, shards, a pickle or GGUF, quantized or not. "
        "It reads only the header, so it is instant and takes no memory."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = (
            "A model or a pipeline in ComfyUI's model folders. A set of shards is listed once."
        )
        types: InputTypes = {
            "required": {"ckpt_name": choice(folders.checkpoints(), tooltip)},
            "optional": other_inputs(LoadOptions, ()),
        }
        return folded(types, "ckpt_name")

    @classmethod
    def IS_CHANGED(cls, ckpt_name: str | None = None, **_: object) -> str | float:
        if not isinstance(ckpt_name, str):
            return float("nan")  # A linked name is not known yet. NaN makes the node run again.
        path = folders.find_checkpoint(ckpt_name)
        if path.is_dir():
            return folders.stamp(sorted(path.glob("*/*")))
        files, index, _map = locate(path)
        beside = [*map(files[0].with_name, DESCRIPTIONS), side_files.map_file(files[0])]
        indexes = [index] if index else []
        return folders.stamp([*files, *indexes, *beside])

    def run(self, ckpt_name: str, **values: Any) -> tuple[Checkpoint]:
        with graph_errors():
            return (load(folders.find_checkpoint(ckpt_name), **keywords(LoadOptions, values)),)


class DequantizeToBF16(Node):
    DESCRIPTION = "Decodes every quantized layer. Other tensors stay as they are."
    SEARCH_ALIASES = ("convert", "gguf to safetensors")

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        required = {"checkpoint": CHECKPOINT_INPUT, **inputs_for(DequantizeOptions, "dtype")}
        optional = other_inputs(DequantizeOptions, required)
        return folded({"required": required, "optional": optional}, "dtype")

    def run(self, checkpoint: Checkpoint, **values: Any) -> tuple[Checkpoint]:
        with graph_errors():
            return (dequantize(checkpoint, **keywords(DequantizeOptions, values)),)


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
                report = prepare(
                    checkpoint, options, this_comfyui.asked_about(source)
                ).report_with()
                return with_panel(report.to_dict("graph"), report.text("graph"))
            inspection = inspected(checkpoint)
        return with_panel(inspection.view("graph"), inspection.text("graph"))


def inspected(checkpoint: Checkpoint) -> Inspection:
    """What this ComfyUI makes of the file that a checkpoint was opened from."""
    source = checkpoint.opened.container
    options = LoadOptions(
        source_layout=source.source_layout, weights_key=source.weights_key, part=source.part or None
    )
    return inspect_with(
        this_comfyui.asked_about(source), source.whole, options, Machine.of(this_comfyui.gpu())
    )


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
            plans = [
                one.plan(this_comfyui.asked_about(one.opened.container), progress_bar())
                for one in (a, b)
            ]
            comparison = compare_plans(plans[0], plans[1], "auto", progress_bar())
        return with_panel(comparison.to_dict(), str(comparison))
