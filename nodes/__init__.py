"""The ComfyUI nodes: the only code that imports ComfyUI."""

from __future__ import annotations

from . import (
    advice,
    calibrate,
    check,
    files,
    fit,
    fit_routes,
    listing,
    measure,
    models,
    quantize,
    save,
)
from .comfy.routes import add_routes

_TITLES = {
    files.LoadCheckpointFP8: "Load Checkpoint (weightpress)",
    files.DequantizeToBF16: "Dequantize to BF16",
    quantize.QuantizeFP8Scaled: "Quantize to Scaled FP8",
    quantize.ApplyAmaxArtefact: "Apply Amax Artefact",
    save.SaveSafetensors: "Save Model (weightpress)",
    quantize.WeightpressQuantize: "Quantize (weightpress)",
    models.WeightpressToModel: "Checkpoint to Model",
    models.WeightpressToClip: "Checkpoint to CLIP",
    models.WeightpressFromModel: "Model to Checkpoint",
    models.WeightpressFromClip: "CLIP to Checkpoint",
    calibrate.WeightpressCalibrate: "Calibrate",
    calibrate.WeightpressSnapshot: "Calibration Snapshot",
    calibrate.WeightpressSaveAmax: "Save Calibration",
    calibrate.WeightpressLoadCalibration: "Load Calibration",
    files.WeightpressInspect: "Inspect Checkpoint",
    files.WeightpressCompare: "Compare Checkpoints",
    measure.WeightpressRecordCalls: "Record Calls",
    measure.WeightpressMeasure: "Measure Checkpoints",
    check.WeightpressCheckGpu: "Check My GPU",
    fit.WeightpressFitStep: "Fit Step",
}
# Saved workflows identify a node by its class name, so these classes must never be renamed.
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _TITLES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: title for node, title in _TITLES.items()}

add_routes({advice.ROUTE: advice.serve, listing.ROUTE: listing.serve, **fit_routes.ROUTES})
