"""Reading comfy, legacy and deepseek, from bytes laid out by their specifications."""

import json

import pytest
import torch
from helpers import (
    E4M3,
    E5M2,
    converted,
    declaration_of,
    declare,
    decoded,
    noise,
    raw,
    relative_error,
    scaled,
    spread,
    write,
    write_json,
)

import weightpress as wp

LAYER = "blocks.0.fc"
NAME = f"{LAYER}.weight"


def codes(*shape):
    return (noise(*shape, dtype=torch.float32) * 2000).to(E4M3)


def scales(*shape):
    return noise(*shape, seed=1, dtype=torch.float32).abs() + 0.001


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_header_declaration_overrides_the_tensor(tmp_path, prefix):
    weight, scale = scaled(noise(8, 8), E5M2)
    tensors = {
        NAME: weight,
        f"{NAME}_scale": scale,
        f"{LAYER}.comfy_quant": declare(format="nvfp4"),
    }
    header = {"_quantization_metadata": json.dumps({"layers": {LAYER: {"format": "float8_e5m2"}}})}
    path = write(tmp_path / "a.safetensors", {prefix + k: v for k, v in tensors.items()}, header)
    result = decoded(path)
    assert list(result) == [prefix + NAME]
    assert torch.equal(result[prefix + NAME], weight.float() * scale)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("scale", [torch.tensor(0.25), torch.tensor([0.25]).bfloat16()], ids=str)
@pytest.mark.parametrize("name", [NAME, LAYER])
def test_legacy(tmp_path, dtype, scale, name):
    weight = scaled(noise(8, 8), dtype)[0]
    tensors = {name: weight, f"{LAYER}.scale_weight": scale, f"{LAYER}.scale_input": torch.ones(())}
    result = decoded(
        write(tmp_path / "a.sft", tensors | {"scaled_fp8": torch.zeros(2, dtype=dtype)})
    )
    assert list(result) == [name]
    assert torch.equal(result[name], weight.float() / 4)


def test_legacy_scale_of_one_on_a_16_bit_layer(tmp_path):
    tensors = {NAME: noise(8, 8), f"{LAYER}.scale_weight": torch.ones(())}
    result = decoded(write(tmp_path / "a.safetensors", tensors))
    assert {name: raw(tensor) for name, tensor in result.items()} == {NAME: raw(noise(8, 8))}


@pytest.mark.parametrize(
    ("stored", "block"),
    [((200,), (1, 320)), ((200, 1), (1, 320)), ((1, 200), (1, 320)), ((200, 5, 1), (1, 64))],
)
def test_scales_by_row_and_by_group(tmp_path, backend_name, small_chunks, stored, block):
    weight, scale = codes(200, 320), scales(*stored)
    path = write(tmp_path / "a.safetensors", {NAME: weight, f"{LAYER}.scale_weight": scale})
    expected = weight.float() * spread(scale.reshape(200, -1), weight.shape, block)
    assert raw(decoded(path, "bf16", backend_name)[NAME]) == raw(expected.bfloat16())


