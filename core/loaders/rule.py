"""Which layers of a model are quantized, unless the user says otherwise."""

from __future__ import annotations

import re

from ..architectures.layers import BUNDLED_ENCODER, always_ignores_scale, in_block, other_part
from ..architectures.prefixes import model_prefix
from .profile import IGNORED, NOT_LINEAR, LoaderProfile

SMALLEST_SIDE = 256
_POSITIONS = re.compile(r"pos(ition)?\w*\.weight$|wpe\.weight$|relative_attention_bias")
_HEAD = re.compile(r"(^|\.)lm_head\.weight$")


def model_rule(profile: LoaderProfile, format: str = "fp8") -> dict[str, str | None]:
    """For each tensor of the loader's model, the reason to keep it, or None to quantize it.

    This applies the rule for any model (``why_kept``), and then the family's own list.
    """
    prefix, family = model_prefix(profile.weights), profile.family
    reasons = {name: why_kept(name, profile) for name in profile.weights}
    for name, reason in reasons.items():
        if reason:
            continue
        if not name.startswith(prefix):
            reasons[name] = "part of another model in the file"
        elif family and family.keeps(name, format):
            reasons[name] = f"{family.name} needs it in 16 bits"
    return reasons


def why_kept(name: str, profile: LoaderProfile) -> str | None:
    """Why the rule for any model leaves this tensor unquantized, or None if it quantizes it.

    The rule quantizes the large linear layers and the banks of experts in the numbered blocks.
    """
    if profile.roles[name] == "other":
        return NOT_LINEAR
    return other_part(name) or _why_not_a_block_layer(name, profile)


def bundled_encoder_layers(profile: LoaderProfile) -> list[str]:
    """The layers that the rule would quantize in the text encoders of an all-in-one file."""
    return [
        name
        for name in profile.weights
        if other_part(name) == BUNDLED_ENCODER
        and profile.roles[name] != "other"
        and not _why_not_a_block_layer(name, profile)
    ]


def tables(profile: LoaderProfile, in_bundled_encoder: bool) -> list[str]:
    """The tables of tokens, and ``lm_head``, that can be quantized."""
    parts = (None, BUNDLED_ENCODER) if in_bundled_encoder else (None,)
    return [
        name
        for name, weight in profile.weights.items()
        if is_table_or_head(name, profile)
        and not _POSITIONS.search(name)
        and other_part(name) in parts
        and min(weight.shape) >= SMALLEST_SIDE
        and not _why_ignored(name, profile)
    ]


def is_table_or_head(name: str, profile: LoaderProfile) -> bool:
    role = profile.roles[name]
    return role == "table" or (role == "linear" and bool(_HEAD.search(name)))


def _why_not_a_block_layer(name: str, profile: LoaderProfile) -> str | None:
    role = profile.roles[name]
    if role == "router":
        return "a mixture router"
    if role == "table":
        return "an embedding or position table"
    if not in_block(name):
        return "outside the repeated blocks"
    if min(profile.weights[name].shape[-2:]) < SMALLEST_SIDE:
        return f"a side under {SMALLEST_SIDE}"
    return _why_ignored(name, profile)


def _why_ignored(name: str, profile: LoaderProfile) -> str | None:
    """The reason why the loader would ignore this layer's scale, or None if it would apply it.

    A name whose scale ComfyUI always ignores gets a reason from any loader, so that a file for
    another program keeps that layer too.
    """
    if always_ignores_scale(name) and not profile.is_known_to_scale(name):
        return IGNORED
    return profile.why_unscaled(name, named=True)
