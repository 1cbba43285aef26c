"""Casting the tensors that are not quantized, and leaving out those that no loader reads."""

import json

import pytest
import torch
from downloads import sparse_model
from headers import headers, write_header
from helpers import block_model, noise, raw, read, write

import weightpress as wp

MODEL = {name: tensor.float() * 1.001 for name, tensor in block_model().items()}
UNUSED = {f"model_ema.{name.replace('.', '')}": tensor * 2 for name, tensor in MODEL.items()}
UNUSED |= {"model_ema.num_updates": torch.tensor(9), "optimizer.state.0.exp_avg": noise(8, 8)}


@pytest.fixture
def trained(tmp_path):
    return write(tmp_path / "m.safetensors", MODEL | UNUSED | {"ids": torch.arange(5)})


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_values_are_those_of_torch(run, trained, name, dtype, small_chunks):
    assert run("convert", trained, "--dtype", name, "--drop-unused")[0] == 0
    result = read(trained.with_name(f"m_pruned_{name}.safetensors"))
    assert result.pop("ids").equal(torch.arange(5)) and result.keys() == MODEL.keys()
    assert all(raw(result[key]) == raw(MODEL[key].to(dtype)) for key in MODEL)


def test_an_overflow_is_an_error(refused, tmp_path):
    path = write(tmp_path / "m.safetensors", MODEL | {"big": torch.tensor([1.0, 70000.0])})
    assert "'big': it holds 70000" in refused("convert", path, "--dtype", "fp16")


def test_quantized_layers_and_rotary_frequencies_stay(tmp_path):
    path = write(tmp_path / "m.safetensors", MODEL | {"rope.inv_freq": torch.rand(8)})
    quantized = wp.save(wp.quantize(wp.load(path))).output
    before, after = (
        read(quantized),
        read(wp.save(wp.convert(wp.load(quantized), dtype="fp16")).output),
    )
    changed = {name for name in before if raw(before[name]) != raw(after[name])}
    assert "img_in.weight" in changed and "rope.inv_freq" not in changed
    assert not [name for name in changed if name.startswith("blocks.0.attn.weight")]


@pytest.mark.parametrize("step", [wp.quantize, wp.dequantize])
def test_the_other_steps_drop_too(trained, step):
    result = read(wp.save(step(wp.load(trained), drop_unused=True)).output)
    assert result.keys().isdisjoint(UNUSED) and result.keys() >= MODEL.keys()


def test_ema_weights_stay_if_they_are_the_only_ones(tmp_path):
    path = write(tmp_path / "m.safetensors", UNUSED | {"vae.conv.weight": noise(4, 4)})
    result = read(wp.save(wp.convert(wp.load(path), drop_unused=True)).output)
    assert result.keys() == {*UNUSED, "vae.conv.weight"} - {"optimizer.state.0.exp_avg"}


def test_another_dtype_makes_an_output_stale(run, refused, trained):
    flags = "-o", trained.with_name("out.safetensors"), "--skip-existing"
    assert run("convert", trained, "--dtype", "fp16", *flags)[0] == 0
    assert "Already saved" in run("convert", trained, "--dtype", "fp16", *flags)[1]
    refused("convert", trained, "--dtype", "bf16", *flags)
    refused("convert", trained, "--dtype", "fp16", "--drop-unused", *flags)


def test_inspect_says_what_each_would_save(run, trained):
    savings = json.loads(run("inspect", trained, "--json")[1])["savings"]
    assert {one["kind"] for one in savings} == {"cast", "drop_unused", "cast_and_drop_unused"}
    for saving in savings:
        output = trained.with_name(f"{saving['kind']}.safetensors")
        assert run(*saving["command"].split()[1:], "-o", output)[0] == 0
        saved = trained.stat().st_size - output.stat().st_size
        assert saving["bytes"] == pytest.approx(saved, abs=2000)
    assert "--dtype fp16" in run("inspect", trained)[1]
    assert "convert --dtype" in run("dequantize", trained, "--dtype", "fp16")[2]


def test_a_model_that_cannot_be_quantized_is_recommended_in_16_bits(tmp_path):
    tensors = {name: ("F32", shape) for name, (_, shape) in headers()["clip_g"]["tensors"].items()}
    wide = wp.load(write_header(tmp_path / "wide.safetensors", {"tensors": tensors}))
    report = wp.save(wp.quantize(wide, "recommended", gpu="RTX 3060"), dry_run=True)
    assert report.output.name == "wide_fp16.safetensors"
    assert report.output_bytes == pytest.approx(report.input_bytes / 2, rel=0.001)
    narrow = wp.load(sparse_model(tmp_path / "narrow.safetensors", "clip_g"))
    assert wp.save(wp.quantize(narrow, "recommended", gpu="RTX 3060"), dry_run=True).kept
