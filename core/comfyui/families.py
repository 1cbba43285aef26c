"""The model families: how to recognize each one, and which of its layers stay in 16 bits."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from .prefixes import PREFIXES


def segments(pattern: str) -> re.Pattern[str]:
    """A pattern that matches whole segments of a dotted name."""
    return re.compile(rf"(?:^|\.)(?:{pattern})(?:\.|$)")


@dataclass(frozen=True)
class Family:
    name: str
    tell_by: str
    """The start of a tensor name that identifies the family. Spaces separate alternatives."""
    keep: str = ""
    """A regular expression for the layers to keep. It must match whole segments of a name."""
    text_encoder: bool = False

    @cached_property
    def kept(self) -> re.Pattern[str] | None:
        return segments(self.keep) if self.keep else None


_FLUX = "img_in|txt_in|time_in|vector_in|guidance_in|final_layer"
_EMBEDDERS = r"\w*embedder\w*|final_layer"

FAMILIES = (
    Family("HunyuanVideo", "txt_in.individual_token_refiner.", _FLUX),
    Family("Flux.2", "double_stream_modulation_img.", rf"{_FLUX}|\w*stream_modulation\w*"),
    Family("Chroma", "distilled_guidance_layer.", f"{_FLUX}|distilled_guidance_layer|nerf_\\w+"),
    Family("Flux.1", "double_blocks.0.img_attn.norm.key_norm.", _FLUX),
    Family("SD3", "joint_blocks.", f"{_EMBEDDERS}|pos_embed"),
    Family("SDXL or SD1.5", "input_blocks.", "time_embed|label_emb"),
    Family(
        "Wan",
        "head.modulation",
        "patch_embedding|text_embedding|time_embedding|time_projection|img_emb|head",
    ),
    Family(
        "Qwen-Image",
        "txt_norm.weight transformer_blocks.0.img_mod.1.",
        r"img_in|txt_in|time_text_embed|norm_out|proj_out|transformer_blocks\.0\.img_mod\.1",
    ),
    Family(
        "Z-Image or Lumina 2",
        "cap_embedder.1.",
        rf"{_EMBEDDERS}|\w+_refiner|adaLN_modulation|\w+_pad_token|all_final_layer",
    ),
    Family(
        "LTX",
        "adaln_single.emb.timestep_embedder.",
        r"\w*adaln_single|\w*caption_projection|\w*patchify_proj|\w*proj_out|\w+_connector",
    ),
    Family("HiDream", "caption_projection.0.linear.", f"{_EMBEDDERS}|caption_projection"),
    Family("Cosmos or Anima", "blocks.0.mlp.layer1.", rf"{_EMBEDDERS}|adaln_\w+|llm_adapter"),
    Family("T5", "encoder.block.0.", "shared|relative_attention_bias", text_encoder=True),
    Family("CLIP", "text_model.encoder.layers.0.", text_encoder=True),
    Family(
        "Llama, Qwen, Gemma or Mistral",
        "model.layers.0.self_attn.",
        "embed_tokens|lm_head",
        text_encoder=True,
    ),
)
"""The first match wins, so a derived family must come before the family that it is based on."""


def family_of(names: Collection[str]) -> Family | None:
    for family in FAMILIES:
        starts = tuple(p + start for p in ("", *PREFIXES) for start in family.tell_by.split())
        if any(name.startswith(starts) for name in names):
            return family
    return None


def is_text_encoder(names: Collection[str]) -> bool:
    family = family_of(names)
    return family is not None and family.text_encoder