@pytest.mark.parametrize("shape", [(256, 256), (300, 130), (100, 700), (3, 200, 130)], ids=str)
def test_deepseek_blocks_with_ragged_edges(tmp_path, backend_name, small_chunks, shape):
    weight, scale = codes(*shape), scales(*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    write(tmp_path / "m-00001-of-00002.safetensors", {NAME: weight})
    write(tmp_path / "m-00002-of-00002.safetensors", {f"{NAME}_scale_inv": scale})
    expected = weight.float() * spread(scale, shape, (128, 128))
    assert raw(decoded(tmp_path, "bf16", backend_name)[NAME]) == raw(expected.bfloat16())


def test_deepseek_block_size_comes_from_the_config_and_scales_may_be_e8m0(tmp_path):
    weight, exponents = codes(100, 100), torch.tensor([[127, 120], [130, 100]], dtype=torch.uint8)
    write(tmp_path / "model.safetensors", {NAME: weight, f"{NAME}_scale_inv": exponents})
    write_json(tmp_path / "config.json", {"quantization_config": {"weight_block_size": [64, 96]}})
    expected = weight.float() * spread(2 ** (exponents - 127.0), weight.shape, (64, 96))
    assert torch.equal(decoded(tmp_path)[NAME], expected)


def test_quantized_input_is_decoded_first(tmp_path, small_chunks):
    weight, scale = codes(300, 256), scales(3, 2)
    tensors = {NAME: weight, f"{NAME}_scale_inv": scale}
    tensors |= {"head.weight": weight, "head.weight_scale_inv": scale}
    result = converted(wp.quantize(wp.load(write(tmp_path / "a.safetensors", tensors))))
    exact = weight.float() * spread(scale, weight.shape, (128, 128))
    assert (raw(result[NAME]), raw(result[f"{NAME}_scale"])) == tuple(map(raw, scaled(exact)))
    assert raw(result["head.weight"]) == raw(exact.bfloat16())
    assert not any(name.endswith("_inv") for name in result)


def test_a_calibrated_input_scale_survives_a_change_of_format(tmp_path):
    weight, scale = scaled(noise(256, 256))
    tensors = {
        NAME: weight,
        f"{LAYER}.scale_weight": scale,
        f"{LAYER}.scale_input": torch.tensor(3.0),
    }
    result = converted(wp.quantize(wp.load(write(tmp_path / "a.sft", tensors)), "fp8-e5m2"))
    assert result[f"{LAYER}.input_scale"] == 3 * 448 / 57344
    declared = {"format": "float8_e5m2", "full_precision_matrix_mult": True}
    assert declaration_of(result, LAYER) == declared  # E5M2 has no native matmul.


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_plain_fp8_is_cast(tmp_path, dtype):
    weight = (noise(256, 256) * 20).to(dtype)
    path = write(tmp_path / "a.safetensors", {NAME: weight})
    assert torch.equal(decoded(path)[NAME], weight.float())
    assert relative_error(decoded(wp.save(wp.quantize(wp.load(path))).output)[NAME], weight) < 0.04


FP8 = {NAME: codes(256, 256)}
DECLARED = FP8 | {f"{LAYER}.comfy_quant": declare(format="float8_e4m3fn")}
ONE = torch.ones(())
BAD = {
    "weight_scale is missing": DECLARED,
    "'fp7', a format that": FP8 | {f"{LAYER}.comfy_quant": declare(format="fp7")},
    "not valid JSON": FP8 | {f"{LAYER}.comfy_quant": torch.zeros(4, dtype=torch.uint8)},
    "but is BF16": DECLARED | {NAME: noise(8, 8), f"{NAME}_scale": ONE * 2},
    "declared as nvfp4, but is": FP8 | {f"{LAYER}.comfy_quant": declare(format="nvfp4")},
    "[3, 3] does not scale": FP8 | {f"{NAME}_scale_inv": scales(3, 3)},
    "[256, 3] does not scale": FP8 | {f"{LAYER}.scale_weight": scales(256, 3)},
    f"needs {NAME}, which": {f"{NAME}_scale_inv": ONE},
    "contradict": DECLARED | {f"{NAME}_scale": ONE, f"{LAYER}.scale_weight": ONE * 2},
    "_scale_inv, is missing": FP8 | {"b.weight": codes(4, 4), "b.weight_scale_inv": scales(1, 1)},
    "fp8_scales.safetensors": {NAME: scaled(noise(256, 256))[0]},
    "holds codes (I8": {NAME: torch.ones(256, 256, dtype=torch.int8)},
    "its weight_scale is nan": DECLARED | {f"{NAME}_scale": ONE * float("nan")},
    "found NaN at [0, 0]": DECLARED
    | {NAME: (ONE / 0 * 0).repeat(256, 256).to(E4M3), f"{NAME}_scale": ONE},
    "so it was scaled": {NAME: codes(256, 256)},
    "its scale is not here": FP8
    | {"b.weight": codes(4, 4), "b.scale_weight": ONE, "c.weight": noise(4, 4).to(E4M3)},
}


@pytest.mark.parametrize("command", ["quantize", "dequantize"])
@pytest.mark.parametrize("cause", BAD)
def test_bad_layers(tmp_path, refused, run, command, cause):
    path = write(tmp_path / "bad.safetensors", BAD[cause])
    error = refused(command, path)
    assert cause in error and LAYER in error and "bad.safetensors" in error
    assert run("inspect", path)[0] == 0


def test_keep_unscaled(tmp_path, run):
    path = write(tmp_path / "a.safetensors", BAD["_scale_inv, is missing"])
    code, _, warnings = run("dequantize", path, "--keep-unscaled")
    assert code == 0 and NAME in warnings
    result = converted(wp.dequantize(wp.load(path), keep_unscaled=True))
    assert raw(result[NAME]) == raw(FP8[NAME]) and result["b.weight"].dtype == torch.bfloat16


def test_overflow_of_fp16_is_an_error(tmp_path, refused):
    path = write(tmp_path / "a.safetensors", DECLARED | {f"{NAME}_scale": ONE * 1e4})
    assert "too large for fp16" in refused("dequantize", path, "--dtype", "fp16")


def test_block_scales_cannot_be_saved_for_comfyui_unchanged(tmp_path):
    path = write(tmp_path / "a.safetensors", FP8 | {f"{NAME}_scale_inv": scales(2, 2)})
    with pytest.raises(wp.WeightpressError, match=r"cannot hold fp8 per 128x128.*quantize\(\)"):
        wp.save(wp.load(path))
