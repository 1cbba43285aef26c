"""Writing the four conventions, and the commands that stand in for other tools' scripts."""

import itertools
import json

import pytest
import torch
from helpers import (
    E4M3,
    E5M2,
    block_model,
    declaration_of,
    decoded,
    metadata_of,
    noise,
    raw,
    read,
    relative_error,
    scaled,
    spread,
    write,
    write_json,
)

import weightpress as wp

NAME = "blocks.1.mlp.weight"


@pytest.mark.parametrize(
    ("first", "second"),
    list(
        itertools.product(
            ["comfy", "legacy", "sidecar"], ["comfy", "legacy", "sidecar", "deepseek"]
        )
    ),
)
def test_convert_changes_no_number(model, tmp_path, run, first, second):
    assert run("quantize", model, "--convention", first, "-o", tmp_path / "a")[0] == 0
    flags = ["--convention", second, "--shard-size", "150kB", "-o", tmp_path / "b"]
    assert run("convert", tmp_path / "a", *flags)[0] == 0
    assert wp.inspect(tmp_path / "b").to_dict()["conventions"] == [second]
    codes, scale = scaled(read(model)[NAME])
    result = decoded(tmp_path / "b")
    assert result.keys() == read(model).keys()
    assert torch.equal(result[NAME], codes.float() * scale)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_legacy_is_the_form_that_every_release_reads(tmp_path, prefix):
    source = write(tmp_path / "m.safetensors", block_model(prefix))
    path = wp.save(wp.quantize(wp.load(source)), convention="legacy").output
    result, layers = read(path), ["blocks.0.attn", "blocks.1.attn", "blocks.1.mlp"]
    added = {prefix + name for name in ["scaled_fp8", *(f"{n}.scale_weight" for n in layers)]}
    assert result.keys() - block_model(prefix).keys() == added and metadata_of(path) == {}
    assert raw(result[f"{prefix}scaled_fp8"]) == raw(torch.zeros(2, dtype=E4M3))
    assert raw(result[f"{prefix}blocks.1.mlp.scale_weight"]) == raw(scaled(block_model()[NAME])[1])


def test_legacy_e5m2_is_written_so_that_comfyui_reads_it(tmp_path, run, refused):
    codes, scale = scaled(noise(256, 256), E5M2)
    tensors = {
        NAME: codes,
        "blocks.1.mlp.scale_weight": scale,
        "scaled_fp8": torch.zeros(2, dtype=E5M2),
    }
    path = write(tmp_path / "a.safetensors", tensors)
    error = refused("convert", path, "--convention", "legacy")
    assert "only E4M3" in error and "Run: weightpress quantize" in error
    assert run("convert", path)[0] == 0
    result = read(tmp_path / "a_converted.safetensors")
    assert declaration_of(result, "blocks.1.mlp")["format"] == "float8_e5m2"
    assert raw(result[NAME]) == raw(codes) and "scaled_fp8" not in result


def test_musubi_scales_are_quantized_again_and_the_report_says_so(tmp_path, run, refused):
    tensors = {
        NAME: scaled(noise(256, 256))[0],
        "blocks.1.mlp.scale_weight": noise(256, 4, 1).abs(),
    }
    path = write(tmp_path / "a.safetensors", tensors)
    assert f"Run: weightpress quantize {path}" in refused("convert", path)
    assert "(fp8 per 1x64) is decoded and quantized again" in run("quantize", path)[1]


