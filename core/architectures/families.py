"""The model families: how to recognize each one, and which of its layers stay in 16 bits."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache

from .prefixes import PREFIXES


@cache
def segments(pattern: str) -> Callable[[str], bool]:
    """Make a test for whether a pattern matches whole segments of a dotted name."""
    # A search is several times faster if its pattern starts with a fixed character.
    search = re.compile(rf"\.(?:{pattern})(?:\.|$)").search
    return lambda name: search(f".{name}") is not None


@dataclass(frozen=True)
class Family:
    name: str
    marker: str
    """The start of a tensor name that identifies the family. Spaces separate alternatives."""
    keep: str = ""
    """A regular expression for the layers to keep. It must match whole segments of a name."""
    text_encoder: bool = False
    int8_only: str = ""
    """Like ``keep``, for layers that are quantized only in INT8, which has the least error."""

    def keeps(self, name: str, format: str) -> bool:
        """Whether the layer stays in 16 bits when the model is quantized to this format."""
        patterns = [self.keep] if format.startswith("int8") else [self.keep, self.int8_only]
        return any(segments(pattern)(name) for pattern in patterns if pattern)


_FLUX = "img_in|txt_in|time_in|vector_in|guidance_in|final_layer"
_EMBEDDERS = r"\w*embedder\w*|final_layer"
_TOKENS = "embed_tokens|lm_head"

FAMILIES = (
    Family("HunyuanVideo", "txt_in.individual_token_refiner.", _FLUX),
    Family("Flux.2", "double_stream_modulation_img.", rf"{_FLUX}|\w*stream_modulation\w*"),
    Family("Chroma", "distilled_guidance_layer.", f"{_FLUX}|distilled_guidance_layer|nerf_\\w+"),
    Family("Hunyuan3D 2", "latent_in.weight model.latent_in.weight", f"{_FLUX}|latent_in|cond_in"),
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
        rf"{_EMBEDDERS}|adaLN_modulation|\w+_pad_token|all_final_layer",
        int8_only=r"\w+_refiner",
    ),
    Family(
        "LTX",
        "adaln_single.emb.timestep_embedder.",
        r"\w*adaln_single|\w*caption_projection|\w*patchify_proj|\w*proj_out|\w+_connector",
    ),
    Family("HiDream", "caption_projection.0.linear.", f"{_EMBEDDERS}|caption_projection"),
    Family("Cosmos or Anima", "blocks.0.mlp.layer1.", rf"{_EMBEDDERS}|adaln_\w+|llm_adapter"),
    Family("Cosmos 1", "blocks.block0.blocks.0.", _EMBEDDERS),
    Family("MiniMax H3", "video_patch_proj.", rf"{_EMBEDDERS}|\w+_patch_proj|condition_proj"),
    Family("MiniMax Music", "diffusion_transformer.transformer.layers.0.", "latent_conditioners"),
    Family("Krea 2", "txtfusion.", "first|last|tproj|tmlp|txtmlp"),
    Family("Ideogram 4", "embed_image_indicator.", "llm_cond_proj|t_embedding|final_layer"),
    Family("ACE-Step", "genre_embedder.", f"{_EMBEDDERS}|t_block|projectors"),
    Family("ACE-Step 1.5", "encoder.lyric_encoder.", rf"{_EMBEDDERS}|time_embed\w*|quantizer"),
    Family("OmniGen2 or Boogu", "time_caption_embed.", f"{_EMBEDDERS}|time_caption_embed|norm_out"),
    Family("Ernie", "layers.0.mlp.linear_fc2.", "text_proj|time_embedding|final_norm"),
    Family("Kandinsky 5", "visual_transformer_blocks.0.", r"\w+_embeddings"),
    Family("HiDream O1", "t_embedder1.", rf"{_EMBEDDERS}|final_layer2"),
    Family("PixelDiT", "core.patch_blocks.0. patch_blocks.0.", _EMBEDDERS),
    Family("SeedVR2", "vid_in.proj.", "vid_in|vid_out|emb_in|txt_in"),
    Family("CogVideoX", "time_embedding_linear_1.", "patch_embed|norm_out"),
    Family("AuraFlow", "double_layers.0.attn.w1q. model.double_layers.0.attn.w1q.", _EMBEDDERS),
    Family("PixArt", "t_block.1.weight", f"{_EMBEDDERS}|t_block"),
    Family("HunyuanDiT", "mlp_t5.0.", f"{_EMBEDDERS}|mlp_t5|pooler"),
    Family("Stable Cascade", "clf.1.weight", r"\w+_mapper"),
    Family("Stable Audio", "transformer.rotary_pos_emb.inv_freq", r"to_\w+_embed"),
    Family("Trellis 2", "img2shape. shape2txt. structure_model.", _EMBEDDERS),
    Family("SAM3", "detector.backbone.", _EMBEDDERS),
    Family("Qwen3.5", "model.language_model.layers.0.linear_attn.", _TOKENS, text_encoder=True),
    Family(
        "Qwen3-VL",
        "model.visual.deepstack_merger_list. visual.deepstack_merger_list.",
        _TOKENS,
        text_encoder=True,
    ),
    Family("Gemma 4", "model.layers.0.layer_scalar", _TOKENS, text_encoder=True),
    Family("gpt-oss", "layers.0.self_attn.sinks", _TOKENS, text_encoder=True),
    Family("T5", "encoder.block.0.", "shared|relative_attention_bias", text_encoder=True),
    Family("CLIP", "text_model.encoder.layers.0.", text_encoder=True),
    Family(
        "Llama, Qwen, Gemma or Mistral",
        "model.layers.0.self_attn.",
        _TOKENS,
        text_encoder=True,
    ),
)
"""The first match wins, so a derived family must come before the family that it is based on."""


def family_of(names: Collection[str]) -> Family | None:
    in_order = sorted(names)
    for family in FAMILIES:
        starts = (prefix + start for prefix in ("", *PREFIXES) for start in family.marker.split())
        if any(_has_start(in_order, start) for start in starts):
            return family
    return None


def _has_start(in_order: Sequence[str], start: str) -> bool:
    """Whether any of the sorted names begins with ``start``."""
    index = bisect_left(in_order, start)
    return index < len(in_order) and in_order[index].startswith(start)


def is_text_encoder(names: Collection[str]) -> bool:
    family = family_of(names)
    return family is not None and family.text_encoder
