"""A job never harms a file that it reads, or another model that lies beside its output."""

import shutil

import pytest
import torch
from helpers import FIXTURES, block_model, decoded, noise, read, scaled, spread, write, write_json

import weightpress as wp

RELEASED = FIXTURES / "released" / "b5495dd"
NAME = "blocks.0.attn.weight"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_like_file_is_not_replaced(model, tmp_path, refused):
    like = wp.save(wp.quantize(wp.load(model), "int8"), tmp_path / "like.safetensors").output
    assert "is the input" in refused("quantize", model, "--like", like, "-o", like, "--overwrite")
    for example in (like, wp.load(like)):
        plan = wp.dequantize(wp.quantize(wp.load(model), like=example))
        with pytest.raises(wp.WeightpressError, match="is the input"):
            wp.save(plan, like, overwrite=True)


def test_the_calibration_is_not_replaced(tmp_path, refused):
    model, calibration = (
        shutil.copy(RELEASED / f"{name}.safetensors", tmp_path) for name in ("model", "calibration")
    )
    flags = "--preset", "all", "--calibration", calibration, "-o", calibration, "--overwrite"
    assert "is the input" in refused("quantize", model, *flags)
    with pytest.raises(wp.WeightpressError, match="is the input"):
        wp.load_calibration(calibration).save(calibration)


@pytest.mark.parametrize("which", ["model", "recipe", "artefact", "config"])
def test_a_recipe_replaces_nothing_that_its_plan_read(model, tmp_path, which):
    files = {
        "model": model,
        "recipe": write_json(tmp_path / "r.json", {"format": "fp8"}),
        "artefact": write_json(tmp_path / "a.json", {"amax_values": {f"{NAME}_quantizer": 1}}),
        "config": write_json(tmp_path / "c.json", {"per_layer_dtype": "fp8"}),
    }
    plan = wp.quantize(wp.load(model), recipe=files["recipe"])
    plan, before = (
        wp.apply_amax(plan, files["artefact"], files["config"]),
        files[which].read_bytes(),
    )
    with pytest.raises(wp.WeightpressError, match="is the input"):
        wp.save_recipe(plan, files[which])
    assert files[which].read_bytes() == before


