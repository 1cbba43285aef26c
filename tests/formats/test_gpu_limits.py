"""Every layer that we write suits comfy-kitchen's CUDA kernels, and no GPU is promised too much."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kitchen_limits
import pytest
import torch
from faulty_files import repair
from helpers import FIXTURES, converted, declaration_of, declare, decoded, noise, read, write
from one_layer import ERRORS, NAME, kitchen_decodes, quantized

import weightpress as wp

RELEASED = FIXTURES / "released" / "b5495dd"
WIDTHS = (256, 2432, 320, 288, 272, 260, 258)
"""One for each largest power of two that can divide a width. SD3.5 Large has 2432."""
HEIGHTS = (32, 16, 4, 3)


@pytest.fixture(scope="module")
def every_shape(tmp_path_factory):
    """Layers of every format and shape in one file, with one that must be objected to."""
    folder, tensors = tmp_path_factory.mktemp("shapes"), {}
    for format in ERRORS:
        layers = {f"{format}.{n}.{k}.weight": noise(n, k) for n in HEIGHTS for k in WIDTHS}
        source = wp.load(write(folder / "in.safetensors", layers))
        tensors |= converted(wp.quantize(source, format, preset="all", effort="fast"))
    old = read(RELEASED / "checkpoints" / "w4a8.safetensors")
    return write(folder / "all.safetensors", tensors | old)


@pytest.mark.parametrize("release", ["installed", "second"])
def test_the_cuda_backend_takes_every_layer(every_shape, release):
    environment = dict(os.environ)
    if release == "second":
        if "SECOND_KITCHEN" not in environment:
            pytest.skip("set SECOND_KITCHEN to a folder with another release of comfy-kitchen")
        environment["PYTHONPATH"] = environment["SECOND_KITCHEN"]
    command = [sys.executable, kitchen_limits.__file__, every_shape]
    found = json.loads(subprocess.check_output(command, env=environment))
    assert found["rules"] == len(kitchen_limits.KERNEL_RULES)
    assert len(found["layers"]) > 180
    assert [layer for layer, objections in found["layers"].items() if objections] == ["blocks.0.a"]


def test_a_budget_falls_back_too(tmp_path):
    layers = {f"blocks.{k}.fc.weight": noise(256, k) for k in (320, 512)}
    source = wp.load(write(tmp_path / "m.safetensors", layers))
    with pytest.raises(wp.WeightpressError, match="the smallest file"):
        converted(wp.quantize(source, "w4a8", bits=5))
    result = converted(wp.quantize(source, "w4a8", bits=6.1))
    assert declaration_of(result, "blocks.320.fc")["format"] == "int8_tensorwise"
    assert declaration_of(result, "blocks.512.fc")["format"] == "asym_w4a8_int8"


@pytest.mark.parametrize("format", ["w4a8", "w6a8"])
def test_a_stored_file_with_short_runs_is_read_and_repaired(tmp_path, run, format):
    name = f"{format}.safetensors"
    path = Path(shutil.copy(RELEASED / "checkpoints" / name, tmp_path))
    assert declaration_of(read(path), "blocks.0.a")["convrot_groupsize"] == 64
    mended = repair(path, "short_rotation", run)
    assert declaration_of(read(mended), "blocks.0.a")["format"] == "int8_tensorwise"
    assert declaration_of(read(mended), "blocks.0.b") == declaration_of(read(path), "blocks.0.b")
    assert not any(kitchen_limits.objections(mended)["layers"].values())
    expected = json.loads((RELEASED / "decoded.json").read_text())[name]
    for file in (path, mended):
        values = {n: tensor.float().numpy().tobytes() for n, tensor in decoded(file).items()}
        assert {n: hashlib.sha256(data).hexdigest()[:16] for n, data in values.items()} == expected


def test_a_stored_int8_layer_that_no_kernel_takes(tmp_path, run):
    tensors = {"blocks.1.fc.weight": noise(256, 256)}
    tensors[NAME] = (noise(258, 256) * 1000).to(torch.int8)
    tensors[f"{NAME}_scale"] = torch.tensor(0.001)
    tensors["blocks.0.fc.comfy_quant"] = declare(format="int8_tensorwise")
    mended = repair(write(tmp_path / "m.safetensors", tensors), "gpu_shape", run)
    assert read(mended)[NAME].dtype == torch.bfloat16


@pytest.mark.parametrize("effort", ["fast", "best"])
@pytest.mark.parametrize("format", ERRORS)
def test_the_largest_fp16_weights_stay_finite(tmp_path, format, effort):
    weight = noise(64, 256).half()
    for row in range(64):
        weight[row, row * 3] = (65504 - 32 * row) * (-1) ** row
    weight[5, 100:104] = 65504
    report = quantized(tmp_path, weight, format, effort)
    theirs = kitchen_decodes(read(report.output))
    assert theirs.half().isfinite().all() and decoded(report.output, "fp16")[NAME].isfinite().all()
    error = (theirs.double() - weight).norm() / weight.double().norm()
    assert report.error == pytest.approx(error.item(), rel=0.01, abs=1e-4) and report.error < 0.15


INTEGER = "int8 int8-convrot w4a8 w4a4 w6a8 w3a8 w5a8"


@pytest.mark.parametrize(
    ("names", "formats"),
    [
        ("1080 Ti, GTX 1660 Super, gtx1650, Apple M3 Max, RX 6800, gfx1030, Intel Arc A770", ""),
        ("RTX 2080, 7.5, T4", "int8 int8-convrot w4a4 w3a8 w4a8 w5a8 w6a8"),
        ("rtx3060ti, RTX A4000, Radeon RX 7900 XTX, gfx1100", INTEGER),
        ("NVIDIA GeForce RTX 4090, RTX 4000 Ada, H100, RX 9070 XT", f"fp8 {INTEGER}"),
        ("5070, sm_120", f"fp8 mxfp8 nvfp4 {INTEGER}"),
    ],
)
def test_what_each_gpu_runs_natively(model, names, formats):
    for name in names.split(", "):
        choices = wp.inspect(model, gpu=name).to_dict()["choices"]
        assert {one["format"] for one in choices if one["native"]} == set(formats.split()), name


def test_claims_about_native_matmul(model, tmp_path, run):
    def native(path, format):
        return wp.save(wp.quantize(wp.load(path), format), dry_run=True).native_gpus

    assert native(model, "fp8-e5m2") == "no GPU"
    assert native(model, "fp8") == "RTX 40 and newer (SM 8.9+), and Radeon RX 9000 and newer"
    assert "CUDA 13" in native(model, "int8") and "Radeon" not in native(model, "nvfp4")
    encoder = {"model.layers.0.self_attn.q_proj.weight": noise(256, 256)}
    assert native(write(tmp_path / "e.safetensors", encoder), "int8").startswith("no GPU")
    assert (
        "int8 fails on Apple M2"
        in run("quantize", model, "--format", "int8", "--gpu", "Apple M2")[2]
    )
