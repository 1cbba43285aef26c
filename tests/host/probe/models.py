"""Probes for patched models: what ComfyUI itself makes of a LoRA, and what it loaded."""

import json
import os

import comfy.lora
import comfy.utils
import folder_paths
import torch
from safetensors.torch import save_file

from . import families

TEXT = ("STRING", {})


def _save(tensors, name):
    copies = {key: value.detach().contiguous().clone() for key, value in tensors.items()}
    save_file(copies, os.path.join(folder_paths.get_output_directory(), name))
    return {}


def _patched(patcher, prefix):
    """ComfyUI's arithmetic, in float32. The caller's model must not have been sampled with."""
    tensors = {}
    for key, parameter in patcher.model.named_parameters():
        if key.startswith(prefix):
            weight = parameter.to(torch.float32, copy=True)
            weight = weight.dequantize() if hasattr(weight, "_qdata") else weight
            patches = patcher.patches.get(key, [])
            tensors[key.removeprefix(prefix)] = comfy.lora.calculate_weight(patches, weight, key)
    return tensors


def ProbePatchedModel(model, name):
    model.unpatch_model()
    return _save(_patched(model, "diffusion_model."), name)


def ProbePatchedClip(clip, name):
    clip.patcher.unpatch_model()
    return _save(_patched(clip.patcher, "clip_l.transformer."), name)


def ProbeConditioning(conditioning, name):
    return _save({"text": conditioning[0][0]}, name)


def ProbeAfter(value, after):
    """Passes a value on once something else has run."""
    return (value,)


def ProbeSecondCopy(model):
    load, arguments = model.cached_patcher_init
    copy = load(*arguments, disable_dynamic=True)
    assert copy.model is not model.model
    return (copy,)


def ProbeUnetNames(family):
    """Diffusers' name for each of a UNet's tensors, by ComfyUI's table."""
    table = comfy.utils.unet_to_diffusers(families.UNETS[family])
    return {"ui": {"json": [json.dumps([table, families.shapes(family)])]}}


def register(node):
    node({"model": ("MODEL",), "name": TEXT}, output=True)(ProbePatchedModel)
    node({"clip": ("CLIP",), "name": TEXT}, output=True)(ProbePatchedClip)
    node({"conditioning": ("CONDITIONING",), "name": TEXT}, output=True)(ProbeConditioning)
    node({"value": ("*",), "after": ("*",)}, ("*",))(ProbeAfter)
    node({"model": ("MODEL",)}, ("MODEL",))(ProbeSecondCopy)
    node({"family": TEXT}, output=True)(ProbeUnetNames)
