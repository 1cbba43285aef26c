"""Layers with ComfyUI's tensor names but no declaration, from ModelOpt, LightX2V and scripts."""

from __future__ import annotations

from ..formats.smoothed import ROLE, Smoothed
from ..weights.weights import Inputs, Stored
from .claims import TensorClaims
from .fp4 import SAY_WHICH, claim_nvfp4
from .scales import claim_scaled


def from_modelopt(claims: TensorClaims) -> bool:
    config = claims.quantization_config
    return "modelopt" in f"{config.get('quant_method')} {config.get('producer')}".lower()


def nvfp4_layout(claims: TensorClaims, name: str, declared: bool) -> str:
    """Decide which layout an NVFP4 layer has, or raise if the user must say.

    ComfyUI and ModelOpt use the same names and shapes, but order the bytes differently.
    """
    if claims.container.source_layout:
        return claims.container.source_layout
    if declared != from_modelopt(claims):
        return "comfy" if declared else "modelopt"
    said = "both ComfyUI's declaration and" if declared else "neither a declaration nor"
    cause = f"it is NVFP4 with {said} ModelOpt's config, and the bytes cannot tell its layout."
    claims.quirks["unknown_layout"].append(name)
    raise claims.error(name, cause, SAY_WHICH)


def read_modelopt(claims: TensorClaims) -> None:
    if from_modelopt(claims):
        read(claims)


def read(claims: TensorClaims) -> None:
    for layer, scale_name in claims.ending(".weight_scale"):
        with claims.attempt():
            name = f"{layer}.weight"
            inputs = Inputs(claims.take_input_scale(f"{layer}.input_scale"))
            if f"{scale_name}_2" not in claims.tensors:
                claim_scaled(claims, name, scale_name, inputs)
                continue
            scale, layer_scale = claims.take(scale_name, name), claims.take(f"{scale_name}_2", name)
            tensors = claims.take(name, scale_name), scale, layer_scale
            claim_nvfp4(claims, name, tensors, nvfp4_layout(claims, name, declared=False), inputs)


def read_column_scales(claims: TensorClaims) -> None:
    """Attach each ``pre_quant_scale`` to its layer, of any convention or not quantized at all."""
    for layer, scale_name in claims.ending(f".{ROLE}"):
        with claims.attempt():
            name = f"{layer}.weight"
            scale = claims.floats(scale_name, claims.tensors.pop(scale_name))
            inner = claims.layers.get(name) or Stored.plain(name, claims.take(name, scale_name))
            if not inner.floating:
                raise claims.error(name, f"it has a {ROLE}, but no scale for its codes.")
            convention = claims.conventions.get(name, claims.current)
            tensors = {**inner.tensors, ROLE: scale}
            claims.claim(name, inner.shape, Smoothed(inner.format), tensors, inner.inputs)
            claims.conventions[name] = convention
