"""The node that asks the GPU which formats it runs, and how fast."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from ..core.architectures.layers import in_block, is_matrix
from ..core.checkpoint import Checkpoint
from .base import CHECKPOINT, InputTypes, Node, graph_errors, progress_bar
from .comfy import check_results, this_comfyui

_USUAL_SHAPE = 3072, 3072
_LARGEST_SIDE = 8192
_MULTIPLE = 256
"""Every format takes a layer whose sides are multiples of this."""


class WeightpressCheckGpu(Node):
    DESCRIPTION = (
        "Runs each format on your GPU for a moment, times it against 16 bits, and checks its "
        "result. The recommendations then go by that, and never choose a format that failed."
    )
    SEARCH_ALIASES = ("benchmark", "speed", "test gpu")
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("Each format's speed, or why it failed.",)

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = "The model at whose widths to check. With none, they are 3072 by 3072."
        return {"required": {}, "optional": {"checkpoint": (CHECKPOINT, {"tooltip": tooltip})}}

    @classmethod
    def IS_CHANGED(cls, **_: object) -> float:
        return float("nan")  # NaN never equals itself, so each run checks again.

    def run(self, checkpoint: Checkpoint | None = None) -> dict[str, Any]:
        from .comfy.gpu_check import check_formats

        shape, gpu = _main_shape(checkpoint), this_comfyui.device()
        with graph_errors():
            results = check_formats(shape, progress_bar())
            check_results.remember(gpu, results)
        lines = [f"{gpu.short_name}, with a layer of {shape[0]} by {shape[1]}:"]
        for format, (speed, failure) in results.items():
            outcome = f"{speed:.2f} times the speed of 16 bits" if speed else f"fails: {failure}"
            lines.append(f"{format:13}{outcome}")
        shown = "\n".join(lines)
        return {"ui": {"text": [shown]}, "result": (shown,)}


def _main_shape(checkpoint: Checkpoint | None) -> tuple[int, int]:
    """The shape that holds most of the model's weights, made to suit every format."""
    counts = Counter[tuple[int, ...]]()
    for name, weight in (checkpoint.opened.weights if checkpoint else {}).items():
        if is_matrix(weight) and in_block(name):
            counts[weight.shape] += math.prod(weight.shape)
    rows, columns = (
        min(side + -side % _MULTIPLE, _LARGEST_SIDE)
        for side in max(counts, key=counts.__getitem__, default=_USUAL_SHAPE)
    )
    return rows, columns
