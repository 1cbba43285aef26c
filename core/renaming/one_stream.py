"""The image models whose blocks have one stream of tokens."""

from __future__ import annotations

from .scheme import Scheme, two_linears, under, within

_Z_ATTENTION = {
    "qkv": "to_q to_k to_v",
    "out": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
Z_IMAGE = Scheme(
    "Z-Image",
    "noise_refiner.0.attention.to_k.weight",
    {
        "x_embedder": "all_x_embedder.2-1",
        "final_layer.linear": "all_final_layer.2-1.linear",
        "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
        **within("layers.#.attention", _Z_ATTENTION),
        **within("noise_refiner.#.attention", _Z_ATTENTION),
        **within("context_refiner.#.attention", _Z_ATTENTION),
    },
    others_alike=True,
)

_KREA_BLOCK = {
    "mod.lin": "scale_shift_table",
    "prenorm": "norm1",
    "postnorm": "norm2",
    **{f"attn.w{letter}": f"attn.to_{letter}" for letter in "qkv"},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "attn.qknorm.qnorm": "attn.norm_q",
    "attn.qknorm.knorm": "attn.norm_k",
    **{f"mlp.{layer}": f"ff.{layer}" for layer in ("gate", "up", "down")},
}
KREA2 = Scheme(
    "Krea 2",
    "text_fusion.projector.weight",
    {
        **under("blocks.#", "transformer_blocks.#", _KREA_BLOCK),
        **under("txtfusion.layerwise_blocks.#", "text_fusion.layerwise_blocks.#", _KREA_BLOCK),
        **under("txtfusion.refiner_blocks.#", "text_fusion.refiner_blocks.#", _KREA_BLOCK),
        "txtfusion.projector": "text_fusion.projector",
        "first": "img_in",
        **two_linears("tmlp", "time_embed", "0 2"),
        "tproj.1": "time_mod_proj",
        "txtmlp.0": "txt_in.norm",
        **two_linears("txtmlp", "txt_in", "1 3"),
        "last.norm": "final_layer.norm",
        "last.linear": "final_layer.linear",
        "last.modulation.lin": "final_layer.scale_shift_table",
    },
    {"attention_head_dim": 128, "axes_dims_rope": [32, 48, 48], "rope_theta": 1000},
    scale_norms=r".*norm|txtmlp\.0",
    flattened="blocks.#.mod.lin",
)

_PIXART_BLOCK = {
    "scale_shift_table": "scale_shift_table",
    "attn.qkv": "attn1.to_q attn1.to_k attn1.to_v",
    "attn.proj": "attn1.to_out.0",
    "cross_attn.q_linear": "attn2.to_q",
    "cross_attn.kv_linear": "attn2.to_k attn2.to_v",
    "cross_attn.proj": "attn2.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
}
PIXART = Scheme(
    "PixArt",
    "pos_embed.proj.weight adaln_single.linear.weight",
    {
        **under("blocks.#", "transformer_blocks.#", _PIXART_BLOCK),
        **two_linears("t_embedder.mlp", "adaln_single.emb.timestep_embedder", "0 2"),
        **two_linears("csize_embedder.mlp", "adaln_single.emb.resolution_embedder", "0 2"),
        **two_linears("ar_embedder.mlp", "adaln_single.emb.aspect_ratio_embedder", "0 2"),
        **two_linears("y_embedder.y_proj", "caption_projection", "fc1 fc2"),
        "y_embedder.y_embedding": "caption_projection.y_embedding",
        "x_embedder.proj": "pos_embed.proj",
        "t_block.1": "adaln_single.linear",
        "final_layer.linear": "proj_out",
        "final_layer.scale_shift_table": "scale_shift_table",
    },
)
