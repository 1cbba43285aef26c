"""The models whose modulation depends on the timestep alone, and how they embed the timestep.

In all of them, the timestep becomes cosines and sines, and then passes through a linear layer,
SiLU, a second linear layer and SiLU again. The result is the input of every modulation layer.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..weights.weights import Weight
from .layers import is_matrix


@dataclass(frozen=True)
class Embedding:
    """The names and the constants of one family's timestep embedder."""

    first: str
    second: str
    modulation: str
    """A regular expression for the names of the layers that the embedder drives."""
    last_timestep: float = 1000.0
    """The sinusoids are taken of values from 0 to this."""
    longest_period: float = 10_000.0
    other_inputs: tuple[str, ...] = ()
    """If a tensor's name starts with one of these, the modulation also depends on other things."""
    offsets: str = ""
    """The name of an optional table, of which the model adds one row to the embedding."""
    has_bf16_frequencies: bool = False


_QWEN_IMAGE = Embedding(
    "time_text_embed.timestep_embedder.linear_1",
    "time_text_embed.timestep_embedder.linear_2",
    r"transformer_blocks\.\d+\.(img|txt)_mod\.1",
    other_inputs=("time_text_embed.guidance_embedder.", "time_text_embed.text_embedder."),
    offsets="time_text_embed.addition_t_embedding.weight",
)
"""Lens and Mage-Flow have the same names."""
MINIMAX_H3 = Embedding(
    "time_embedder.proj_in",
    "time_embedder.proj_out",
    r"(blocks\.\d+|final_layer)\.adaln_proj\.linear",
    last_timestep=1.0,
)
_FLUX_WITHOUT_POOLED_TEXT = Embedding(
    "time_in.in_layer",
    "time_in.out_layer",
    r"double_blocks\.\d+\.(img|txt)_mod\.lin|single_blocks\.\d+\.modulation\.lin",
    # Hunyuan3D, which has latent_in, embeds its timestep with other constants.
    other_inputs=("vector_in.", "guidance_in.", "time_r_in.", "latent_in."),
)
"""HunyuanVideo 1.5, HunyuanImage 2.1, LongCat and Ovis, unless they were distilled."""
_PIXEL_DIT = Embedding(
    "t_embedder.mlp.0",
    "t_embedder.mlp.2",
    r"patch_blocks\.\d+\.adaLN_modulation_(img|txt)\.0",
    longest_period=10.0,
)
_EMBEDDINGS = (_QWEN_IMAGE, MINIMAX_H3, _FLUX_WITHOUT_POOLED_TEXT, _PIXEL_DIT)
_MAGE_FLOW_TEXT_WIDTH = 2560


class Embedder(NamedTuple):
    """The tensors of one model's timestep embedder."""

    embedding: Embedding
    prefix: str
    tensors: Mapping[str, Weight]
    """By their names without the prefix."""
    driven: tuple[str, ...]
    """The names of the weights that multiply the embedder's output."""


def timestep_embedder(weights: Mapping[str, Weight]) -> Embedder | None:
    """The model's embedder, if nothing else drives its modulation. No values are read."""
    for embedding in _EMBEDDINGS:
        suffix = f"{embedding.first}.weight"
        for prefix in [name.removesuffix(suffix) for name in weights if name.endswith(suffix)]:
            if found := _embedder_at(prefix, embedding, weights):
                return found
    return None


def _embedder_at(
    prefix: str, embedding: Embedding, weights: Mapping[str, Weight]
) -> Embedder | None:
    own = {name[len(prefix) :]: one for name, one in weights.items() if name.startswith(prefix)}
    first, second = own[f"{embedding.first}.weight"], own.get(f"{embedding.second}.weight")
    if second is None or not (is_matrix(first) and is_matrix(second)):
        return None
    (hidden, sinusoids), (width, _) = first.shape, second.shape
    expected = {
        f"{embedding.first}.weight": (hidden, sinusoids - sinusoids % 2),
        f"{embedding.first}.bias": (hidden,),
        f"{embedding.second}.weight": (width, hidden),
        f"{embedding.second}.bias": (width,),
        embedding.offsets: (2, width),
    }
    tensors = {name: own[name] for name in expected if name in own}
    if any(one.shape != expected[name] or not one.floating for name, one in tensors.items()):
        return None
    if any(name.startswith(embedding.other_inputs) for name in own):
        return None
    is_modulation = re.compile(rf"(?:{embedding.modulation})\.weight").fullmatch
    driven = tuple(
        prefix + name
        for name, weight in own.items()
        if is_modulation(name) and is_matrix(weight) and weight.shape[1] == width
    )
    if (norm := own.get("txt_norm.weight")) and norm.shape == (_MAGE_FLOW_TEXT_WIDTH,):
        embedding = replace(embedding, has_bf16_frequencies=True)
    return Embedder(embedding, prefix, tensors, driven) if driven else None
