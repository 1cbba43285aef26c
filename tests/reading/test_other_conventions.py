"""Conventions whose writers do not install, from bytes laid out by their specifications."""

import os
import shutil
import zipfile

import pytest
import torch
from helpers import block_model, converted, declare, decoded, noise, raw, scaled, spread, write

import weightpress as wp

LAYER = "blocks.0.fc"
NAME = f"{LAYER}.weight"
CODES, SCALE = scaled(noise(8, 16))
ROWS = noise(8, 1, seed=1, dtype=torch.float32).abs()
FP4_BYTES = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2, dtype=torch.uint8)
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6] * 2)


@pytest.mark.parametrize(
    "codes", [CODES, (noise(8, 16) * 1000).to(torch.int8)], ids=["fp8", "int8"]
)
def test_lightx2v(tmp_path, codes):
    path = write(tmp_path / "a.safetensors", {NAME: codes, f"{NAME}_scale": ROWS})
    assert torch.equal(decoded(path)[NAME], codes.float() * ROWS)


def test_mistral_and_deepseek_v4_spellings(tmp_path):
    exponent = torch.tensor([[125]], dtype=torch.uint8)
    tensors = {
        "a.weight": CODES, "a.qscale_weight": SCALE, "a.qscale_act": torch.tensor(2.0),
        "b.weight": CODES.clone(), "b.scale": exponent,
        "c.weight": FP4_BYTES[None].view(torch.int8), "c.scale": exponent,
        "norm.scale": torch.ones(3),
    }  # fmt: skip
    result = decoded(write(tmp_path / "a.safetensors", tensors))
    assert result.keys() == {"a.weight", "b.weight", "c.weight", "norm.scale"}
    assert torch.equal(result["a.weight"], CODES.float() * SCALE)
    assert torch.equal(result["b.weight"], CODES.float() / 4)
    assert torch.equal(result["c.weight"], FP4_VALUES[None] / 4)


def test_gpt_oss(tmp_path):
    exponents = torch.arange(120, 132, dtype=torch.uint8).reshape(2, 3, 2)
    tensors = {"mlp.up_blocks": FP4_BYTES.repeat(2, 3, 2, 1), "mlp.up_scales": exponents}
    expected = FP4_VALUES.repeat(2) * spread(2 ** (exponents - 127.0), (2, 3, 64), (1, 32))
    result = decoded(write(tmp_path / "a.safetensors", tensors))
    assert list(result) == ["mlp.up"] and torch.equal(result["mlp.up"], expected)


@pytest.mark.parametrize("scale", [SCALE, ROWS, ROWS.T], ids=["tensor", "column", "row"])
@pytest.mark.parametrize("key", [LAYER, f"{NAME}_scale"])
@pytest.mark.parametrize("inside", [False, True])
def test_sidecar_is_applied_once(tmp_path, scale, key, inside):
    write(
        tmp_path / "model.safetensors", {NAME: CODES} | ({f"{NAME}_scale": scale} if inside else {})
    )
    write(tmp_path / "fp8_scales.safetensors", {key: scale})
    result = decoded(tmp_path)
    assert list(result) == [NAME] and torch.equal(
        result[NAME], CODES.float() * scale.reshape(-1, 1)
    )


def test_sidecar_in_pickles(tmp_path):
    torch.save({NAME: CODES}, tmp_path / "pytorch_model.bin")
    torch.save({LAYER: 0.25}, tmp_path / "fp8_scales.pth")
    assert torch.equal(decoded(tmp_path)[NAME], CODES.float() / 4)


def test_bad_sidecars(tmp_path, refused):
    write(tmp_path / "model.safetensors", {NAME: CODES, f"{NAME}_scale": SCALE})
    write(tmp_path / "fp8_scales.safetensors", {LAYER: SCALE * 2})
    assert "contradict" in refused("dequantize", tmp_path)
    write(tmp_path / "fp8_scales.safetensors", {"ghost": SCALE})
    assert "scales ghost.weight, which the checkpoint lacks" in refused("dequantize", tmp_path)


def test_a_sidecar_among_many_models_serves_only_its_own(model, tmp_path):
    ours = wp.save(wp.quantize(wp.load(model)), tmp_path / "x.safetensors", convention="sidecar")
    plain = {name: tensor.to(CODES.dtype) for name, tensor in block_model().items()}
    assert wp.compare(wp.load(model), wp.load(ours.output)).error < 0.03
    other = decoded(write(tmp_path / "plain.safetensors", plain))
    assert torch.equal(other["blocks.0.attn.weight"], plain["blocks.0.attn.weight"].float())


