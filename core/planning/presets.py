"""The published lists of layers that users know from other tools."""

from __future__ import annotations

from collections.abc import Mapping

from ..comfyui.layers import is_matrix
from ..comfyui.loader import Loader
from ..model.weights import Weight
from .choices import Choice

_Z_IMAGE = ("norm", "embedder", "pad_token", "modulation", "final_layer")
PRESETS: dict[str, tuple[str, ...]] = {
    "all": (),
    "z-image": _Z_IMAGE,
    "z-image-qkv": (*_Z_IMAGE, "to_q", "to_k", "to_v"),
    "z-image-attention": (*_Z_IMAGE, "attention"),
    "text-encoder": ("norm", "embed_tokens"),
}
"""A preset quantizes every 2-D floating-point tensor whose name contains none of its words."""


def choices_by_preset(
    weights: Mapping[str, Weight], preset: str, format: str, loader: Loader
) -> dict[str, Choice]:
    choices = {}
    for name, weight in weights.items():
        if not (is_matrix(weight) or loader.role(name) == "experts"):
            reason: str | None = "not a matrix"
        elif word := next((word for word in PRESETS[preset] if word in name), None):
            reason = f"the preset keeps '{word}'"
        else:
            reason = loader.why_unscaled(name)
        choices[name] = Choice(None, reason) if reason else Choice(format)
    return choices
