"""The names and shapes of real models, from ComfyUI's own classes, built without weights."""

import comfy.model_detection as detection
import comfy.utils
import torch
from safetensors.torch import load_file

_Z_IMAGE = {
    "cap_embedder.1.weight": (3840, 2560),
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


def shapes(family):
    model = (
        _diffusion_model(_Z_IMAGE) if family == "Z-Image" else _diffusion_model({}, UNETS[family])
    )
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def _diffusion_model(probes, unet=None):
    probes = {name: torch.empty(shape, device="meta") for name, shape in probes.items()}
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
