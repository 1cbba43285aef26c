"""The ComfyUI nodes: the only code that imports ComfyUI, and only once a node is used."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from .web_files import add_routes

_NODES = {
    "LoadCheckpointFP8": ("load", "Load Checkpoint (weightpress)"),
    "DequantizeToBF16": ("convert", "Dequantize to BF16"),
    "QuantizeFP8Scaled": ("convert", "Quantize to Scaled FP8"),
    "ApplyAmaxArtefact": ("convert", "Apply Amax Artefact"),
    "SaveSafetensors": ("save", "Save Safetensors"),
    "WeightpressQuantize": ("quantize", "Quantize (weightpress)"),
    "WeightpressToModel": ("models", "Checkpoint to Model"),
    "WeightpressToClip": ("models", "Checkpoint to CLIP"),
    "WeightpressFromModel": ("models", "Model to Checkpoint"),
    "WeightpressFromClip": ("models", "CLIP to Checkpoint"),
    "WeightpressCalibrate": ("calibrate", "Calibrate"),
    "WeightpressSnapshot": ("calibrate", "Calibration Snapshot"),
    "WeightpressSaveAmax": ("calibrate", "Save Amax Artefact"),
    "WeightpressLoadCalibration": ("calibrate", "Load Calibration"),
    "WeightpressInspect": ("reports", "Inspect Checkpoint"),
    "WeightpressCompare": ("reports", "Compare Checkpoints"),
}
"""Each id is a class of that module."""


class _Deferred(type):
    """Stands for the node of its name, so that ComfyUI starts without importing the core."""

    def __getattr__(cls, name: str) -> Any:
        module = import_module(f".{_NODES[cls.__name__][0]}", __name__)
        node = getattr(module, cls.__name__)
        return node if name == "_node" else getattr(node, name)

    def __call__(cls) -> Any:
        return cls._node()


NODE_CLASS_MAPPINGS = {name: _Deferred(name, (), {}) for name in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {name: title for name, (_, title) in _NODES.items()}

add_routes()
