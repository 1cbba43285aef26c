"""The architectures whose blocks have an image stream and a text stream, as Flux's have."""

from __future__ import annotations

from .scheme import Modules, Scheme, alike, two_linears, under, within

_QKV = "attn.to_q attn.to_k attn.to_v"
_FINAL_MODULATION = "norm_out.linear"
_FINAL = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": _FINAL_MODULATION}


def _streams(image: str, text: str, names: str, mlp: str = "net.0.proj net.2") -> Modules:
    """The modules of one block, given ComfyUI's prefix for each stream.

    ``names`` are ComfyUI's names for the modulation, the qkv layer, the output projection, the two
    norms and the two MLP layers, in that order. ``mlp`` has diffusers' names for the last two.
    """
    up, down = mlp.split()
    streams = {
        image: [
            "norm1.linear", _QKV, "attn.to_out.0", "attn.norm_q", "attn.norm_k",
            f"ff.{up}", f"ff.{down}",
        ],
        text: [
            "norm1_context.linear", "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
            "attn.to_add_out", "attn.norm_added_q", "attn.norm_added_k",
            f"ff_context.{up}", f"ff_context.{down}",
        ],
    }  # fmt: skip
    return {
        prefix + name: part
        for prefix, parts in streams.items()
        for name, part in zip(names.split(), parts, strict=True)
    }


def _flux_blocks(mlp: str, linear1: str, linear2: str) -> Modules:
    stream = "mod.lin attn.qkv attn.proj attn.norm.query_norm attn.norm.key_norm mlp.0 mlp.2"
    single = {
        "linear1": linear1,
        "linear2": linear2,
        "modulation.lin": "norm.linear",
        "norm.query_norm": "attn.norm_q",
        "norm.key_norm": "attn.norm_k",
    }
    return {
        **under("double_blocks.#", "transformer_blocks.#", _streams("img_", "txt_", stream, mlp)),
        **under("single_blocks.#", "single_transformer_blocks.#", single),
        **_FINAL,
    }


def _like_flux(name: str, markers: str, modules: Modules, **assumes: object) -> Scheme:
    # Flux's own files call a norm's weight "scale", and old releases of ComfyUI need that.
    norms = r".*\.(query_norm|key_norm|norms\.\d+)"
    assumes = {"attention_head_dim": 128, **assumes}
    return Scheme(name, markers, modules, assumes, _FINAL_MODULATION, norms)


_FLUX_BLOCKS = _flux_blocks("net.0.proj net.2", f"{_QKV} proj_mlp", "proj_out")
_FLUX_INPUTS = {"img_in": "x_embedder", "txt_in": "context_embedder"}
_FLUX_EMBEDDERS = {
    **two_linears("time_in", "time_text_embed.timestep_embedder"),
    **two_linears("vector_in", "time_text_embed.text_embedder"),
    **two_linears("guidance_in", "time_text_embed.guidance_embedder"),
}
_FLUX_ROPE = [16, 56, 56]

FLUX = _like_flux(
    "Flux.1",
    "x_embedder.weight "
    "transformer_blocks.0.attn.to_q.weight|single_transformer_blocks.0.attn.to_q.weight",
    _FLUX_BLOCKS | _FLUX_INPUTS | _FLUX_EMBEDDERS,
    axes_dims_rope=_FLUX_ROPE,
)
LONGCAT = Scheme(
    "LongCat",
    "x_embedder.weight time_embed.timestep_embedder.linear_1.weight "
    "transformer_blocks.0.attn.add_q_proj.weight",
    _FLUX_BLOCKS | _FLUX_INPUTS | two_linears("time_in", "time_embed.timestep_embedder"),
    # ComfyUI tells this model from Flux by joint_attention_dim. Its norms must be named "weight".
    {"attention_head_dim": 128, "axes_dims_rope": _FLUX_ROPE, "joint_attention_dim": 3584},
    swapped=_FINAL_MODULATION,
)
CHROMA = _like_flux(
    "Chroma",
    "x_embedder.weight distilled_guidance_layer.layers.0.linear_1.weight",
    {
        **_FLUX_BLOCKS,
        **_FLUX_INPUTS,
        **within("distilled_guidance_layer", alike("in_proj out_proj norms.#")),
        **two_linears("distilled_guidance_layer.layers.#", "distilled_guidance_layer.layers.#"),
    },
    axes_dims_rope=_FLUX_ROPE,
)
FLUX2 = _like_flux(
    "Flux.2",
    "x_embedder.weight double_stream_modulation_img.linear.weight",
    {
        **_flux_blocks("linear_in linear_out", "attn.to_qkv_mlp_proj", "attn.to_out"),
        **_FLUX_INPUTS,
        **two_linears("time_in", "time_guidance_embed.timestep_embedder"),
        **two_linears("guidance_in", "time_guidance_embed.guidance_embedder"),
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
    },
    axes_dims_rope=[32, 32, 32, 32],
    rope_theta=2000,
)

