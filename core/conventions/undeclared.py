"""ComfyUI's tensor names with no declaration: ModelOpt, LightX2V and many one-off scripts."""

from __future__ import annotations

from ..formats.smoothed import ROLE, Smoothed
from ..weights import Inputs, Stored
from .evidence import Evidence
from .fp4 import SAY_WHICH, claim_nvfp4
from .scales import claim_scaled


def from_modelopt(found: Evidence) -> bool:
    config = found.quantization_config
    return "modelopt" in f"{config.get('quant_method')} {config.get('producer')}".lower()


def nvfp4_layout(found: Evidence, name: str, declared: bool) -> str:
    """ComfyUI and ModelOpt use the same names and shapes for different bytes."""
    if found.layout:
        return found.layout
    if declared != from_modelopt(found):
        return "comfy" if declared else "modelopt"
    said = "both ComfyUI's declaration and" if declared else "neither a declaration nor"
    cause = f"it is NVFP4 with {said} ModelOpt's config, and the bytes cannot tell its layout."
    found.oddities["unknown_layout"].append(name)
    raise found.error(name, cause, SAY_WHICH)


def read_modelopt(found: Evidence) -> None:
    if from_modelopt(found):
        read(found)


def read(found: Evidence) -> None:
    for layer, scale_name in found.ending(".weight_scale"):
        with found.attempt():
            name = f"{layer}.weight"
            inputs = Inputs(found.take_input_scale(f"{layer}.input_scale"))
            if f"{scale_name}_2" not in found.tensors:
                claim_scaled(found, name, scale_name, inputs)
                continue
            scale, layer_scale = found.take(scale_name, name), found.take(f"{scale_name}_2", name)
            tensors = found.take(name, scale_name), scale, layer_scale
            claim_nvfp4(found, name, tensors, nvfp4_layout(found, name, declared=False), inputs)


def read_column_scales(found: Evidence) -> None:
    """``pre_quant_scale`` can sit on a layer of any convention, or on one left in 16 bits."""
    for layer, scale_name in found.ending(f".{ROLE}"):
        with found.attempt():
            name, scale = f"{layer}.weight", found.floats(scale_name, found.tensors.pop(scale_name))
            inner = found.layers.get(name) or Stored.plain(name, found.take(name, scale_name))
            if not inner.floating:
                raise found.error(name, f"it has a {ROLE}, but no scale for its codes.")
            convention = found.conventions.get(name, found.current)
            tensors = {**inner.tensors, ROLE: scale}
            found.claim(name, inner.shape, Smoothed(inner.format), tensors, inner.inputs)
            found.conventions[name] = convention
