"""Text encoders, which transformers saves under prefixes that depend on its class and release."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple


class Encoder(NamedTuple):
    name: str
    markers: str
    """Regular expressions, separated by spaces. Each must match the start of some name."""
    prefixes: Mapping[str, str | None]
    """Maps each prefix to ComfyUI's, or to None for tensors that ComfyUI does not use.

    A prefix is a regular expression, and the first that matches is used.
    """

    def prefix_of(self, name: str) -> re.Match[str] | None:
        return next(filter(None, (re.match(prefix, name) for prefix in self.prefixes)), None)


_HEAD = r"(language_model\.)?lm_head\."
_LANGUAGE_MODEL = r"(model\.)?language_model\.(model\.)?"
_DECODER = r"(?=layers\.|embed_tokens\.|norm\.)"

ENCODERS = (
    Encoder(
        "Gemma 3",
        r"(model\.)?vision_tower\. (model\.)?multi_modal_projector\.mm_soft_emb_norm\.",
        {
            _HEAD: None,
            _LANGUAGE_MODEL: "model.",
            r"(model\.)?vision_tower\.(vision_model\.)?": "vision_model.",
            r"(model\.)?multi_modal_projector\.": "multi_modal_projector.",
        },
    ),
    Encoder(
        "Mistral 3",
        r"(model\.)?multi_modal_projector\.patch_merger\.",
        {
            _HEAD: None,
            _LANGUAGE_MODEL: "model.",
            r"(model\.)?(vision_tower|multi_modal_projector)\.": None,
        },
    ),
    Encoder(
        "Qwen2.5-VL",
        rf"{_LANGUAGE_MODEL} (model\.)?visual\.merger\.ln_q\.",
        {_HEAD: None, _LANGUAGE_MODEL: "model.", r"(model\.)?visual\.": "visual."},
    ),
    Encoder(
        "Qwen3-VL",
        r"language_model\. visual\.deepstack_merger_list\.",
        {r"(?=language_model\.|visual\.)": "model."},
    ),
    Encoder(
        "Llama, Qwen, Gemma or Mistral",
        r"embed_tokens\. layers\.0\.mlp\.gate_proj\.",
        {_DECODER: "model."},
    ),
    Encoder(
        "text projection of LTX-2",
        r"(video_)?text_proj_in\. video_connector\.",
        {
            r"text_proj_in\.": "text_embedding_projection.aggregate_embed.",
            r"video_text_proj_in\.": "text_embedding_projection.video_aggregate_embed.",
            r"audio_text_proj_in\.": "text_embedding_projection.audio_aggregate_embed.",
            r"(video|audio)_connector\.": None,  # These go into the diffusion model.
        },
    ),
    Encoder(
        "CLIP",
        r"embeddings\.token_embedding\.",
        {
            r"(?=embeddings\.|encoder\.|final_layer_norm\.)": "text_model.",
            "(?=text_projection)": "",
        },
    ),
)


def encoder_of(names: Collection[str]) -> Encoder | None:
    """The table for a text encoder with these tensors, if ComfyUI needs other names for them."""
    for encoder in ENCODERS:
        markers = map(re.compile, encoder.markers.split())
        if all(any(map(marker.match, names)) for marker in markers):
            return encoder
    return None
