"""Our formats against comfy-kitchen, whose decoders ComfyUI runs."""

import numpy as np
import pytest
import torch
from helpers import E4M3, E5M2, converted, declare, decoded, noise, raw, relative_error, write

import weightpress as wp
from weightpress.core.formats.swizzle import swizzle, unswizzle

kitchen = pytest.importorskip("comfy_kitchen.backends.eager", reason="needs comfy-kitchen")
NAME = "blocks.0.fc.weight"
LABELS = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2"}


def quantized(tmp_path, weight, format, backend):
    source = wp.load(write(tmp_path / "in.safetensors", {NAME: weight}))
    return wp.save(wp.quantize(source, format, effort="fast"), backend=backend)


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.027), ("fp8-e5m2", 0.053)])
def test_kitchen_decodes_our_fp8(tmp_path, backend_name, format, error):
    weight = noise(272, 320)
    report = quantized(tmp_path, weight, format, backend_name)
    ours = converted(wp.load(report.output))
    theirs = kitchen.dequantize_per_tensor_fp8(ours[NAME], ours[f"{NAME}_scale"], torch.float32)
    assert raw(theirs) == raw(decoded(report.output, backend=backend_name)[NAME])
    assert report.error == pytest.approx(relative_error(theirs, weight), rel=1e-4)
    assert report.error == pytest.approx(error, rel=0.04)
    assert report.backend.startswith(backend_name)


@pytest.mark.parametrize("dtype", LABELS)
def test_we_decode_kitchens_fp8(tmp_path, backend_name, dtype):
    scale = torch.tensor(0.1 / torch.finfo(dtype).max)
    codes = kitchen.quantize_per_tensor_fp8(noise(48, 80), scale, dtype)
    layer = {"a.weight": codes, "a.weight_scale": scale}
    path = write(tmp_path / "k.sft", layer | {"a.comfy_quant": declare(format=LABELS[dtype])})
    theirs = kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    assert raw(decoded(path, backend=backend_name)["a.weight"]) == raw(theirs)


@pytest.mark.parametrize("shape", [(256, 256), (272, 352)])
def test_our_nvfp4_is_kitchens(tmp_path, backend_name, small_chunks, shape):
    weight = noise(*shape)
    weight[5, 16:48] = 0
    report = quantized(tmp_path, weight, "nvfp4", backend_name)
    ours = converted(wp.load(report.output))
    layer_scale = weight.float().abs().max() / 2688
    codes, scales = kitchen.quantize_nvfp4(weight, layer_scale)
    assert raw(ours[f"{NAME}_scale_2"]) == raw(layer_scale)
    assert raw(ours[f"{NAME}_scale"]) == raw(scales)
    assert raw(ours[NAME]) == raw(codes)
    theirs = kitchen.dequantize_nvfp4(ours[NAME], layer_scale, scales, torch.float32)
    assert torch.equal(theirs, decoded(report.output, backend=backend_name)[NAME])
    assert report.error == pytest.approx(relative_error(theirs, weight), rel=1e-4)


def test_we_decode_kitchens_nvfp4(tmp_path, backend_name):
    layer_scale = torch.tensor(5e-5)
    codes, scales = kitchen.quantize_nvfp4(noise(144, 80), layer_scale)
    layer = {"a.weight": codes, "a.weight_scale": scales, "a.weight_scale_2": layer_scale}
    path = write(tmp_path / "k.safetensors", layer | {"a.comfy_quant": declare(format="nvfp4")})
    theirs = kitchen.dequantize_nvfp4(codes, layer_scale, scales, torch.float32)
    assert torch.equal(decoded(path, backend=backend_name)["a.weight"], theirs)


def test_swizzle_follows_the_formula():
    table = np.random.default_rng(0).integers(1, 256, (200, 9), np.uint8)
    expected = np.zeros(256 * 12, np.uint8)
    for (r, c), value in np.ndenumerate(table):
        expected[((r // 128) * 3 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = value
    np.testing.assert_array_equal(swizzle(table).ravel(), expected)
    np.testing.assert_array_equal(unswizzle(expected, 200, 9), table)


@pytest.mark.parametrize("format", ["fp8", "fp8-e5m2", "nvfp4"])
@pytest.mark.parametrize("size", [0, 1e-36, 1e30])
def test_extreme_layers_stay_finite(tmp_path, format, size):
    weight = noise(256, 256, dtype=torch.float32) * size
    report = quantized(tmp_path, weight, format, "numba")
    result = decoded(report.output)[NAME]
    assert (result - weight).abs().max() <= 0.2 * weight.abs().max()
    assert report.error < 0.1
    scale = converted(wp.load(report.output))[
        NAME + ("_scale_2" if format == "nvfp4" else "_scale")
    ]
    assert 0 < scale < float("inf")