@pytest.mark.parametrize("config", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("other", ["other.sft", "diffusion_pytorch_model.sft", "model.onnx"])
def test_another_models_config_is_not_touched(model, tmp_path, refused, config, other):
    folder = write(tmp_path / "out" / other, block_model()).parent
    write_json(folder / config, {"quantization_config": {"quant_method": "fp8"}})
    assert f"describes {other}" in refused("quantize", model, "-o", folder, "--overwrite")


def test_one_file_and_shards_replace_each_other(model, tmp_path, run, refused):
    output = tmp_path / "out" / "x.safetensors"
    assert run("convert", model, "-o", output, "--shard-size", "200kB")[0] == 0
    assert "exists already" in refused("quantize", model, "-o", output)
    assert run("quantize", model, "-o", output, "--overwrite")[0] == 0
    assert names_in(output.parent) == ["x.safetensors"]
    assert run("convert", model, "-o", output, "--shard-size", "200kB", "--overwrite")[0] == 0
    assert not output.exists()


def test_shards_can_be_merged_into_a_file_of_their_name(model, tmp_path, run):
    output = tmp_path / "out" / "x.safetensors"
    shards = wp.save(wp.load(model), output, shard_size="200kB").files
    assert run("convert", shards[0], "-o", output)[0] == 0
    assert run("convert", shards[0], "-o", output, "--overwrite")[0] == 0
    assert all(path.exists() for path in shards) and read(output).keys() == block_model().keys()


def test_a_replaced_models_config_stops_describing_it(model, tmp_path, run):
    assert run("quantize", model, "--convention", "deepseek", "-o", tmp_path / "d")[0] == 0
    assert run("convert", model, "-o", tmp_path / "d" / "model.safetensors", "--overwrite")[0] == 0
    assert "quantization" not in (tmp_path / "d" / "config.json").read_text()


def lone_model(folder, description):
    """An FP8 model that cannot be read without the file beside it. Gives it and its values."""
    codes, scale = scaled(noise(256, 256))
    if description == "sidecar":
        write(folder / "fp8_scales.safetensors", {f"{NAME}_scale": scale})
        return write(folder / "lone.safetensors", {NAME: codes}), codes.float() * scale
    scales = torch.arange(1.0, 5).reshape(2, 2) * scale
    path = write(folder / "lone.safetensors", {NAME: codes, f"{NAME}_scale_inv": scales})
    write_json(folder / "config.json", {"quantization_config": {"weight_block_size": [192, 192]}})
    return path, codes.float() * spread(scales, codes.shape, (192, 192))


@pytest.mark.parametrize("description", ["sidecar", "config"])
@pytest.mark.parametrize("name", ["other.safetensors", "model.safetensors"])
@pytest.mark.parametrize("command", ["dequantize", "quantize"])
def test_an_output_beside_a_lone_model_leaves_both_readable(
    tmp_path, run, description, name, command
):
    lone, values = lone_model(tmp_path, description)
    assert run(command, lone, "-o", tmp_path / name)[0] == 0
    assert torch.equal(decoded(lone)[NAME], values)
    assert 0 < wp.compare(wp.load(lone), wp.load(tmp_path / name)).error + 1e-9 < 0.03
    assert not wp.inspect(tmp_path / name).notes


def test_an_output_that_would_also_claim_the_scales_is_refused(tmp_path, refused):
    lone, _ = lone_model(tmp_path / "in", "sidecar")
    plain = write(tmp_path / "plain.safetensors", {NAME: noise(256, 256).to(torch.float8_e4m3fn)})
    assert "describes lone" in refused("convert", plain, "-o", lone.with_name("b.safetensors"))


def test_a_report_or_a_recipe_that_cannot_be_written_stops_the_job_first(model, tmp_path, refused):
    (tmp_path / "r.json").mkdir()
    flags = "quantize", model, "--overwrite"
    assert "a folder has this name" in refused(*flags, "--report", tmp_path / "r.json")
    for output in ("out", "out/inner/x.safetensors"):
        error = refused(*flags, "-o", tmp_path / output, "--save-recipe", tmp_path / "out")
        assert "uses that file or folder" in error


@pytest.mark.parametrize("name", ["x.pt", "x.ckpt", "X.BIN", "x.safetensor"])
def test_the_name_of_another_container_gives_no_folder(model, tmp_path, refused, name):
    assert ".safetensors" in refused("quantize", model, "-o", tmp_path / name)


def test_a_standard_name_keeps_its_config_beside_another_models_scales(tmp_path, run):
    folder = write(tmp_path / "in" / "model.safetensors", block_model()).parent
    write_json(folder / "config.json", {"hidden": 1})
    assert run("quantize", folder, "--convention", "sidecar", "-o", folder / "q.sft")[0] == 0
    assert run("convert", folder, "-o", tmp_path / "out")[0] == 0
    assert names_in(tmp_path / "out") == ["config.json", "model.safetensors"]


def test_a_trainers_state_is_no_model_and_doubt_is_a_warning(tmp_path, run):
    lone, values = lone_model(tmp_path, "config")
    torch.save({"rate": torch.ones(2, 2, dtype=torch.int8)}, tmp_path / "training_args.bin")
    assert torch.equal(decoded(lone)[NAME], values)
    shutil.copy(lone, tmp_path / "twin.safetensors")
    assert "not applied to lone.safetensors" in run("dequantize", lone)[2]


def test_shards_are_known_by_their_index(model, tmp_path, run):
    weight_map = {name: f"layers-{n}.safetensors" for n, name in enumerate(block_model())}
    for name, file in weight_map.items():
        write(tmp_path / "in" / file, {name: block_model()[name]})
    write_json(tmp_path / "in" / "model.safetensors.index.json", {"weight_map": weight_map})
    write_json(tmp_path / "in" / "config.json", {"hidden": 1})
    for source in (tmp_path / "in", tmp_path / "in", model):
        assert run("quantize", source, "-o", tmp_path / "out", "--overwrite")[0] == 0
    assert names_in(tmp_path / "out") == ["config.json", "model.safetensors"]
