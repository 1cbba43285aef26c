"""Runs files through the real ComfyUI-GGUF, in ComfyUI's Python.

It shares no code with weightpress.
"""

import importlib
import os
import sys
import types
from pathlib import Path

import comfy.model_detection
import comfy.sample
import comfy.sd
import folder_paths
import torch
from safetensors.torch import load_file, save_file

sys.modules["pack"] = types.ModuleType("pack")
sys.modules["pack"].__path__ = [os.environ["COMFYUI_GGUF_ROOT"]]
nodes, loader, dequant = (
    importlib.import_module(f"pack.{n}") for n in ("nodes", "loader", "dequant")
)
MODELS = {
    "flux": (768, {
        "img_in.weight": (256, 64), "txt_in.weight": (256, 768),
        "vector_in.in_layer.weight": (256, 768), "single_blocks.0.linear1.weight": (1792, 256),
        "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
    }),
    "wan": (4096, {
        "head.modulation": (1, 2, 256), "head.head.weight": (64, 256),
        "patch_embedding.weight": (256, 16, 1, 2, 2), "blocks.0.ffn.0.weight": (512, 256),
    }),
    "ltx": (4096, {
        "adaln_single.emb.timestep_embedder.linear_1.bias": (768,),
        "transformer_blocks.0.attn2.to_k.weight": (768, 768),
    }),
    "z-image": (2560, {
        "cap_embedder.1.weight": (3840, 2560), "noise_refiner.0.attention.k_norm.weight": (128,),
        "layers.0.attention.qkv.weight": (1,), "cap_pad_token": (1, 3840),
    }),
    "qwen-image": (3584, {
        "txt_norm.weight": (3584,), "img_in.weight": (3072, 64),
        "transformer_blocks.0.img_mod.1.weight": (1,),
    }),
}  # fmt: skip
"""The width of each model's prompt, and the tensors from which ComfyUI detects the rest."""


def make(name, path):
    probes = {key: torch.empty(shape, device="meta") for key, shape in MODELS[name][1].items()}
    config = comfy.model_detection.model_config_from_unet(probes, "")
    config.set_inference_dtype(torch.bfloat16, None)
    torch.manual_seed(0)
    tensors = {}
    for key, meta in config.get_model(probes, "", "meta").diffusion_model.state_dict().items():
        values = torch.randn(meta.shape, dtype=torch.bfloat16)
        if meta.ndim > 1:
            tensors[key] = values * (0.5 * meta[0].numel() ** -0.5)
        else:
            tensors[key] = values * 0.02 + ("norm" in key and "bias" not in key)
    save_file(tensors, path)


def load(path):
    if not path.endswith(".gguf"):
        return comfy.sd.load_diffusion_model(path)
    folder_paths.add_model_folder_path("diffusion_models", str(Path(path).parent), is_default=True)
    return nodes.UnetLoaderGGUF().load_unet(Path(path).name)[0]


def sample(name, path, lora=None):
    """Save what one step of sampling adds to the noise, beside the model."""
    model = load(path)
    if lora:
        model = comfy.sd.load_lora_for_models(model, None, load_file(lora), 1, 0)[0]
    text = torch.randn(1, 8, MODELS[name][0], generator=torch.Generator().manual_seed(0))
    extras = {"pooled_output": torch.ones(1, 768)}
    prompt = [[text, extras | ({"attention_mask": torch.ones(1, 8)} if name == "ltx" else {})]]
    latent = comfy.sample.fix_empty_latent_channels(model, torch.zeros(1, 16, 8, 8))
    noise = comfy.sample.prepare_noise(latent, 1)
    result = comfy.sample.sample(model, noise, 1, 1, "euler", "simple", prompt, prompt, latent)
    torch.save(torch.Tensor(result - noise), f"{path}.pt")
    comfy.model_management.unload_all_models()


def describe(path):
    """The model that the loader builds, and the shapes of the layers that stay packed in it."""
    model = load(path).model
    weights = [p for p in model.diffusion_model.parameters() if dequant.is_quantized(p)]
    return (
        type(model.model_config).__name__,
        model.model_type.name,
        sorted(w.shape for w in weights),
    )


def encoder_names(path):
    return list(loader.gguf_clip_loader(path))


def decode(path, dtype, is_encoder=False):
    """Save every tensor as the pack unpacks it, beside the file."""
    state = loader.gguf_clip_loader(path) if is_encoder else loader.gguf_sd_loader(path)
    dtype = getattr(torch, dtype) if dtype else None
    values = {n: dequant.dequantize_tensor(t, torch.float32, dtype) for n, t in state.items()}
    torch.save({name: torch.Tensor(value) for name, value in values.items()}, f"{path}.pt")
