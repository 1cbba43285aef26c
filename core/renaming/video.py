"""The video models Wan, LTX, Cosmos and CogVideoX."""

from __future__ import annotations

from .scheme import Modules, Scheme, alike, two_linears, under, within


def _attention(comfy: str, diffusers: str, names: str) -> Modules:
    """``names`` are ComfyUI's for the four projections and the norms of q and k, in that order."""
    parts = "to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k"
    return under(comfy, diffusers, dict(zip(names.split(), parts, strict=True)))


_WAN_BLOCK = {
    **_attention("self_attn", "attn1", "q k v o norm_q norm_k"),
    **_attention("cross_attn", "attn2", "q k v o norm_q norm_k"),
    "cross_attn.k_img": "attn2.add_k_proj",
    "cross_attn.v_img": "attn2.add_v_proj",
    "cross_attn.norm_k_img": "attn2.norm_added_k",
    "modulation": "scale_shift_table",
    "norm3": "norm2",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
}
_VACE_BLOCK = _WAN_BLOCK | {"before_proj": "proj_in", "after_proj": "proj_out"}
_WAN_IMAGE = {
    "proj.0": "norm1",
    "proj.1": "ff.net.0.proj",
    "proj.3": "ff.net.2",
    "proj.4": "norm2",
    "emb_pos": "pos_embed",
}
WAN = Scheme(
    "Wan",
    "patch_embedding.weight condition_embedder.time_proj.weight blocks.0.attn1.to_q.weight",
    {
        **within("blocks.#", _WAN_BLOCK),
        **within("vace_blocks.#", _VACE_BLOCK),
        **under("img_emb", "condition_embedder.image_embedder", _WAN_IMAGE),
        **alike("patch_embedding vace_patch_embedding"),
        **two_linears("text_embedding", "condition_embedder.text_embedder", "0 2"),
        **two_linears("time_embedding", "condition_embedder.time_embedder", "0 2"),
        "time_projection.1": "condition_embedder.time_proj",
        "head.modulation": "scale_shift_table",
        "head.head": "proj_out",
    },
    {"attention_head_dim": 128, "patch_size": [1, 2, 2], "eps": 1e-6, "freq_dim": 256},
)


def _ltx_block(attentions: str) -> Modules:
    modules = alike("ff.net.0.proj ff.net.2")
    for name in attentions.split():
        modules |= _attention(name, name, "to_q to_k to_v to_out.0 q_norm k_norm")
        modules |= alike(f"{name}.to_gate_logits")
    return modules


_LTX_BLOCK = {
    **_ltx_block("attn1 attn2 audio_attn1 audio_attn2 audio_to_video_attn video_to_audio_attn"),
    **alike("scale_shift_table prompt_scale_shift_table audio_ff.net.0.proj audio_ff.net.2"),
    **alike("audio_scale_shift_table audio_prompt_scale_shift_table"),
    "scale_shift_table_a2v_ca_video": "video_a2v_cross_attn_scale_shift_table",
    "scale_shift_table_a2v_ca_audio": "audio_a2v_cross_attn_scale_shift_table",
}
_LTX_MODULATIONS = {
    "adaln_single": "time_embed",
    "audio_adaln_single": "audio_time_embed",
    "prompt_adaln_single": "prompt_adaln",
    "audio_prompt_adaln_single": "audio_prompt_adaln",
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
}
_LTX_CONNECTOR = alike("learnable_registers") | under(
    "transformer_1d_blocks.#", "transformer_blocks.#", _ltx_block("attn1")
)
LTX = Scheme(
    "LTX",
    "proj_in.weight time_embed.emb.timestep_embedder.linear_1.weight",
    {
        **within("transformer_blocks.#", _LTX_BLOCK),
        **{
            f"{comfy}.{layer}": f"{diffusers}.{layer}"
            for comfy, diffusers in _LTX_MODULATIONS.items()
            for layer in (*(f"emb.timestep_embedder.linear_{n}" for n in "12"), "linear")
        },
        "patchify_proj": "proj_in",
        "audio_patchify_proj": "audio_proj_in",
        **alike("proj_out audio_proj_out scale_shift_table audio_scale_shift_table"),
        **alike("caption_projection.linear_1 caption_projection.linear_2"),
        **alike("audio_caption_projection.linear_1 audio_caption_projection.linear_2"),
        **alike("keyframes_abs_pos_embedding"),
        # A pipeline has these in its part "connectors".
        **under("video_embeddings_connector", "video_connector", _LTX_CONNECTOR),
        **under("audio_embeddings_connector", "audio_connector", _LTX_CONNECTOR),
    },
    {"patch_size": 1, "patch_size_t": 1, "norm_eps": 1e-6, "activation_fn": "gelu-approximate"},
)


