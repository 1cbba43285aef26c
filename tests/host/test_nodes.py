"""The nodes in a real server, through its HTTP API."""

import os
import shutil

import pytest
import torch
from comfy_server import WorkflowFailed, conversion, until
from helpers import block_model, decoded, noise, read, relative_error, write, write_json

pytestmark = pytest.mark.ci

FP8 = "QuantizeFP8Scaled", {"format": "fp8"}
BF16 = "DequantizeToBF16", {"dtype": "bf16"}


def assert_loaded_as_we_decode(weights, path, prefix=""):
    for name, ours in decoded(path).items():
        name = name.removeprefix(prefix).replace("_norm.scale", "_norm.weight")
        assert torch.equal(weights[name], ours.float()), name


@pytest.mark.parametrize(
    ("format", "label"), [("fp8", "float8_e4m3fn"), ("fp8-e5m2", "float8_e5m2")]
)
def test_stock_loader_samples_our_fp8(comfy, format, label):
    source, name = comfy.make("flux"), f"{format}.safetensors"
    outputs = comfy.run(**conversion(source.name, (FP8[0], {"format": format}), filename=format))
    summary = outputs["save"]["text"][0]
    assert "saves memory but not time" in summary and "fp8_matmul input" in summary
    assert name in comfy.choices("UNETLoader", "unet_name")
    latent, weights, layers = comfy.sample(name)
    assert list(layers.values()) == [[label, True]] * 13
    assert_loaded_as_we_decode(weights, comfy.models / name)
    assert 0 < relative_error(latent, comfy.sample(source.name)[0]) < 0.1


def test_stock_loader_samples_nvfp4_from_an_artefact(comfy):
    source, amax = comfy.make("flux"), {}
    for name, weight in read(source).items():
        if weight.ndim == 2:
            amax |= {
                f"{name}_quantizer": weight.abs().max().item(),
                f"{name[:-6]}input_quantizer": 20,
            }
    write_json(comfy.base / "models" / "weightpress" / "flux.json", {"amax_values": amax})
    config = 'disable_list: ["*time_in*", "*final_layer*"]\nper_layer_dtype: {"*": nvfp4}'
    (comfy.base / "models" / "weightpress" / "flux.yaml").write_text(config)
    for name, chosen in {
        "file": {"config": "flux.yaml"},
        "pasted": {"config_text": config},
    }.items():
        step = "ApplyAmaxArtefact", {"artefact": "flux.json", **chosen}
        comfy.run(**conversion(source.name, step, filename=name))
    path = comfy.models / "file.safetensors"
    assert path.read_bytes() == (comfy.models / "pasted.safetensors").read_bytes()
    latent, weights, layers = comfy.sample(path.name)
    assert layers["single_blocks.0.linear1.weight"] == ["nvfp4", False]
    assert layers["img_in.weight"] == ["float8_e4m3fn", False]
    assert_loaded_as_we_decode(weights, path)
    assert 0 < relative_error(latent, comfy.sample(source.name)[0]) < 0.2


def test_dequantized_file_samples_as_the_fp8_one(comfy):
    comfy.run(**conversion(comfy.make("flux").name, FP8))
    comfy.run(**conversion("tiny_flux_fp8_scaled.safetensors", BF16))
    latent, _, layers = comfy.sample("tiny_flux_fp8_scaled_bf16.safetensors")
    assert not layers
    assert relative_error(latent, comfy.sample("tiny_flux_fp8_scaled.safetensors")[0]) < 0.005


def test_prefixed_model_loads_in_both_loaders(comfy):
    prefix = "model.diffusion_model."
    tensors = {prefix + name: tensor for name, tensor in read(comfy.make("flux")).items()}
    write(comfy.models / "prefixed.safetensors", tensors)
    comfy.run(**conversion("prefixed.safetensors", FP8, filename="both"))
    path = comfy.models / "both.safetensors"
    shutil.copy(path, comfy.base / "models" / "checkpoints")
    for loader in ("UNETLoader", "CheckpointLoaderSimple"):
        assert_loaded_as_we_decode(comfy.sample(path.name, loader)[1], path, prefix)


def test_runs_again_only_when_the_input_changed_or_the_output_is_gone(comfy):
    source = write(comfy.models / "again.safetensors", block_model())
    workflow = conversion(source.name, FP8, filename="sub/again")
    first, second = (comfy.models / "sub" / f"again{n}.safetensors" for n in ("", "_00001"))
    comfy.run(**workflow)
    comfy.run(**workflow)
    assert os.listdir(first.parent) == [first.name]
    first.unlink()
    comfy.run(**workflow)
    comfy.run(**workflow)
    assert os.listdir(first.parent) == [first.name]
    write(source, block_model(dtype=torch.float32))
    comfy.run(**workflow)
    assert read(second)["img_in.weight"].dtype == torch.float32


