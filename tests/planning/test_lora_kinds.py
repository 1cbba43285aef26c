"""Every kind of LoRA against ComfyUI's result, and merging only the part of one that fits."""

import pytest
import torch
from helpers import FIXTURES, block_model, converted, noise, read, relative_error, write
from test_lora import NAME, pair

import weightpress as wp
from weightpress.kernels.backend import Backend

STORED = read(FIXTURES / "loras.safetensors")
KINDS = sorted({name.partition("/")[0] for name in STORED} - {"model"})
F32 = torch.float32


def stored(prefix):
    return {name.removeprefix(prefix): t for name, t in STORED.items() if name.startswith(prefix)}


def merged(tmp_path, model, lora, strength=1.0, **options):
    checkpoint = wp.load(write(tmp_path / "base.safetensors", model))
    return wp.apply_lora(
        checkpoint, write(tmp_path / "lora.safetensors", lora), strength, **options
    )


@pytest.mark.parametrize("chunk", [100, 100_000])
@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_are_comfyuis(tmp_path, monkeypatch, kind, chunk):
    monkeypatch.setattr(Backend, "chunk_elements", chunk)
    model, expected = stored("model/base/"), stored(f"{kind}/result/")
    result = converted(merged(tmp_path, model, stored(f"{kind}/lora/"), 0.7))
    assert any(not torch.equal(model[name], expected[name]) for name in expected)
    torch.testing.assert_close(result, model | expected, atol=2e-6, rtol=1e-5)


def test_a_dora_on_a_quantized_layer_sees_its_decoded_values(tmp_path, small_chunks):
    lora, change = pair("blocks.0.attn", 256, 256)
    lora["blocks.0.attn.dora_scale"] = magnitudes = noise(256, 1, dtype=F32) + 1
    source = wp.load(write(tmp_path / "m.safetensors", block_model()))
    small = wp.load(wp.save(wp.quantize(source, "mxfp8")).output)
    old = converted(wp.dequantize(small, "fp32"))["blocks.0.attn.weight"]
    baked = wp.apply_lora(small, write(tmp_path / "lora.safetensors", lora))
    result = converted(wp.dequantize(baked, "fp32"))["blocks.0.attn.weight"]
    assert relative_error(result, (old + change) * magnitudes / old.norm(dim=1)[:, None]) < 1e-6


@pytest.mark.parametrize(
    ("fused", "module", "rows"),
    [
        ("blocks.0.img_mlp.gate_up", "blocks.0.img_mlp.proj", slice(48, 96)),
        ("blocks.0.attn.qkv", "diffusion_model.blocks.0.attn.k_proj", slice(32, 64)),
        ("blocks.0.proj.qkv", "lora_unet_blocks_0_proj_v", slice(64, 96)),
        ("double_blocks.0.txt_attn.qkv", "double_blocks.0.processor.qkv_lora2", slice(0, 96)),
    ],
)
def test_a_part_of_a_fused_layer(tmp_path, fused, module, rows):
    ends = (".up.weight", ".down.weight") if "lora2" in module else (".lora_B", ".lora_A")
    model = {f"{fused}.weight": noise(96, 16, dtype=F32)}
    lora, change = pair(module, rows.stop - rows.start, 16, ends)
    result = converted(merged(tmp_path, model, lora))
    model[f"{fused}.weight"][rows] += change
    torch.testing.assert_close(result, model)


def test_a_control_lora_of_flux_widens_its_input(tmp_path):
    norm = "single_blocks.0.norm.key_norm.scale"
    model = {"img_in.weight": noise(32, 8), "img_in.bias": noise(32), norm: noise(4)}
    model = {name: tensor.float() for name, tensor in model.items()}
    lora, change = pair("img_in", 32, 16, (".lora_B.weight", ".lora_A.weight"))
    lora |= {"img_in.lora_B.bias": noise(32, seed=1), norm: noise(4, seed=2)}
    change[:, :8] += model["img_in.weight"]
    bias = model["img_in.bias"] + lora["img_in.lora_B.bias"]
    expected = {"img_in.weight": change, "img_in.bias": bias, norm: lora[norm].float()}
    torch.testing.assert_close(converted(merged(tmp_path, model, lora)), expected)


def test_a_partial_merge_lists_what_it_leaves_and_its_share(run, refused, tmp_path):
    model = write(tmp_path / "m.safetensors", block_model(dtype=F32))
    lora, change = pair("blocks.1.mlp")
    left = [pair(f"blocks.{n}.k_img", seed=n) for n in (0, 1)] + [pair("blocks.0.attn", seed=5)]
    path = write(tmp_path / "l.safetensors", lora | {k: v for t, _ in left for k, v in t.items()})
    assert "--lora-partial" in refused("convert", model, "--lora", path)
    output = tmp_path / "out.safetensors"
    code, _, warning = run("convert", model, "--lora", path, "--lora-partial", "-o", output)
    lost = sum(float(one.square().sum()) for _, one in left)
    assert code == 0 and f"{lost / (lost + float(change.square().sum())):.1%}" in warning
    assert "3 of its 4 layers" in warning and "blocks.0.attn, blocks.*.k_img (2)" in warning
    expected = read(model)
    expected[NAME] += change
    torch.testing.assert_close(read(output), expected)


@pytest.mark.parametrize("module", ["blocks.7.other", "blocks.0.attn"])
def test_a_lora_of_which_nothing_fits_is_always_an_error(refused, model, tmp_path, module):
    path = write(tmp_path / "l.safetensors", pair(module)[0])
    assert "--lora-partial" not in refused("convert", model, "--lora", path, "--lora-partial")


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"dora_scale": noise(7, 1)}, "7 magnitudes"),
        ({"oft_blocks": noise(3, 4, 4)}, "rotates blocks"),
        ({"oft_blocks": noise(68, 4, 5)}, "not square"),
        ({"oft_blocks": noise(9, 68, 4, 4)}, "rotates blocks"),
        ({"reshape_weight": torch.tensor([272, 8])}, "widens"),
        ({"hada_t1": noise(4, 4)}, "missing"),
        ({"rescale": noise(272, 1)}, "no change of its layer uses it"),
        ({"oft_R.weight": noise(4, 4)}, "PEFT's OFT"),
    ],
)
def test_tensors_that_do_not_fit_are_named(refused, model, tmp_path, extra, cause):
    lora = pair("blocks.1.mlp")[0] | {f"blocks.1.mlp.{key}": value for key, value in extra.items()}
    assert cause in refused("convert", model, "--lora", write(tmp_path / "l.safetensors", lora))
