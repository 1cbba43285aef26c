"""MiniMax H3, whose maker stores q, k and v by head, and classes that have no table."""

import json

import pytest
import torch
from helpers import (
    E4M3,
    block_model,
    converted,
    decoded,
    noise,
    raw,
    read,
    relative_error,
    write,
    write_json,
)

import weightpress as wp

FUSED = ["token_refiner.blocks.0.attn.qkv_proj.weight", "blocks.0.attn.qkv_proj.weight"]
MODEL = {name: noise(768, 256, seed=seed) for seed, name in enumerate(FUSED)}
MODEL["blocks.0.attn.out_proj.weight"] = noise(256, 256)
CONFIG = {"_class_name": "MiniMaxH3DiTModel", "attention_head_dim": 128}


def by_head(weight):
    """From all of q, k and v to q, k and v of each of the two heads in turn."""
    q0, q1, k0, k1, v0, v1 = weight.chunk(6)
    return torch.cat([q0, k0, v0, q1, k1, v1])


MAKERS = MODEL | {name: by_head(MODEL[name]) for name in FUSED}


def worst_error(tensors, expected):
    return max(relative_error(tensors[name], expected[name]) for name in expected)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "FL2VA/transformer"
    for number, (name, tensor) in enumerate(MAKERS.items(), 1):
        write(folder / f"model-{number:05}-of-00003.safetensors", {name: tensor})
    write_json(folder / "config.json", CONFIG)
    return folder


def test_a_file_gets_the_order_of_comfyui(folder, small_chunks):
    assert [p.kind for p in wp.inspect(folder).problems].count("row_order") == 1
    assert worst_error(converted(wp.convert(wp.load(folder))), MODEL) == 0


def test_the_index_of_the_pipeline_tells_the_class_too(folder):
    (folder / "config.json").unlink()
    write_json(folder.parent / "model_index.json", {"transformer": ["x", CONFIG["_class_name"]]})
    assert worst_error(converted(wp.load(folder.parent)), MODEL) == 0


def test_an_output_in_the_makers_folder_is_not_reordered_again(folder, tmp_path):
    output = wp.save(wp.convert(wp.load(folder)), tmp_path / "other/model.safetensors").output
    write_json(output.with_name("config.json"), CONFIG)
    assert worst_error(converted(wp.load(output.parent)), MODEL) == 0


@pytest.mark.parametrize("format", ["fp8", "int8-convrot", "nvfp4", "mxfp8", "w4a8"])
def test_a_folder_for_other_readers_keeps_the_makers_order(folder, tmp_path, format):
    plain = write(tmp_path / "plain.safetensors", MAKERS)
    options = {"format": format, "target": "any"}
    expected = converted(wp.quantize(wp.load(plain), **options))
    wp.save(wp.quantize(wp.load(folder), **options), output := tmp_path / "out")
    written = read(output / "model.safetensors")
    assert {n: raw(t) for n, t in written.items()} == {n: raw(t) for n, t in expected.items()}
    assert json.loads((output / "config.json").read_text())["_class_name"] == "MiniMaxH3DiTModel"
    # The file records its order, so it is read right even when it is apart from its config.
    alone = (output / "model.safetensors").rename(tmp_path / "alone.safetensors")
    assert worst_error(decoded(alone), MODEL) < 0.12


def test_a_plain_copy_of_the_folder_is_not_said_to_load(folder, tmp_path):
    report = wp.save(wp.convert(wp.load(folder)), tmp_path / "out", shard_size="1GB")
    assert worst_error(read(tmp_path / "out/model.safetensors"), MAKERS) == 0
    assert report.to_dict()["loader"]["verdict"] == "wrong"


def test_a_folder_for_comfyui_does_not_name_the_makers_class(folder, tmp_path):
    wp.save(wp.quantize(wp.load(folder), format="fp8"), output := tmp_path / "out")
    assert "_class_name" not in json.loads((output / "config.json").read_text())
    written = read(output / "model.safetensors")
    for name in FUSED:
        assert written[name].dtype == E4M3
        assert relative_error(written[name].float() * written[f"{name}_scale"], MODEL[name]) < 0.03
    assert worst_error(decoded(output), MODEL) < 0.03


def test_shards_with_no_config_get_a_warning(folder, run, tmp_path):
    (folder / "config.json").unlink()
    assert "order of q, k and v" in run("convert", folder, "-o", tmp_path / "o.safetensors")[2]


@pytest.mark.parametrize("infix", [".default", ""])
def test_only_a_lora_from_diffsynth_goes_by_head(folder, tmp_path, infix):
    up, down = noise(768, 4, seed=5).float() * 10, noise(4, 256, seed=6).float() * 10
    stem = FUSED[1].removesuffix(".weight")
    pair = {"A": down, "B": by_head(up) if infix else up}
    pair = {f"{stem}.lora_{side}{infix}.weight": matrix for side, matrix in pair.items()}
    lora, expected = write(tmp_path / "l.safetensors", pair), MODEL[FUSED[1]] + up @ down
    for source in (folder, write(tmp_path / "comfy.safetensors", MODEL)):
        merged = converted(wp.apply_lora(wp.load(source), lora))
        assert relative_error(merged[FUSED[1]], expected) < 0.004
    wp.save(wp.apply_lora(wp.load(folder), lora), tmp_path / "out", shard_size="1GB")
    merged = read(tmp_path / "out/model.safetensors")
    assert relative_error(merged[FUSED[1]], by_head(expected)) < 0.004


@pytest.mark.parametrize("command", ["convert", "quantize", "inspect"])
def test_a_class_with_no_table_is_named(tmp_path, run, command):
    write(tmp_path / "new/diffusion_pytorch_model.safetensors", block_model())
    write_json(tmp_path / "new/config.json", {"_class_name": "NewTransformer2DModel"})
    code, output, error = run(command, tmp_path / "new")
    assert code == 0 and "NewTransformer2DModel" in output + error