_REFINER = "context_embedder.token_refiner.refiner_blocks"
_REFINER_BLOCK = alike("norm1 norm2") | {
    "self_attn.qkv": _QKV,
    "self_attn.proj": "attn.to_out.0",
    "mlp.0": "ff.net.0.proj",
    "mlp.2": "ff.net.2",
    "adaLN_modulation.1": "norm_out.linear",
}
_HUNYUAN_VIDEO = {
    **_FLUX_BLOCKS,
    "img_in.proj": "x_embedder.proj",
    "txt_in.input_embedder": "context_embedder.proj_in",
    **two_linears("txt_in.t_embedder", "context_embedder.time_text_embed.timestep_embedder"),
    **two_linears("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder"),
    **under("txt_in.individual_token_refiner.blocks.#", f"{_REFINER}.#", _REFINER_BLOCK),
}
HUNYUAN_VIDEO = _like_flux(
    "HunyuanVideo",
    f"{_REFINER}.0.norm1.weight time_text_embed.timestep_embedder.linear_1.weight",
    _HUNYUAN_VIDEO | _FLUX_EMBEDDERS,
    rope_axes_dim=_FLUX_ROPE,
    rope_theta=256,
)
_BYT5 = {"layernorm": "norm", "fc1": "linear_1", "fc2": "linear_2", "fc3": "linear_3"}
_VISION = {"0": "norm_in", "1": "linear_1", "3": "linear_2", "4": "norm_out"}
HUNYUAN_VIDEO_15 = _like_flux(
    "HunyuanVideo 1.5",
    f"{_REFINER}.0.norm1.weight cond_type_embed.weight",
    {
        **_HUNYUAN_VIDEO,
        **two_linears("time_in", "time_embed.timestep_embedder"),
        **two_linears("time_r_in", "time_embed.timestep_embedder_r"),
        **under("byt5_in", "context_embedder_2", _BYT5),
        **under("vision_in.proj", "image_embedder", _VISION),
        "cond_type_embedding": "cond_type_embed",
    },
    rope_axes_dim=_FLUX_ROPE,
    rope_theta=256,
)

_SD3_STREAM = "adaLN_modulation.1 attn.qkv attn.proj attn.ln_q attn.ln_k mlp.fc1 mlp.fc2"
_SD3_BLOCK = _streams("x_block.", "context_block.", _SD3_STREAM) | {
    "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
    "x_block.attn2.proj": "attn2.to_out.0",
    "x_block.attn2.ln_q": "attn2.norm_q",
    "x_block.attn2.ln_k": "attn2.norm_k",
}
SD3 = Scheme(
    "SD3",
    "pos_embed.proj.weight transformer_blocks.0.attn.add_q_proj.weight",
    {
        "context_embedder": "context_embedder",
        "x_embedder.proj": "pos_embed.proj",
        "pos_embed": "pos_embed.pos_embed",
        **two_linears("t_embedder.mlp", "time_text_embed.timestep_embedder", "0 2"),
        **two_linears("y_embedder.mlp", "time_text_embed.text_embedder", "0 2"),
        **under("joint_blocks.#", "transformer_blocks.#", _SD3_BLOCK),
        **_FINAL,
    },
    swapped=_FINAL_MODULATION,
)


def _aura_stream(attention: str, mlp: str, is_text: bool = False) -> Modules:
    """``attention`` and ``mlp`` are ComfyUI's names for these parts of one stream."""
    suffix = "_context" if is_text else ""
    projections = "add_q_proj add_k_proj add_v_proj to_add_out"
    projections = projections if is_text else "to_q to_k to_v to_out.0"
    letters = zip("qkvo", projections.split(), strict=True)
    layers = {"c_fc1": "linear_1", "c_fc2": "linear_2", "c_proj": "out_projection"}
    modules = {f"attn.{attention}{letter}": f"attn.{name}" for letter, name in letters}
    return modules | under(mlp, f"ff{suffix}", layers)


_AURA_DOUBLE = {
    **_aura_stream("w2", "mlpX"),
    **_aura_stream("w1", "mlpC", is_text=True),
    "modX.1": "norm1.linear",
    "modC.1": "norm1_context.linear",
}
_AURA_SINGLE = _aura_stream("w1", "mlp") | {"modCX.1": "norm1.linear"}
AURAFLOW = Scheme(
    "AuraFlow",
    "joint_transformer_blocks.0.attn.add_k_proj.weight",
    {
        **under("double_layers.#", "joint_transformer_blocks.#", _AURA_DOUBLE),
        **under("single_layers.#", "single_transformer_blocks.#", _AURA_SINGLE),
        **two_linears("t_embedder.mlp", "time_step_proj", "0 2"),
        "positional_encoding": "pos_embed.pos_embed",
        "register_tokens": "register_tokens",
        "cond_seq_linear": "context_embedder",
        "init_x_linear": "pos_embed.proj",
        "final_linear": "proj_out",
        "modF.1": _FINAL_MODULATION,
    },
    swapped=_FINAL_MODULATION,
)