def test_hunyuan_video(tmp_path):
    torch.save({"module": {NAME: CODES, "bias": noise(3)}}, tmp_path / "states_fp8.pt")
    torch.save({LAYER: SCALE.bfloat16()}, tmp_path / "states_fp8_map.pt")
    for path in (tmp_path, tmp_path / "states_fp8.pt"):
        assert torch.equal(decoded(path)[NAME], CODES.float() * SCALE.bfloat16().float())


def test_mixed_file(tmp_path):
    tensors = {f"{layer}.weight": CODES for layer in "abcd"}
    tensors |= {"a.weight_scale": SCALE, "a.comfy_quant": declare(format="float8_e4m3fn")}
    tensors |= {"b.scale_weight": SCALE, "c.weight_scale_inv": SCALE, "d.weight_scale": SCALE}
    result = decoded(write(tmp_path / "a.safetensors", tensors))
    assert [raw(tensor) for tensor in result.values()] == [raw(CODES.float() * SCALE)] * 4


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{LAYER}.qweight": torch.ones(2, 2).int()}, "of an unknown kind"),
        ({f"{NAME}._data._data": FP4_BYTES, f"{NAME}._scale": SCALE}, "of an unknown kind"),
        ({f"{LAYER}_blocks": FP4_BYTES.repeat(1, 1, 1)}, "which the checkpoint lacks"),
        ({f"{NAME}_scale": SCALE}, "which the checkpoint lacks"),
        ({NAME: CODES, f"{NAME}_scale": SCALE, f"{LAYER}.scale_weight": SCALE * 2}, "contradict"),
        ({NAME: CODES, f"{NAME}_scale": SCALE, f"{NAME}_zero_point": SCALE}, "of an unknown kind"),
        (
            {NAME: CODES.view(torch.int8), f"{LAYER}.comfy_quant": declare(format="convrot_w4a4")},
            "whole runs of 256",
        ),
    ],
)
def test_codes_never_pass_for_weights(tmp_path, refused, tensors, cause):
    error = refused("dequantize", write(tmp_path / "a.safetensors", tensors))
    assert cause in error and LAYER in error


@pytest.mark.parametrize("wrapper", [None, "state_dict", "module", "model"])
@pytest.mark.parametrize("form", ["zip", "old", "compressed"])
def test_pickles(tmp_path, wrapper, form):
    whole = noise(6, 8)
    tensors = {
        "a": whole,
        "transposed": whole.T,
        "slice": whole[2:4, 1::3],
        "wide": whole[0].expand(3, 8),
    }
    tensors |= {"tail": whole[3:], "scalar": torch.tensor(3), "empty": torch.zeros(0, 2)}
    path = tmp_path / "a.ckpt"
    saved = {wrapper: tensors, "epoch": 3} if wrapper else tensors
    torch.save(saved, path, _use_new_zipfile_serialization=form != "old")
    if form == "compressed":
        shutil.move(path, tmp_path / "stored")
        with zipfile.ZipFile(tmp_path / "stored") as old, zipfile.ZipFile(path, "w", 8) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    result = converted(wp.load(path))
    assert {n: raw(t) for n, t in result.items()} == {
        n: raw(t.contiguous()) for n, t in tensors.items()
    }


def test_a_pickles_weights_stay_on_disk(tmp_path):
    torch.save({NAME: noise(512, 512), "t.weight": noise(1024, 1024).T}, tmp_path / "a.pt")
    checkpoint = wp.load(tmp_path / "a.pt")
    stored = [weight.tensors["weight"] for weight in checkpoint.opened.weights.values()]
    assert all(hasattr(getattr(tensor, "storage", tensor), "offset") for tensor in stored)
    result = converted(wp.quantize(checkpoint))
    assert raw(result[NAME]) == raw(scaled(noise(512, 512))[0])
    assert torch.equal(result["t.weight"], noise(1024, 1024).T)


def test_a_pickle_that_holds_code_is_not_run(tmp_path, refused):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({NAME: noise(2, 2), "extra": Payload()}, tmp_path / "a.pt")
    assert "holds code" in refused("dequantize", tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_bad_pickles(tmp_path, refused):
    path = tmp_path / "a.pt"
    torch.save([noise(2)], path)
    assert "holds a list" in refused("inspect", path)
    path.write_bytes(path.read_bytes()[:300])
    assert "damaged or cut short" in refused("inspect", path)
