"""The ComfyUI nodes: the only code that imports ComfyUI, and only once a node is used.

Each node imports its step when it runs, which keeps ComfyUI's start short.
"""

from .calibrate import (
    WeightpressCalibrate,
    WeightpressLoadCalibration,
    WeightpressSaveAmax,
    WeightpressSnapshot,
)
from .convert import ApplyAmaxArtefact, DequantizeToBF16, QuantizeFP8Scaled
from .load import LoadCheckpointFP8
from .models import WeightpressFromClip, WeightpressFromModel, WeightpressToClip, WeightpressToModel
from .quantize import WeightpressQuantize
from .reports import WeightpressCompare, WeightpressInspect
from .save import SaveSafetensors
from .web_files import add_routes

_NODES = {
    LoadCheckpointFP8: "Load Checkpoint (weightpress)",
    DequantizeToBF16: "Dequantize to BF16",
    QuantizeFP8Scaled: "Quantize to Scaled FP8",
    ApplyAmaxArtefact: "Apply Amax Artefact",
    SaveSafetensors: "Save Safetensors",
    WeightpressQuantize: "Quantize (weightpress)",
    WeightpressToModel: "Checkpoint to Model",
    WeightpressToClip: "Checkpoint to CLIP",
    WeightpressFromModel: "Model to Checkpoint",
    WeightpressFromClip: "CLIP to Checkpoint",
    WeightpressCalibrate: "Calibrate",
    WeightpressSnapshot: "Calibration Snapshot",
    WeightpressSaveAmax: "Save Amax Artefact",
    WeightpressLoadCalibration: "Load Calibration",
    WeightpressInspect: "Inspect Checkpoint",
    WeightpressCompare: "Compare Checkpoints",
}
add_routes()

NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: title for node, title in _NODES.items()}
