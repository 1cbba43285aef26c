"""Files from each convention's own library decode to that library's own values."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from helpers import FIXTURES, converted, declare, decoded, noise, raw, read, relative_error, write
from one_layer import skip_without_bits

import weightpress as wp

LAYER = "blocks.0.fc"
NAME = f"{LAYER}.weight"
FOLDERS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.sft"))


@pytest.fixture
def kitchen():
    return pytest.importorskip("comfy_kitchen.backends.eager", reason="needs comfy-kitchen")


def test_all_fixtures_are_there():
    assert len(FOLDERS) == 14


@pytest.mark.parametrize("folder", FOLDERS)
def test_fixture(folder, backend_name, small_chunks):
    expected = read(FIXTURES / folder / "expected.sft")[NAME]
    result = decoded(FIXTURES / folder, backend=backend_name)
    assert list(result) == [NAME]
    # Where the library decodes in BF16, it is one rounding away.
    tolerance = 2**-7 if expected.dtype == torch.bfloat16 else 1e-6
    torch.testing.assert_close(
        result[NAME][-len(expected) :], expected.float(), rtol=tolerance, atol=0
    )
    (convention,) = wp.inspect(FIXTURES / folder).to_dict()["conventions"]
    assert convention.startswith(folder.split("_")[0])


@pytest.mark.parametrize("folder", ["modelopt_nvfp4", "compressed_nvfp4"])
def test_foreign_nvfp4_moves_to_comfyuis_layout_unchanged(folder, kitchen):
    moved = converted(wp.convert(wp.load(FIXTURES / folder)))
    parts = moved[NAME], moved[f"{NAME}_scale_2"], moved[f"{NAME}_scale"]
    theirs = kitchen.dequantize_nvfp4(*parts, torch.float32)
    assert torch.equal(theirs, decoded(FIXTURES / folder)[NAME])
    assert relative_error(theirs, read(FIXTURES / folder / "expected.sft")[NAME]) < 0.004


def test_compressed_mxfp8_moves_to_comfyuis_layout_unchanged(kitchen):
    moved = converted(wp.load(FIXTURES / "compressed_mxfp8"))
    theirs = kitchen.dequantize_mxfp8(moved[NAME], moved[f"{NAME}_scale"], torch.float32)
    assert torch.equal(theirs, decoded(FIXTURES / "compressed_mxfp8")[NAME])


def test_modelopt_is_told_by_its_own_config_file(tmp_path):
    shutil.copy(FIXTURES / "modelopt_nvfp4" / "model.safetensors", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert torch.equal(decoded(tmp_path)[NAME], decoded(FIXTURES / "modelopt_nvfp4")[NAME])
    out = wp.save(wp.load(tmp_path), tmp_path / "out")
    assert [file.name for file in out.files] == ["model.safetensors"]


@pytest.mark.parametrize("declared", ["neither", "both"])
def test_nvfp4_of_unknown_layout_is_refused_until_the_user_says(tmp_path, refused, run, declared):
    header = {
        "quantization_config": json.dumps({"producer": {"name": "modelopt"}}),
        "_quantization_metadata": json.dumps({"layers": {LAYER: {"format": "nvfp4"}}}),
    }
    tensors = read(FIXTURES / "modelopt_nvfp4" / "model.safetensors")
    path = write(tmp_path / "a.safetensors", tensors, header if declared == "both" else None)
    assert "--source-layout" in refused("convert", path)
    assert "--source-layout" in run("inspect", path)[1]
    assert "the comfy layout of NVFP4 needs" in refused("convert", path, "--source-layout", "comfy")
    assert run("convert", path, "--source-layout", "modelopt")[0] == 0
    repaired = tmp_path / "a_converted.safetensors"
    assert torch.equal(decoded(repaired)[NAME], decoded(FIXTURES / "modelopt_nvfp4")[NAME])
    assert wp.inspect(repaired).to_dict()["problems"] == []


def kitchen_layer(kitchen, kind, weight):
    """The tensors that comfy-kitchen makes, their declaration, and what it decodes them to."""
    f32 = torch.float32
    if kind == "mxfp8":
        codes, scale = kitchen.quantize_mxfp8(weight)
        values = kitchen.dequantize_mxfp8(codes, scale, f32)
        return {"": codes, "_scale": scale.view(torch.uint8)}, {"format": "mxfp8"}, values
    if kind in ("int8_tensorwise", "int8_rowwise"):
        codes, scale = getattr(kitchen, f"quantize_{kind}")(weight)
        values = kitchen.dequantize_int8_simple(codes, scale)
        return {"": codes, "_scale": scale}, {"format": "int8_tensorwise"}, values
    if kind.startswith("convrot"):
        size = int(kind[7:])
        codes, scale = kitchen.quantize_int8_convrot_weight(weight, size)
        options = {
            "format": "int8_tensorwise",
            "params": {"convrot": True, "convrot_groupsize": size},
        }
        return (
            {"": codes, "_scale": scale},
            options,
            kitchen.dequantize_int8_convrot_weight(codes, scale, size),
        )
    if kind == "w4a4":
        codes, scale = kitchen.quantize_convrot_w4a4_weight(weight)
        values = kitchen.dequantize_convrot_w4a4_weight(codes, scale)
        return {"": codes, "_scale": scale}, {"format": "convrot_w4a4"}, values
    skip_without_bits(bits := int(kind[1]))
    options = {"w4a8": {}, "w4a8_uniform": {"codebook": False}}.get(kind, {"bits": bits})
    codes, relative, rows, _, codebook = kitchen.quantize_w4a8_int8_weight(weight, **options)
    values = kitchen.dequantize_w4a8_int8_weight(codes, relative, rows, codebook, output_dtype=f32)
    tensors = {"": codes, "_s_rel": relative, "_s_channel": rows}
    tensors |= {} if codebook is None else {"_codebook": codebook}
    return tensors, {"format": "asym_w4a8_int8" if bits == 4 else f"{kind}_int8"}, values


@pytest.mark.parametrize(
    "kind",
    [
        "mxfp8",
        "int8_tensorwise",
        "int8_rowwise",
        "convrot16",
        "convrot64",
        "convrot256",
        "w4a4",
        "w4a8",
        "w4a8_uniform",
        "w6a8",
        "w3a8",
        "w5a8",
    ],
)
def test_comfy_kitchens_formats(tmp_path, kitchen, backend_name, small_chunks, kind):
    parts, declaration, values = kitchen_layer(kitchen, kind, noise(32, 512, dtype=torch.float32))
    tensors = {NAME + suffix: tensor for suffix, tensor in parts.items()}
    path = write(tmp_path / "a.sft", tensors | {f"{LAYER}.comfy_quant": declare(**declaration)})
    result = decoded(path, backend=backend_name)
    assert list(result) == [NAME]
    torch.testing.assert_close(result[NAME], values, rtol=0, atol=1e-7)
    if backend_name != "torch":
        assert raw(result[NAME]) == raw(decoded(path, backend="torch")[NAME])
    again = wp.save(wp.load(path)).output
    assert all(raw(read(again)[name]) == raw(tensor) for name, tensor in tensors.items())
    assert torch.equal(decoded(again)[NAME], decoded(path)[NAME])


def test_pre_quant_scale_is_folded_in_or_carried_over(tmp_path, kitchen):
    layer_scale, columns = torch.tensor(5e-5), (noise(64, seed=1) * 10 + 1)
    codes, scales = kitchen.quantize_nvfp4(noise(16, 64), layer_scale)
    tensors = {NAME: codes, f"{NAME}_scale": scales, f"{NAME}_scale_2": layer_scale}
    tensors |= {
        f"{LAYER}.pre_quant_scale": columns,
        f"{LAYER}.comfy_quant": declare(format="nvfp4"),
    }
    path = write(tmp_path / "a.safetensors", tensors)
    expected = kitchen.dequantize_nvfp4(codes, layer_scale, scales, torch.float32) * columns
    assert {name: raw(t) for name, t in decoded(path).items()} == {NAME: raw(expected)}
    assert torch.equal(converted(wp.load(path))[f"{LAYER}.pre_quant_scale"], columns.float())


def test_the_amax_scripts_early_nvfp4(tmp_path, kitchen):
    layer_scale = torch.tensor(5e-5)
    codes, scales = kitchen.quantize_nvfp4(noise(16, 64), layer_scale)
    tensors = {NAME: codes, f"{NAME}_scale": layer_scale, f"{NAME}_block_scale": scales}
    layers = {LAYER: {"format": "float4_e2m1fn_x2", "params": {}}}
    path = write(
        tmp_path / "a.sft", tensors, {"_quantization_metadata": json.dumps({"layers": layers})}
    )
    expected = kitchen.dequantize_nvfp4(codes, layer_scale, scales, torch.float32)
    assert torch.equal(decoded(path)[NAME], expected)
    assert raw(converted(wp.load(path))[f"{NAME}_scale"]) == raw(scales)


@pytest.fixture
def gguf_file(tmp_path):
    writer, expected = gguf.GGUFWriter(tmp_path / "a.gguf", "flux"), {}
    for kind in map(
        gguf.GGMLQuantizationType.__getitem__, ["Q8_0", "Q4_0", "Q5_1", "BF16", "F16", "Q4_K"]
    ):
        name, values = f"blocks.0.{kind.name}.weight", noise(300, 256, dtype=torch.float32).numpy()
        if kind.name == "Q4_K":  # The package cannot encode it: any bytes that are finite will do.
            data = np.random.default_rng(0).integers(0, 60, (300, 144), np.uint8)
        else:
            data = gguf.quantize(values, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        expected[name] = torch.from_numpy(gguf.dequantize(data, kind).copy())
    writer.add_array("comfy.gguf.orig_shape.blocks.0.Q4_K.weight", [960, 80])
    expected["blocks.0.Q4_K.weight"] = expected["blocks.0.Q4_K.weight"].reshape(960, 80)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "a.gguf", expected


def test_gguf(gguf_file, small_chunks, refused):
    path, expected = gguf_file
    result = decoded(path)
    assert result.keys() == expected.keys()
    assert all(torch.equal(result[name].float(), values) for name, values in expected.items())
    assert "Run: weightpress quantize" in refused("convert", path, "-o", path.with_suffix(".sft"))
    assert wp.save(wp.quantize(wp.load(path))).error < 0.03


def test_gguf_cut_short(gguf_file, refused):
    path = gguf_file[0]
    for size in (path.stat().st_size - 100, 60, 0):
        path.write_bytes(path.read_bytes()[:size])
        assert "not a whole GGUF file" in refused("dequantize", path)
