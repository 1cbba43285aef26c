"""The names and shapes of real models, from ComfyUI's own classes, built without weights."""

import comfy.model_detection as detection
import comfy.ops
import comfy.utils
import torch
from safetensors.torch import load_file

_FLUX = {
    "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
    "single_blocks.0.linear1.weight": (1,),
}
_FLUX_IN = {"img_in.weight": (3072, 64), "txt_in.weight": (3072, 4096)}
_COSMOS = {"blocks.0.mlp.layer1.weight": (8192, 2048), "x_embedder.proj.1.weight": (2048, 68)}


def _lumina(width, text):
    return {
        "cap_embedder.1.weight": (width, text),
        "noise_refiner.0.attention.k_norm.weight": (128,),
        "layers.0.attention.qkv.weight": (1,),
    }


def _sd3(depth):
    return {
        "joint_blocks.0.context_block.attn.qkv.weight": (1,),
        "joint_blocks.0.context_block.attn.ln_q.weight": (64,),
        "x_embedder.proj.weight": (64 * depth, 16, 2, 2),
        "final_layer.linear.weight": (64, 64 * depth),
        "y_embedder.mlp.0.weight": (64 * depth, 2048),
        "context_embedder.weight": (64 * depth, 4096),
        "pos_embed": (1, 1024, 64 * depth),
    }


PROBES = {
    "Flux.1": _FLUX | _FLUX_IN | {"vector_in.in_layer.weight": (3072, 768)},
    "Flux.2": _FLUX | _FLUX_IN | {"double_stream_modulation_img.lin.weight": (1,)},
    "Chroma": _FLUX | _FLUX_IN | {"distilled_guidance_layer.norms.0.scale": (5120,)},
    "SD3": _sd3(24),
    "Wan": {
        "head.modulation": (1, 2, 5120),
        "head.head.weight": (64, 5120),
        "patch_embedding.weight": (5120, 16, 1, 2, 2),
        "blocks.0.ffn.0.weight": (13824, 5120),
    },
    "HunyuanVideo": _FLUX | {
        "txt_in.individual_token_refiner.blocks.0.norm1.weight": (3072,),
        "img_in.proj.weight": (3072, 16, 1, 2, 2),
        "final_layer.linear.weight": (64, 3072),
        "txt_in.input_embedder.weight": (3072, 4096),
        "vector_in.in_layer.weight": (3072, 768),
    },
    "Qwen-Image": {
        "txt_norm.weight": (3584,),
        "img_in.weight": (3072, 64),
        "transformer_blocks.0.img_mod.1.weight": (1,),
    },
    "Z-Image": _lumina(3840, 2560),
    "Lumina": _lumina(2304, 2304),
    "LTX": {
        "adaln_single.emb.timestep_embedder.linear_1.bias": (2048,),
        "transformer_blocks.0.attn2.to_k.weight": (2048, 2048),
    },
    "HiDream": {"caption_projection.0.linear.weight": (2560, 4096)},
    "Cosmos": _COSMOS,
    "Anima": _COSMOS | {"llm_adapter.blocks.0.cross_attn.q_proj.weight": (1024, 1024)},
}  # fmt: skip
_UNET = {
    "use_checkpoint": False,
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "legacy": False,
}
_UNET |= {"use_spatial_transformer": True, "model_channels": 320, "use_temporal_attention": False}
UNETS = {
    "SDXL": _UNET | {
        "num_classes": "sequential", "adm_in_channels": 2816, "num_res_blocks": [2] * 3,
        "channel_mult": [1, 2, 4], "transformer_depth": [0, 0, 2, 2, 10, 10],
        "transformer_depth_middle": 10, "transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3,
        "use_linear_in_transformer": True, "context_dim": 2048,
    },
    "SD1.5": _UNET | {
        "adm_in_channels": None, "num_res_blocks": [2] * 4, "channel_mult": [1, 2, 4, 4],
        "transformer_depth": [1] * 6 + [0, 0], "transformer_depth_middle": 1,
        "transformer_depth_output": [1] * 9 + [0] * 3, "use_linear_in_transformer": False,
        "context_dim": 768,
    },
}  # fmt: skip
LANGUAGE_MODELS = {
    "Llama": "Llama2",
    "Qwen3": "Qwen3_4B",
    "Gemma": "Gemma2_2B",
    "Mistral": "Mistral3Small24B",
}


def shapes(family):
    return {name: list(tensor.shape) for name, tensor in _build(family).state_dict().items()}


def _build(family):
    arguments = torch.bfloat16, "meta", comfy.ops.manual_cast
    if family == "T5":
        from comfy.text_encoders import sd3_clip

        return sd3_clip.T5XXLModel(device="meta", dtype=torch.bfloat16).transformer
    if family in LANGUAGE_MODELS:
        from comfy.text_encoders import llama

        return getattr(llama, LANGUAGE_MODELS[family])({}, *arguments)
    return _diffusion_model(PROBES.get(family), UNETS.get(family))


def _diffusion_model(probes, unet=None):
    probes = {name: torch.empty(shape, device="meta") for name, shape in (probes or {}).items()}
    config = detection.model_config_from_unet_config(
        unet or detection.detect_unet_config(probes, "")
    )
    config.set_inference_dtype(torch.bfloat16, None)
    return config.get_model(probes, "", device="meta").diffusion_model


def with_diffusers_names(family, models):
    """By ComfyUI's own table, read backwards."""
    if family == "flux":
        tensors = load_file(f"{models}/diffusion_models/tiny_flux.safetensors")
        tensors = {
            key.replace("_norm.scale", "_norm.weight"): value for key, value in tensors.items()
        }
        table = comfy.utils.flux_to_diffusers(
            {"depth": 1, "depth_single_blocks": 1, "hidden_size": 256}
        )
    else:
        sizes = {n: t.shape for n, t in _diffusion_model(_sd3(4)).state_dict().items()}
        table = comfy.utils.mmdit_to_diffusers({"depth": 4})
        if family == "z-image":  # At a fifteenth of its width, with q, k and v alike.
            narrow = {3840: 256, 11520: 768, 15360: 1024, 10240: 512}
            sizes = {n: [narrow.get(s, s) for s in shape] for n, shape in shapes("Z-Image").items()}
            table = comfy.utils.z_image_to_diffusers({"n_layers": 1, "dim": 256})
        tensors = {name: torch.randn(*size).bfloat16() for name, size in sizes.items()}
    renamed = {}
    for theirs, target in table.items():
        key, span, *swap = (target, None) if isinstance(target, str) else target
        flux2 = any(
            word in theirs for word in ("linear_in", "linear_out", "qkv_mlp", "to_out.weight")
        )
        if key in tensors and not flux2:
            value = tensors[key].narrow(*span) if span else tensors[key]
            renamed[theirs] = (swap[0](value) if swap else value).clone()
    return renamed
