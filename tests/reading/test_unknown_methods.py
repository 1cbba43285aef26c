"""Whatever describes a quantization is either understood, or refused by its name."""

import json
import shutil

import gguf
import pytest
import torch
from faulty_files import repair
from helpers import (
    FIXTURES,
    declaration_of,
    declare,
    decoded,
    noise,
    raw,
    read,
    scaled,
    write,
    write_json,
)

import weightpress as wp

kitchen = pytest.importorskip("comfy_kitchen.backends.eager", reason="needs comfy-kitchen")
LAYER = "blocks.0.fc"
NAME = f"{LAYER}.weight"
CODES, SCALE = scaled(noise(32, 64))
FP8 = {NAME: CODES, f"{NAME}_scale": SCALE}
REAL = {
    "torchao_int8": "torchao",
    "torchao_fp8": "torchao",
    "sdnq_int8_rotated": "sdnq",
    "sdnq_uint4_svd": "sdnq",
    "compressed_transform": "transform_config",
}


def cause_of(error):
    """A refusal without its path, which holds the test's name."""
    assert "download" not in error.lower()
    return error.split(": ", 3)[3].lower()


@pytest.mark.parametrize("folder", REAL)
def test_real_writers_with_and_without_their_config(tmp_path, refused, folder):
    source = shutil.copytree(FIXTURES / "refused" / folder, tmp_path / "in")
    assert REAL[folder] in cause_of(refused("dequantize", source))
    (problem,) = wp.inspect(source).to_dict()["problems"]
    assert (problem["kind"], problem["command"]) == ("unknown_method", None)
    (source / "config.json").unlink()
    alone = "v_input" if folder == "compressed_transform" else REAL[folder]
    assert alone in cause_of(refused("dequantize", source))


def test_torchao_in_a_pickle(tmp_path, refused):
    source = shutil.copy(FIXTURES / "refused" / "torchao_pickle.bin", tmp_path)
    assert "torchao" in cause_of(refused("dequantize", source))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "brand_new"}, "brand_new"),
        ({"quant_method": "fp8", "hadamard": True}, "hadamard"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "nvfp4_svd"),
        ({"quant_method": "modelopt", "quantized_layers": {"a": {"quant_algo": "X"}}}, "'x'"),
        ({"config_groups": {"g": {"weights": {"actorder": "group"}}}}, "actorder"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
@pytest.mark.parametrize("place", ["config", "text_config", "metadata", "own file"])
def test_an_unknown_description_is_found_anywhere(tmp_path, refused, config, named, place):
    metadata = {"quantization_config": json.dumps(config)} if place == "metadata" else None
    write(tmp_path / "model.safetensors", FP8, metadata)
    section = {"quantization_config": config}
    if place == "own file":
        write_json(tmp_path / "quantization_config.json", config)
    elif place != "metadata":
        write_json(tmp_path / "config.json", section if place == "config" else {place: section})
    assert named in cause_of(refused("dequantize", tmp_path))


def test_modelopts_own_file_is_read(tmp_path, refused):
    shutil.copy(FIXTURES / "modelopt_nvfp4" / "model.safetensors", tmp_path)
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4_SVD"}})
    assert "nvfp4_svd" in cause_of(refused("convert", tmp_path))


def test_options_that_leave_ordinary_weights_are_accepted(tmp_path):
    """This is the real writer's config, with only the half of its transform that is fused."""
    config = json.loads((FIXTURES / "refused" / "compressed_transform" / "config.json").read_text())
    del config["quantization_config"]["transform_config"]["config_groups"]["v"]["apply"][0]
    config["quantization_config"]["future_option"] = None
    write(tmp_path / "model.safetensors", FP8)
    write_json(tmp_path / "config.json", config)
    assert torch.equal(decoded(tmp_path)[NAME], CODES.float() * SCALE)


@pytest.mark.parametrize(
    ("ending", "named"),
    [("svdquant_lora_a", "nvfp4_svd"), ("weight_offset", "may change"), ("novel", "may change")],
)
def test_a_tensor_that_may_belong_to_a_weight(tmp_path, refused, ending, named):
    path = write(tmp_path / "a.safetensors", FP8 | {f"{LAYER}.{ending}": noise(4, 64)})
    assert named in cause_of(refused("dequantize", path))


@pytest.mark.parametrize("option", ["convrot", "quarot"])
def test_a_declarations_unknown_option(tmp_path, refused, option):
    declared = declare(format="float8_e4m3fn", **{option: True})
    path = write(tmp_path / "a.safetensors", FP8 | {f"{LAYER}.comfy_quant": declared})
    assert option in cause_of(refused("convert", path))


def test_a_sidecars_input_scale_is_kept(tmp_path):
    write(tmp_path / "model.safetensors", {NAME: CODES})
    scales = {f"{NAME}_scale": SCALE, f"{LAYER}.input_scale": torch.tensor(3.0)}
    write(tmp_path / "fp8_scales.safetensors", scales)
    output = wp.save(wp.load(tmp_path), tmp_path / "out" / "a.safetensors").output
    assert read(output)[f"{LAYER}.input_scale"] == 3


def test_int8_declared_without_a_format(tmp_path, run):
    codes, scale = kitchen.quantize_int8_convrot_weight(noise(32, 256).float(), 256)
    options = {"convrot": True, "convrot_groupsize": 256}
    tensors = {NAME: codes, f"{NAME}_scale": scale}
    tensors[f"{LAYER}.comfy_quant"] = declare(**options, per_row=True)
    mended = read(repair(write(tmp_path / "a.safetensors", tensors), "foreign_declaration", run))
    assert declaration_of(mended, LAYER) == {"format": "int8_tensorwise", **options}
    assert raw(mended[NAME]) == raw(codes)


@pytest.mark.parametrize("rotated", [True, False])
def test_int8_inside_gguf(tmp_path, run, rotated):
    """The pack that writes these takes a weight for rotated only with the mark weight_rotated."""
    weight = noise(32, 256).float()
    codes, scale = kitchen.quantize_int8_rowwise(weight)
    declared = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}
    if rotated:
        codes, scale = kitchen.quantize_int8_convrot_weight(weight, 256)
        declared["weight_rotated"] = True
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "wan")
    writer.add_string(f"comfy.gguf.quant.{NAME}", json.dumps(declared))
    writer.add_tensor(NAME, codes.numpy())
    writer.add_tensor(f"{NAME}_scale", scale.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert run("convert", tmp_path / "a.gguf")[0] == 0
    output = tmp_path / "a_converted.safetensors"
    assert declaration_of(read(output), LAYER).get("convrot", False) == rotated
    assert raw(read(output)[NAME]) == raw(codes)
    assert (decoded(output)[NAME] - weight).norm() < 0.01 * weight.norm()


def test_ordinary_names_and_options_are_not_taken_for_a_method(tmp_path):
    extras = {"pool.W_q": noise(4, 4), f"{LAYER}.k_bias": noise(4)}
    write(tmp_path / "model.safetensors", FP8 | extras)
    config = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "store_dtype": "fp8"}
    write_json(tmp_path / "config.json", {"quantization_config": config})
    assert decoded(tmp_path).keys() == {NAME, *extras}
