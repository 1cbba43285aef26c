"""MiniMax H3."""

from __future__ import annotations

from .scheme import Scheme, alike, two_linears, under

_BLOCK = {
    **alike("norm1 norm2 adaln_proj.linear"),
    "attn.qkv_proj": "attn.to_q attn.to_k attn.to_v",
    "attn.out_proj": "attn.to_out.0",
    "attn.q_norm": "attn.norm_q",
    "attn.k_norm": "attn.norm_k",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
}
H3 = Scheme(
    "MiniMax H3",
    "audio_proj_in.weight token_refiner.refiner_blocks.0.norm1.weight",
    {
        **under("blocks.#", "transformer_blocks.#", _BLOCK),
        **under("token_refiner.blocks.#", "token_refiner.refiner_blocks.#", _BLOCK),
        **two_linears("time_embedder", "time_embedder", "proj_in proj_out"),
        **alike("token_refiner.final_norm"),
        "video_patch_proj": "proj_in",
        "audio_patch_proj": "audio_proj_in",
        "condition_proj": "context_embedder",
        "final_layer.norm": "norm_out.norm",
        "final_layer.adaln_proj.linear": "norm_out.linear",
        "final_layer.video_out": "proj_out",
        "final_layer.audio_out": "audio_proj_out",
    },
    {"patch_size": [1, 2, 2], "norm_eps": 1e-5, "qk_norm_eps": 1e-5, "final_norm_eps": 1e-5},
    swapped="transformer_blocks.#.ff.net.0.proj token_refiner.refiner_blocks.#.ff.net.0.proj",
)
