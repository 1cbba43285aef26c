"""Nodes for the host tests: they make tiny models, and show what the stock loaders loaded."""

import json
import os
from unittest import mock

import comfy.model_detection
import comfy.sd
import comfy.taesd.taesd
import comfy.utils
import folder_paths
import torch
from safetensors.torch import save_file

from . import families, models

WIDTH = 256
PROBES = {
    "flux": {
        "img_in.weight": (WIDTH, 64),
        "txt_in.weight": (WIDTH, 768),
        "vector_in.in_layer.weight": (WIDTH, 768),
        "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
        "single_blocks.0.linear1.weight": (7 * WIDTH, WIDTH),
    },
    "wan": {
        "head.modulation": (1, 2, WIDTH),
        "head.head.weight": (64, WIDTH),
        "patch_embedding.weight": (WIDTH, 16, 1, 2, 2),
        "blocks.0.ffn.0.weight": (2 * WIDTH, WIDTH),
    },
}


PROBES["new"] = PROBES["wan"] | {"blocks.0.plain.weight": (WIDTH, WIDTH)}


def node(required, returns=(), output=False):
    def define(function):
        members = {
            "INPUT_TYPES": classmethod(lambda cls: {"required": required}),
            "RETURN_TYPES": returns,
            "OUTPUT_NODE": output,
            "FUNCTION": "run",
            "run": staticmethod(function),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return define


NODE_CLASS_MAPPINGS = {}
TEXT = ("STRING", {})


@node({"family": TEXT, "name": TEXT}, output=True)
def ProbeMake(family, name):
    probes = {key: torch.zeros(shape) for key, shape in PROBES[family].items()}
    config = comfy.model_detection.model_config_from_unet(probes, "")
    config.set_inference_dtype(torch.float32, None)
    random, tensors = torch.Generator().manual_seed(0), {}
    for key, tensor in config.get_model(probes, "").diffusion_model.state_dict().items():
        values = torch.randn(tensor.shape, generator=random)
        size = tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.02
        key = key.replace("_norm.weight", "_norm.scale") if family == "flux" else key
        tensors[key] = (values * size + ("norm" in key and "bias" not in key)).bfloat16()
    save_file(tensors, os.path.join(folder_paths.models_dir, "diffusion_models", name))
    return {}


@node({"model": ("MODEL",)}, ("CONDITIONING", "LATENT"))
def ProbeInputs(model):
    config, random = model.model.model_config.unet_config, torch.Generator().manual_seed(1)
    video = config["image_model"].startswith("wan")
    text = torch.randn(1, 8, 4096 if video else 768, generator=random)
    pooled = {"pooled_output": torch.randn(1, 768, generator=random)}
    return [[text, pooled]], {"samples": torch.zeros((1, 16, 1, 8, 8) if video else (1, 16, 8, 8))}


@node({"model": ("MODEL",), "latent": ("LATENT",), "name": TEXT}, output=True)
def ProbeDump(model, latent, name):
    network, tensors, layers = model.model.diffusion_model, {}, {}
    for key, parameter in network.named_parameters():
        quantized = hasattr(parameter, "_qdata")
        values = parameter.dequantize() if quantized else parameter
        module = network.get_submodule(key.rpartition(".")[0])
        if getattr(module, "scale_weight", None) is not None and key.endswith(".weight"):
            values = module.convert_weight(values.float())  # Releases before the comfy convention.
        tensors[key] = values.detach().float().clone()
        if quantized:
            layers[key] = [module.quant_format, module._full_precision_mm_config]
    tensors["latent"] = latent["samples"].contiguous()
    path = os.path.join(folder_paths.get_output_directory(), name)
    save_file(tensors, path, {"layers": json.dumps(layers)})
    return {}


@node({"name": TEXT}, output=True)
def ProbeMakeVae(name):
    torch.manual_seed(0)
    tensors = comfy.taesd.taesd.TAESD(latent_channels=16).state_dict()
    tensors = {k: torch.randn(t.shape) * 0.04 if t.ndim else t.clone() for k, t in tensors.items()}
    os.makedirs(folder := os.path.join(folder_paths.models_dir, "vae"), exist_ok=True)
    save_file(tensors, os.path.join(folder, name))
    return {}


@node({"name": TEXT}, output=True)
def ProbeMakeWanVae(name):
    from comfy.ldm.wan.vae import WanVAE

    sizes = {"dim": 8, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "attn_scales": []}
    state = WanVAE(**sizes, temperal_downsample=[False, True, True]).state_dict()
    torch.manual_seed(0)
    tensors = {
        key: torch.ones(t.shape)
        if "gamma" in key
        else torch.randn(t.shape) * t[0].numel() ** -0.5 / 2
        for key, t in state.items()
    }
    save_file(tensors, os.path.join(folder_paths.models_dir, "vae", name))
    return {}


@node({"text": TEXT}, ("*",))
def ProbeText(text):
    return (text,)


@node({"name": TEXT, "layer": TEXT}, output=True)
def ProbeLargeInputs(name, layer):
    """A layer's output error on inputs of about 5,000, loaded as on a GPU with FP8 matmul."""
    with mock.patch("comfy.model_management.supports_fp8_compute", lambda device: True):
        model = comfy.sd.load_diffusion_model(folder_paths.get_full_path("diffusion_models", name))
    linear = model.model.diffusion_model.get_submodule(layer)
    inputs = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(0)) * 1500
    exact = inputs @ linear.weight.dequantize().float().T + linear.bias
    return {"ui": {"error": [((linear(inputs) - exact).norm() / exact.norm()).item()]}}


@node({"clip": ("CLIP",), "layer": TEXT}, output=True)
def ProbeClipNorm(clip, layer):
    weight = clip.cond_stage_model.clip_l.transformer.get_submodule(layer).weight
    return {"ui": {"norm": [weight.float().norm().item()]}}


@node({"family": TEXT, "name": TEXT}, output=True)
def ProbeDiffusers(family, name):
    """A model under diffusers' names, and in the output folder what the loader renames it to."""
    tensors = families.with_diffusers_names(family, folder_paths.models_dir)
    save_file(tensors, os.path.join(folder_paths.models_dir, "diffusion_models", name))
    renamed = comfy.model_detection.convert_diffusers_mmdit(tensors)
    save_file(renamed, os.path.join(folder_paths.get_output_directory(), name))
    return {}


models.register(node)

from . import calibration, faults, new_model, node_runs  # noqa: E402, F401
