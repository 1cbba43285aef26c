"""The node that decodes a quantized checkpoint."""

from __future__ import annotations

from typing import Any

from ..core.checkpoint import Checkpoint
from ..core.planning.convert import dequantize
from ..core.planning.options import DequantizeOptions
from .base import CHECKPOINT_INPUT, InputTypes, Node, graph_errors
from .inputs import inputs_for, keywords, other_inputs


class DequantizeToBF16(Node):
    DESCRIPTION = "Decodes every quantized layer. Other tensors stay as they are."
    SEARCH_ALIASES = ("convert", "gguf to safetensors")

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        required = {"checkpoint": CHECKPOINT_INPUT, **inputs_for(DequantizeOptions, "dtype")}
        return {"required": required, "optional": other_inputs(DequantizeOptions, required)}

    def run(self, checkpoint: Checkpoint, **values: Any) -> tuple[Checkpoint]:
        with graph_errors():
            return (dequantize(checkpoint, **keywords(DequantizeOptions, values)),)