def _cosmos(stages: list[Modules], modulations: list[str], block: str, final: str) -> Modules:
    """A block has three stages, each with a modulation. ``final`` is the last layer's."""
    modules: Modules = {}
    for number, (stage, modulation) in enumerate(zip(stages, modulations, strict=True), 1):
        modules |= stage | two_linears(modulation, f"norm{number}", "1 2")
    return {
        **under(block, "transformer_blocks.#", modules),
        **two_linears("t_embedder.1", "time_embed.t_embedder", "linear_1 linear_2"),
        **two_linears(f"final_layer.{final}", "norm_out", "1 2"),
        "x_embedder.proj.1": "patch_embed.proj",
        "final_layer.linear": "proj_out",
    }


_COSMOS_MARKER = "time_embed.t_embedder.linear_1.weight"
_COSMOS_ASSUMES = {"attention_head_dim": 128, "patch_size": [1, 2, 2], "concat_padding_mask": True}
_COSMOS_MLP = {"layer1": "net.0.proj", "layer2": "net.2"}
_COSMOS1_ATTENTION = "to_q.0 to_k.0 to_v.0 to_out.0 to_q.1 to_k.1"
_PREDICT2_ATTENTION = "q_proj k_proj v_proj output_proj q_norm k_norm"
COSMOS1 = Scheme(
    "Cosmos 1",
    f"{_COSMOS_MARKER} learnable_pos_embed.pos_emb_t",
    {
        **_cosmos(
            [
                _attention("0.block.attn", "attn1", _COSMOS1_ATTENTION),
                _attention("1.block.attn", "attn2", _COSMOS1_ATTENTION),
                under("2.block", "ff", _COSMOS_MLP),
            ],
            [f"{stage}.adaLN_modulation" for stage in "012"],
            block="blocks.block#.blocks",
            final="adaLN_modulation",
        ),
        **under(
            "extra_pos_embedder", "learnable_pos_embed", alike("pos_emb_t pos_emb_h pos_emb_w")
        ),
        "affline_norm": "time_embed.norm",
    },
    _COSMOS_ASSUMES,
)
COSMOS_PREDICT2 = Scheme(
    "Cosmos Predict2",
    _COSMOS_MARKER,
    {
        **_cosmos(
            [
                _attention("self_attn", "attn1", _PREDICT2_ATTENTION),
                _attention("cross_attn", "attn2", _PREDICT2_ATTENTION),
                under("mlp", "ff", _COSMOS_MLP),
            ],
            [f"adaln_modulation_{stage}" for stage in ("self_attn", "cross_attn", "mlp")],
            block="blocks.#",
            final="adaln_modulation",
        ),
        "t_embedding_norm": "time_embed.norm",
    },
    _COSMOS_ASSUMES,
)

_COGVIDEOX_BLOCK = {
    **alike("norm1.linear norm1.norm norm2.linear norm2.norm"),
    **{letter: f"attn1.to_{letter}" for letter in "qkv"},
    "norm_q": "attn1.norm_q",
    "norm_k": "attn1.norm_k",
    "attn_out": "attn1.to_out.0",
    "ff_proj": "ff.net.0.proj",
    "ff_out": "ff.net.2",
}
COGVIDEOX = Scheme(
    "CogVideoX",
    "patch_embed.text_proj.weight transformer_blocks.0.norm1.linear.weight norm_final.weight",
    {
        **under("blocks.#", "transformer_blocks.#", _COGVIDEOX_BLOCK),
        **alike("patch_embed.proj patch_embed.text_proj patch_embed.pos_embedding"),
        **alike("norm_final norm_out.linear norm_out.norm proj_out"),
        **{
            f"{embedding}_linear_{n}": f"{embedding}.linear_{n}"
            for embedding in ("time_embedding", "ofs_embedding")
            for n in "12"
        },
    },
    {
        "attention_head_dim": 64,
        # ComfyUI uses rotary embeddings exactly if the file has no learned ones.
        "use_rotary_positional_embeddings": True,
        "use_learned_positional_embeddings": False,
    },
)
