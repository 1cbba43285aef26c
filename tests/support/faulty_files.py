"""Each of the loader's silent faults, planted in a sound 16-bit model."""

import json
import shlex

import torch
from helpers import E4M3, E5M2, declare, scaled

FP8 = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
PREFIX = "model.diffusion_model."


def quantized(tensors, layer, scale_key="weight_scale", dtype=E4M3, declaration=FP8):
    codes, scale = scaled(tensors[f"{layer}.weight"], dtype)
    added = {f"{layer}.comfy_quant": declare(**declaration)} if declaration else {}
    return tensors | {f"{layer}.weight": codes, f"{layer}.{scale_key}": scale} | added


def undeclared(tensors, layer):
    return quantized(tensors, layer, declaration=None), None


def input_clips(tensors, layer):
    return quantized(tensors, layer, declaration={"format": "float8_e4m3fn"}), None


def zero_scale(tensors, layer):
    return quantized(tensors | {f"{layer}.weight": tensors[f"{layer}.weight"] * 0}, layer), None


def header_prefix(tensors, layer):
    tensors = {PREFIX + n: t for n, t in quantized(tensors, layer, declaration=None).items()}
    return tensors, {"_quantization_metadata": json.dumps({"layers": {layer: FP8}})}


def legacy_not_e4m3(tensors, layer):
    marker = {"scaled_fp8": torch.zeros(2, dtype=E5M2)}
    return quantized(tensors, layer, "scale_weight", E5M2, None) | marker, None


def scaled_16_bit(tensors, layer):
    added = {"scaled_fp8": torch.zeros(2, dtype=E4M3), f"{layer}.scale_weight": torch.ones(())}
    return tensors | added, None


def ignored_scale(tensors, layer):
    return quantized(tensors, "patch_embedding"), None


def packed_probe(tensors, layer):
    from comfy_kitchen.backends.eager import quantize_nvfp4

    layer_scale = tensors["txt_in.weight"].float().abs().max() / 2688
    codes, scales = quantize_nvfp4(tensors["txt_in.weight"], layer_scale)
    added = {"weight": codes, "weight_scale": scales, "weight_scale_2": layer_scale}
    added["comfy_quant"] = declare(format="nvfp4")
    return tensors | {f"txt_in.{role}": tensor for role, tensor in added.items()}, None


def repair(path, kind, run):
    """Run the command that ``inspect`` gives for this kind of problem: gives the new file."""
    problems = json.loads(run("inspect", path, "--json")[1])["problems"]
    (command,) = (problem["command"] for problem in problems if problem["kind"] == kind)
    assert f"Repair        {command}" in run("inspect", path)[1]
    output = path.with_name(f"repaired_{path.name}")
    words = [word.strip("\"'") for word in shlex.split(command, posix=False)]
    assert words[0] == "weightpress" and run(*words[1:], "-o", output)[0] == 0
    assert json.loads(run("inspect", output, "--json")[1])["problems"] == []
    return output