def test_a_changed_artefact_runs_again(comfy):
    write(comfy.models / "amax.safetensors", block_model())
    step = "ApplyAmaxArtefact", {"artefact": "changing.json"}
    for amax in (448, 4480):
        values = {"amax_values": {"img_in.weight_quantizer": amax}}
        write_json(comfy.base / "models" / "weightpress" / "changing.json", values)
        comfy.run(**conversion("amax.safetensors", step, filename="amax_out", overwrite=True))
        assert read(comfy.models / "amax_out.safetensors")["img_in.weight_scale"] == amax / 448


def test_folders_and_shards(comfy):
    write(comfy.models / "whole.safetensors", block_model())
    places = {
        "diffusion_models (drive_d/big)": comfy.base / "drive_d" / "big",
        "output/diffusion_models": comfy.base / "output" / "diffusion_models",
    }
    for number, (folder, path) in enumerate(places.items()):
        comfy.run(**conversion("whole.safetensors", FP8, filename=f"f{number}", folder=folder))
        assert (path / f"f{number}.safetensors").exists()
        assert f"f{number}.safetensors" in comfy.choices("UNETLoader", "unet_name")
    outputs = comfy.run(**conversion("whole.safetensors", filename="split", shard_size="200kB"))
    assert "cannot open shards" in outputs["save"]["text"][0]
    (listed,) = (n for n in comfy.choices("LoadCheckpointFP8", "ckpt_name") if "split" in n)
    comfy.run(**conversion(listed.partition("/")[2], filename="merged"))
    assert read(comfy.models / "merged.safetensors").keys() == block_model().keys()


@pytest.mark.parametrize(
    "name", ["../escaped", "..\\escaped", "{base}/escaped", "C:escaped", "nul"]
)
def test_a_workflow_cannot_write_outside(comfy, name):
    write(comfy.models / "inside.safetensors", block_model())
    with pytest.raises(WorkflowFailed, match="not a file name inside"):
        comfy.run(**conversion("inside.safetensors", FP8, filename=name.format(base=comfy.base)))
    assert not list(comfy.base.rglob("*escaped*"))


@pytest.mark.parametrize("name", ["diffusion_models/../../secret.safetensors", "{path}"])
def test_a_workflow_cannot_read_outside(comfy, name):
    path = write(comfy.base / "secret.safetensors", block_model())
    workflow = conversion("", FP8)
    workflow["load"][1]["ckpt_name"] = name.format(path=path)
    with pytest.raises(WorkflowFailed, match="value_not_in_list"):
        comfy.run(**workflow)
    workflow["load"][1]["ckpt_name"] = ["name", 0]  # Linked, so the server does not check it.
    with pytest.raises(WorkflowFailed, match="is not in ComfyUI's model folders"):
        comfy.run(name=("ProbeText", {"text": name.format(path=path)}), **workflow)


def test_errors_name_inputs_not_flags(comfy):
    write(
        comfy.models / "clip.safetensors",
        {"text_model.encoder.layers.0.fc.weight": noise(256, 256)},
    )
    with pytest.raises(WorkflowFailed, match=r"SaveSafetensors: .*CLIP.* set target = any"):
        comfy.run(**conversion("clip.safetensors", FP8))


def test_cancel_leaves_no_file(comfy):
    layer = noise(4096, 4096)
    source = write(comfy.models / "large.sft", {f"blocks.{n}.fc.weight": layer for n in range(12)})
    prompt = comfy.queue(**conversion(source.name, FP8, filename="cancelled", backend="torch"))
    until(lambda: list(comfy.models.glob(".weightpress-*/*.partial")))
    comfy.call("/interrupt", {})
    with pytest.raises(WorkflowFailed, match="SaveSafetensors: execution_interrupted"):
        comfy.wait(prompt)
    source.unlink()
    assert not [*comfy.models.glob("cancelled*"), *comfy.models.glob(".*")]


def test_every_input_has_a_tooltip(comfy):
    nodes = [n for n in comfy.call("/object_info").values() if n["category"] == "weightpress"]
    assert len(nodes) >= 5
    for node in nodes:
        inputs = node["input"]["required"] | node["input"].get("optional", {})
        assert node["description"] and all(options["tooltip"] for _, options in inputs.values())


@pytest.mark.ci
def test_save_casts_and_drops(comfy):
    model = {name: tensor.float() for name, tensor in read(comfy.make("flux")).items()}
    write(comfy.models / "trained.safetensors", model | {"model_ema.img_inweight": noise(256, 64)})
    comfy.run(**conversion("trained.safetensors", dtype="fp16", drop_unused=True))
    result = read(comfy.models / "trained_pruned_fp16.safetensors")
    assert result.keys() == model.keys()
    assert all(result[name].equal(tensor.half()) for name, tensor in model.items())