def test_deepseek_there_and_back(tmp_path, run, small_chunks):
    source = write(tmp_path / "bf16" / "model.safetensors", block_model(), {"format": "pt"}).parent
    write_json(source / "config.json", {"hidden": 1})
    write_json(source / "tokenizer.json", {})
    fp8, back = tmp_path / "fp8", tmp_path / "back"
    assert (
        run("quantize", source, "--convention", "deepseek", "--shard-size", "150kB", "-o", fp8)[0]
        == 0
    )
    config = json.loads((fp8 / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["weight_block_size"]) == ("fp8", [128, 128])
    assert "img_in" in config["modules_to_not_convert"]
    shards = {path.name: read(path) for path in fp8.glob("*.safetensors")}
    stored = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    padded = torch.nn.functional.pad(block_model()[NAME].float(), (0, 64, 0, 112))
    assert torch.equal(
        stored[f"{NAME}_scale_inv"], padded.abs().reshape(3, 128, 3, 128).amax((1, 3)) / 448
    )

    assert run("dequantize", "--input-fp8-hf-path", fp8, "--output-bf16-hf-path", back)[0] == 0
    assert {path.name for path in back.iterdir()} == {path.name for path in fp8.iterdir()}
    assert json.loads((back / "config.json").read_text()) == {"hidden": 1}
    index = json.loads((back / "model.safetensors.index.json").read_text())
    total = sum(tensor.nbytes for tensor in block_model().values())
    assert index["metadata"] == {"total_size": total, "conversion": "fp8_to_bf16"}
    assert index["weight_map"].keys() == block_model().keys()
    assert all(
        metadata_of(back / name) == {"format": "pt", "converted": "fp8_to_bf16"} for name in shards
    )
    expected = stored[NAME].float() * spread(stored[f"{NAME}_scale_inv"], (272, 320), (128, 128))
    assert raw(read(back / index["weight_map"][NAME])[NAME]) == raw(expected.bfloat16())
    assert relative_error(expected, block_model()[NAME]) < 0.03
    assert "converted" not in metadata_of(wp.save(wp.quantize(wp.load(back))).output)


def test_deepseeks_flags_keep_a_weight_with_no_scale(tmp_path, run, refused):
    codes, scale = scaled(noise(8, 8))
    tensors = {"a.weight": codes, "a.weight_scale_inv": scale.reshape(1, 1), "b.weight": codes}
    folder = write(tmp_path / "in" / "model.safetensors", tensors).parent
    assert "tensor 'b.weight'" in refused("dequantize", folder)
    flags = "--input-fp8-hf-path", folder, "--output-bf16-hf-path", tmp_path / "out"
    code, _, warning = run("dequantize", *flags)
    assert code == 0 and "b.weight" in warning
    assert raw(read(tmp_path / "out" / "model.safetensors")["b.weight"]) == raw(codes)


@pytest.mark.parametrize(
    ("flags", "dtype"), [([], torch.bfloat16), (["--base_dtype", "fp16"], torch.half)]
)
def test_the_legacy_converters_flags(tmp_path, run, flags, dtype):
    names = [
        "model.embed_tokens",
        "model.layers.0.k_proj",
        "model.layers.0.norm_2d",
        "lm_head",
        "shared",
    ]
    tensors = {f"{name}.weight": noise(8, 16, dtype=torch.float32) for name in names}
    tensors |= {"ids": torch.arange(3), "mask": torch.tensor([1, -torch.inf])}
    assert run("quantize", "--file", write(tmp_path / "te.safetensors", tensors), *flags)[0] == 0
    result = read(tmp_path / "te_fp8_scaled.safetensors")
    scales = {"model.layers.0.k_proj.scale_weight", "lm_head.scale_weight"}
    assert result.keys() - tensors.keys() == {"scaled_fp8", *scales}
    for name in ("model.embed_tokens.weight", "model.layers.0.norm_2d.weight", "mask"):
        assert raw(result[name]) == raw(tensors[name].to(dtype))
    assert result["shared.weight"].dtype == dtype
    assert raw(result["ids"]) == raw(tensors["ids"])


def test_base_dtype_overflow(tmp_path, refused):
    path = write(tmp_path / "m.safetensors", block_model() | {"big": torch.tensor([1e6])})
    assert "'big': it holds 1e+06, which is too large for fp16" in refused(
        "quantize", path, "--base-dtype", "fp16"
    )


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("all", "x_embedder attention.to_q attention.out ff"),
        ("z-image", "attention.to_q attention.out ff"),
        ("z-image-qkv", "attention.out ff"),
        ("z-image-attention", "ff"),
    ],
)
def test_presets(tmp_path, preset, expected):
    layers = ["x_embedder", "attention.to_q", "attention.out", "ff"]
    path = write(tmp_path / "m.safetensors", {f"{layer}.weight": noise(4, 4) for layer in layers})
    result = read(wp.save(wp.quantize(wp.load(path), preset=preset)).output)
    assert {name[:-7] for name, t in result.items() if t.dtype == E4M3} == set(expected.split())


