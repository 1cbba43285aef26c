"""Which layers of a model are quantized, unless the user says otherwise."""

from __future__ import annotations

import re

from .families import Family
from .layers import BUNDLED_ENCODER, always_ignores_scale, in_block, other_part
from .loader import IGNORED, NOT_LINEAR, Loader
from .prefixes import model_prefix

SMALLEST_SIDE = 256
_POSITIONS = re.compile(r"pos(ition)?\w*\.weight$|wpe\.weight$|relative_attention_bias")
_HEAD = re.compile(r"(^|\.)lm_head\.weight$")


def model_rule(loader: Loader, family: Family | None, format: str = "fp8") -> dict[str, str | None]:
    """For each tensor of the loader's model, the reason to keep it, or None to quantize it.

    This applies the rule for any model (``why_kept``), and then the family's own list.
    """
    prefix = model_prefix(loader.weights)
    reasons = {name: why_kept(name, loader) for name in loader.weights}
    for name, reason in reasons.items():
        if reason:
            continue
        if not name.startswith(prefix):
            reasons[name] = "part of another model in the file"
        elif family and family.keeps(name, format):
            reasons[name] = f"{family.name} needs it in 16 bits"
    return reasons


def why_kept(name: str, loader: Loader) -> str | None:
    """Why the rule for any model leaves this tensor unquantized, or None if it quantizes it.

    The rule quantizes the large linear layers and the banks of experts in the numbered blocks.
    """
    if loader.role(name) == "other":
        return NOT_LINEAR
    return other_part(name) or _why_not_a_block_layer(name, loader)


def bundled_encoder_layers(loader: Loader) -> list[str]:
    """The layers that the rule would quantize in the text encoders of an all-in-one file."""
    return [
        name
        for name in loader.weights
        if other_part(name) == BUNDLED_ENCODER
        and loader.role(name) != "other"
        and not _why_not_a_block_layer(name, loader)
    ]


def tables(loader: Loader, in_bundled_encoder: bool) -> list[str]:
    """The tables of tokens, and ``lm_head``, that can be quantized."""
    parts = (None, BUNDLED_ENCODER) if in_bundled_encoder else (None,)
    return [
        name
        for name, weight in loader.weights.items()
        if is_table_or_head(name, loader)
        and not _POSITIONS.search(name)
        and other_part(name) in parts
        and min(weight.shape) >= SMALLEST_SIDE
        and not _why_ignored(name, loader)
    ]


def is_table_or_head(name: str, loader: Loader) -> bool:
    role = loader.role(name)
    return role == "table" or (role == "linear" and bool(_HEAD.search(name)))


def _why_not_a_block_layer(name: str, loader: Loader) -> str | None:
    role = loader.role(name)
    if role == "router":
        return "a mixture router"
    if role == "table":
        return "an embedding or position table"
    if not in_block(name):
        return "outside the repeated blocks"
    if min(loader.weights[name].shape[-2:]) < SMALLEST_SIDE:
        return f"a side under {SMALLEST_SIDE}"
    return _why_ignored(name, loader)


def _why_ignored(name: str, loader: Loader) -> str | None:
    """The reason why the loader would ignore this layer's scale, or None if it would apply it.

    A name whose scale ComfyUI always ignores gets a reason from any loader, so that a file for
    another program keeps that layer too.
    """
    if always_ignores_scale(name) and not loader.is_known_to_scale(name):
        return IGNORED
    return loader.why_unscaled(name, named=True)
