"""The route that gives a Quantize node its table of formats, before anything has run."""

from __future__ import annotations

from typing import Any

from ..core.analysis.format_table import format_table
from .base import NodeError, graph_errors
from .comfy import this_comfyui
from .comfy.routes import json_route
from .files import LoadCheckpointFP8
from .quantize import quantize_options

ROUTE = "/weightpress/advice"


def advice(request: dict[str, Any]) -> dict[str, Any]:
    """``request`` has the widgets' values of the Load node, the Quantize node and any like node.

    Files are found as the nodes find them, so only below ComfyUI's folders.
    """
    try:
        (checkpoint,) = LoadCheckpointFP8().run(**request["load"])
        values = _widget_values(request["quantize"])
        if request.get("like"):
            (values["like"],) = LoadCheckpointFP8().run(**request["like"])
        with graph_errors():
            options = quantize_options(**values)
            comfyui = this_comfyui.asked_quickly(checkpoint.opened.container)
            return format_table(checkpoint, options, comfyui, bool(request.get("brief")))
    except NodeError as error:
        return {"error": str(error)}


def _widget_values(given: dict[str, Any]) -> dict[str, Any]:
    """An input that takes a wire cannot be given here, since the core would take it for a path."""
    wires = ("checkpoint", "like", "calibration")
    return {name: value for name, value in given.items() if name not in wires}


serve = json_route(advice)
