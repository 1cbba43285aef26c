"""The nodes that convert between a checkpoint and ComfyUI's own MODEL and CLIP."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from ..core.base.errors import check_choice
from ..core.checkpoint import Checkpoint
from ..core.reports.report import Report
from .base import CHECKPOINT, CHECKPOINT_INPUT, InputTypes, Node, choice, graph_errors, text
from .comfy.upstream import GRAPH_INPUTS, nodes_before


class WeightpressToModel(Node):
    DESCRIPTION = (
        "Runs the conversion in memory and loads the result as the stock loader would load the "
        "saved file, to try or compare formats. It writes nothing."
    )
    RETURN_TYPES = ("MODEL",)
    RETURN_NAMES = ("model",)
    OUTPUT_TOOLTIPS = ("Samples exactly as the saved file would.",)

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {"required": {"checkpoint": CHECKPOINT_INPUT}}

    def run(self, checkpoint: Checkpoint) -> dict[str, Any]:
        from .comfy.to_model import load_model

        with graph_errors():
            return _shown(*load_model(checkpoint))


class WeightpressToClip(Node):
    DESCRIPTION = (
        "Runs the conversion of one to four text encoders in memory, and loads them as the stock "
        "CLIP loaders would load the saved files. It writes nothing."
    )
    RETURN_TYPES = ("CLIP",)
    RETURN_NAMES = ("clip",)
    OUTPUT_TOOLTIPS = ("Encodes exactly as the saved files would.",)

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        kind = choice(_clip_types(), "The model that it is for, as in Load CLIP.")
        other = CHECKPOINT, {"tooltip": "Another text encoder, for a model that takes several."}
        return {
            "required": {"checkpoint": CHECKPOINT_INPUT, "type": kind},
            "optional": {f"checkpoint_{number}": other for number in (2, 3, 4)},
        }

    def run(
        self, checkpoint: Checkpoint, type: str = "stable_diffusion", **others: Checkpoint | None
    ) -> dict[str, Any]:
        from .comfy.to_model import load_clip

        with graph_errors():
            check_choice("type", type, _clip_types())
            checkpoints = [checkpoint, *filter(None, (others[key] for key in sorted(others)))]
            return _shown(*load_clip(checkpoints, type))


class WeightpressFromModel(Node):
    DESCRIPTION = (
        "Turns a MODEL, with its LoRAs and merges, into a checkpoint to quantize or save. Each "
        "layer is patched in float32 when it is needed, so this takes little memory."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = "From a stock loader, quantized or not, after any LoRAs and merges."
        return {"required": {"model": ("MODEL", {"tooltip": tooltip})}, "hidden": GRAPH_INPUTS}

    def run(self, model: Any, graph: Any = None, unique_id: str | None = None) -> tuple[Checkpoint]:
        from .comfy.from_model import from_model

        nodes = nodes_before(graph, unique_id, ignored_inputs=("clip", "checkpoint"))
        with graph_errors():
            return (from_model(model, nodes),)


class WeightpressFromClip(Node):
    DESCRIPTION = (
        "Turns one text encoder of a CLIP, with its LoRAs and merges, into a checkpoint to "
        "quantize or save. Use one of these nodes for each encoder."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = "From a stock loader, quantized or not, after any LoRAs and merges."
        encoder = text("Which of several, such as clip_l or t5xxl. Empty: the largest.")
        return {
            "required": {"clip": ("CLIP", {"tooltip": tooltip})},
            "optional": {"encoder": encoder},
            "hidden": GRAPH_INPUTS,
        }

    def run(
        self, clip: Any, encoder: str = "", graph: Any = None, unique_id: str | None = None
    ) -> tuple[Checkpoint]:
        from .comfy.from_model import from_clip

        nodes = nodes_before(graph, unique_id, ignored_inputs=("model", "checkpoint"))
        with graph_errors():
            return (from_clip(clip, encoder.strip(), nodes),)


def _clip_types() -> list[str]:
    import comfy.sd

    names = [member.name.lower() for member in comfy.sd.CLIPType]
    return [*names[:1], "sdxl", *names[1:]]


def _shown(loaded: Any, reports: Sequence[Report]) -> dict[str, Any]:
    # Drop the first line of each report. It names the output file, and here there is none.
    summary = "\n\n".join(report.text("graph").partition("\n")[2] for report in reports)
    logging.info("weightpress:\n%s", summary)
    return {"ui": {"text": [summary]}, "result": (loaded,)}