def test_the_amax_scripts_flags(model, tmp_path, run):
    artefact = write_json(tmp_path / "a.json", {"amax_values": {"img_in.weight_quantizer": 1}})
    config = write_json(tmp_path / "c.yaml", {"per_layer_dtype": {"*": "float8_e5m2"}})
    flags = "--checkpoint", model, "--artefact", artefact, "--config", config, "--debug"
    code, printed, _ = run("apply-amax", *flags, "--output", tmp_path / "out.safetensors")
    assert code == 0 and "blocks.1.mlp.weight [272, 320]  not in the artefact" in printed
    assert read(tmp_path / "out.safetensors")["img_in.weight"].dtype == E5M2


def test_sidecar_files(model, tmp_path, run):
    assert run("quantize", model, "--convention", "sidecar")[0] == 0
    folder = tmp_path / "model_a_fp8_scaled_sidecar"
    codes, scale = scaled(block_model()[NAME])
    assert read(folder / "model.safetensors").keys() == block_model().keys()
    assert raw(read(folder / "model.safetensors")[NAME]) == raw(codes)
    assert raw(read(folder / "fp8_scales.safetensors")[f"{NAME}_scale"]) == raw(scale)
    assert run("quantize", model, "-o", folder, "--overwrite")[0] == 0
    assert not (folder / "fp8_scales.safetensors").exists()


def test_another_models_sidecar_is_never_replaced(model, tmp_path, run, refused):
    folder = tmp_path / "out"
    assert run("quantize", model, "--convention", "sidecar", "-o", folder / "a.safetensors")[0] == 0
    flags = "--convention", "sidecar", "-o", folder / "b.safetensors", "--overwrite"
    assert "holds the scales of a.safetensors" in refused("quantize", model, *flags)
    assert run("quantize", model, "-o", folder, "--overwrite")[0] == 0
    for name in ("a.safetensors", "model.safetensors"):
        assert wp.compare(wp.load(model), wp.load(folder / name)).error < 0.03


def test_what_described_the_old_weights_goes_with_them(model, tmp_path, run):
    run("quantize", model, "--convention", "sidecar", "-o", tmp_path / "s")
    assert run("convert", model, "-o", tmp_path / "s" / "model.safetensors", "--overwrite")[0] == 0
    assert not (tmp_path / "s" / "fp8_scales.safetensors").exists()
    run("quantize", model, "--convention", "deepseek", "-o", tmp_path / "d")
    assert run("quantize", model, "-o", tmp_path / "d", "--overwrite")[0] == 0
    assert json.loads((tmp_path / "d" / "config.json").read_text()) == {}


def test_an_earlier_output_does_not_hide_the_sidecar(tmp_path, run):
    codes, scale = scaled(noise(8, 8))
    path = write(tmp_path / "hy.safetensors", {NAME: codes})
    write(tmp_path / "fp8_scales.safetensors", {f"{NAME}_scale": scale})
    assert run("dequantize", path)[0] == run("dequantize", path, "--dtype", "fp32")[0] == 0
    assert torch.equal(read(tmp_path / "hy_fp32.safetensors")[NAME], codes.float() * scale)


@pytest.mark.parametrize("convention", ["deepseek", "sidecar"])
def test_losing_input_scales_is_a_warning(model, tmp_path, run, convention):
    amax = {"img_in.weight_quantizer": 1, "img_in.input_quantizer": 9}
    artefact = write_json(tmp_path / "a.json", {"amax_values": amax})
    warnings = run("apply-amax", model, "--artefact", artefact, "--convention", convention)[2]
    assert "has no input scales" in warnings


def test_deepseek_leaves_no_fp8_without_a_scale(tmp_path):
    plain = {name: tensor.to(E4M3) for name, tensor in block_model().items()}
    source = wp.load(write(tmp_path / "m.safetensors", plain))
    result = decoded(wp.save(wp.quantize(source), convention="deepseek").output)
    assert torch.equal(result["img_in.weight"].float(), plain["img_in.weight"].float())


def test_a_report_or_a_recipe_cannot_replace_an_output(model, tmp_path, refused):
    flags = ["-o", tmp_path / "o", "--convention", "deepseek", "--overwrite"]
    for flag, name in (("--report", "config.json"), ("--save-recipe", "model.safetensors")):
        assert "uses that file" in refused("quantize", model, *flags, flag, tmp_path / "o" / name)
    assert "cannot be written" in refused(
        "quantize", model, "--report", tmp_path / f"{'x' * 300}.json"
    )
