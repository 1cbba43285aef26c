"""Banks of experts: one tensor that holds a matrix for each expert."""

import pytest
import torch
from helpers import declaration_of, declare, decoded, noise, raw, read, relative_error, write
from one_layer import ERRORS, LAYER, NAME, kitchen, kitchen_decodes

import weightpress as wp

BANK = "layers.0.mlp.experts.up"
EXPERTS, ROWS, COLUMNS = 3, 272, 256  # The rows are not whole tiles of NVFP4's scales.


def bank():
    return torch.stack([noise(ROWS, COLUMNS, seed=e) * (e + 1) for e in range(EXPERTS)])


def expert(tensors, index):
    """One expert as an ordinary layer, taken from the bank as ComfyUI takes it."""
    layer = {}
    for name, tensor in tensors.items():
        is_shared = name.endswith(("comfy_quant", "codebook")) or tensor.ndim == 0
        layer[name.replace(BANK, LAYER)] = tensor if is_shared else tensor[index]
    return layer


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int8-convrot", "w4a8", "w5a8"])
def test_kitchen_decodes_each_expert(tmp_path, small_chunks, format):
    source = wp.load(write(tmp_path / "m.safetensors", {f"{BANK}.weight": bank()}))
    report = wp.save(wp.quantize(source, format), comfyui_release="0.45")
    tensors = read(report.output)
    assert report.tensors[0].format == format
    assert declaration_of(tensors, BANK)["num_experts"] == EXPERTS
    theirs = torch.stack([kitchen_decodes(expert(tensors, index)) for index in range(EXPERTS)])
    torch.testing.assert_close(theirs, decoded(report.output)[f"{BANK}.weight"], rtol=0, atol=1e-6)
    assert report.error == pytest.approx(relative_error(theirs, bank()), rel=1e-3)
    assert report.error < 1.05 * ERRORS[format][0]
    assert wp.compare(source, wp.load(report.output)).to_dict()["error"] == pytest.approx(
        report.error, rel=1e-3
    )
    like = wp.quantize(source, like=report.output)
    again = wp.save(like, tmp_path / "like.safetensors", comfyui_release="0.45")
    assert again.output.read_bytes() == report.output.read_bytes()


@pytest.mark.parametrize("format", ["float8_e4m3fn", "nvfp4"])
def test_a_bank_with_a_scale_for_each_expert_is_read_and_copied(tmp_path, small_chunks, format):
    layers = []
    for weight in bank().float():
        if format == "nvfp4":
            scale = weight.abs().max() / 2688
            codes, blocks = kitchen.quantize_nvfp4(weight, scale)
            layers.append({"": codes, "_scale": blocks, "_scale_2": scale})
        else:
            scale = weight.abs().max() / 448
            layers.append({"": kitchen.quantize_per_tensor_fp8(weight, scale), "_scale": scale})
    tensors = {
        f"{BANK}.weight{role}": torch.stack([layer[role] for layer in layers]) for role in layers[0]
    }
    declaration = declare(format=format, num_experts=EXPERTS, full_precision_matrix_mult=True)
    stored = tensors | {f"{BANK}.comfy_quant": declaration}
    path = write(tmp_path / "m.safetensors", stored)
    theirs = torch.stack([kitchen_decodes(expert(stored, index)) for index in range(EXPERTS)])
    torch.testing.assert_close(decoded(path)[f"{BANK}.weight"], theirs, rtol=0, atol=1e-6)
    assert wp.inspect(path).to_dict()["problems"] == []
    copy = read(wp.save(wp.load(path)).output)
    for name, tensor in tensors.items():
        assert (copy[name].shape, raw(copy[name])) == (tensor.shape, raw(tensor))


@pytest.mark.parametrize("convention", ["legacy", "deepseek", "sidecar"])
def test_other_conventions_keep_a_bank(tmp_path, convention):
    tensors = {f"{BANK}.weight": bank(), NAME: noise(256, 256)}
    source = wp.load(write(tmp_path / "m.safetensors", tensors))
    report = wp.save(wp.quantize(source), convention=convention)
    assert [tensor.name for tensor in report.tensors if tensor.converted] == [NAME]
