"""Giving the sensitive layers of a model more bits than the format that was asked for has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..architectures.layers import (
    is_matrix,
    is_modulation,
    is_output_projection,
    is_value_projection,
    sensitive_layers,
)
from ..formats import FORMATS, is_gguf
from ..formats.mixes import MIXES, Mix
from ..loaders.profile import LoaderProfile
from ..weights.weights import Weight
from .choices import Choice


def in_format(layers: Sequence[str], format: str) -> dict[str, Choice]:
    """The choices for these layers, in a format or a mix.

    In ComfyUI's formats below 8 bits, the sensitive layers get the fallback. A plain GGUF type is
    the same in every layer.
    """
    if format in MIXES:
        return _in_mix(layers, MIXES[format])
    choices = dict.fromkeys(layers, Choice(format))
    if FORMATS[format].packed and not is_gguf(format):
        for name, why in sensitive_layers(layers).items():
            choices[name] = Choice(FORMATS[format].fallback, why)
    return choices


def eight_bit_format(format: str) -> str | None:
    """The format for a layer that needs 8 bits, in a model that is otherwise in ``format``."""
    if is_gguf(format):
        return "q8_0"
    return FORMATS[format].fallback if FORMATS[format].packed else format


def _in_mix(layers: Sequence[str], mix: Mix) -> dict[str, Choice]:
    near_ends = sensitive_layers(layers)
    choices = dict.fromkeys(layers, Choice(mix.base))
    for name in layers:
        if is_modulation(name):
            if mix.size == "l":
                choices[name] = Choice(mix.above(1), "the mix gives modulation more bits")
        elif name in near_ends:
            wider = mix.above(1 if mix.size == "s" else 2)
            choices[name] = Choice(wider, "the mix gives more bits near the first and last blocks")
        elif mix.size != "s" and (is_output_projection(name) or is_value_projection(name)):
            wider = mix.above(2 if mix.size == "l" else 1)
            choices[name] = Choice(wider, "the mix gives value and output projections more bits")
    return choices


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
    weights: Mapping[str, Weight], preset: str, format: str, profile: LoaderProfile
) -> dict[str, Choice]:
    choices = {}
    for name, weight in weights.items():
        if not (is_matrix(weight) or profile.roles[name] == "experts"):
            reason: str | None = "not a matrix"
        elif word := next((word for word in PRESETS[preset] if word in name), None):
            reason = f"the preset keeps '{word}'"
        else:
            reason = profile.why_unscaled(name)
        choices[name] = Choice(None, reason) if reason else Choice(format)
    return choices
