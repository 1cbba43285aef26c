"""The nodes that need no model, run against a stand-in for ComfyUI."""

import json
import shutil

import pytest
import torch
from helpers import FIXTURES, block_model, noise, read, write
from stub_host import StubHost

import weightpress as wp


@pytest.fixture
def host(tmp_path, monkeypatch):
    return StubHost(tmp_path, monkeypatch)


@pytest.fixture
def source(host):
    return write(host.models / "diffusion_models" / "m.safetensors", block_model())


@pytest.mark.parametrize(
    ("source_folder", "expected"),
    [
        *((kind, kind) for kind in ("vae", "loras", "controlnet", "clip_vision", "text_encoders")),
        ("diffusers/pipeline/vae", "vae"),
        ("diffusers/pipeline/transformer", "diffusion_models"),
    ],
)
def test_the_auto_folder_is_of_the_sources_kind(host, source_folder, expected):
    source = write(host.models / source_folder / "m.safetensors", block_model())
    name = "" if source_folder.startswith("diffusers") else "m_converted"
    host.run("SaveSafetensors", checkpoint=host.load(source), filename=name)
    assert (host.models / expected / "m_converted.safetensors").exists()


def test_save_does_not_replace_the_like_file(host, source):
    plan = host.run("QuantizeFP8Scaled", checkpoint=host.load(source)).outputs[0]
    host.run("SaveSafetensors", checkpoint=plan, filename="like")
    like = host.load(source.with_name("like.safetensors"))
    plan = host.run("WeightpressQuantize", checkpoint=host.load(source), like=like).outputs[0]
    with pytest.raises(Exception, match="is the input"):
        host.run("SaveSafetensors", checkpoint=plan, filename="like", overwrite=True)


def test_save_refuses_the_name_of_another_container(host, source):
    with pytest.raises(Exception, match=r"does not write \.ckpt"):
        host.run("SaveSafetensors", checkpoint=host.load(source), filename="x.ckpt")


def test_load_chooses_among_a_pickles_weights(host, source):
    sets = {"params": {"a.weight": noise(4, 4)}, "params_ema": {"a.weight": noise(4, 4, seed=1)}}
    torch.save(sets, path := source.with_name("a.pth"))
    with pytest.raises(Exception, match="the weights_key input"):
        host.load(path)
    checkpoint = host.load(path, weights_key="params_ema")
    assert "Problems" in host.run("WeightpressInspect", checkpoint=checkpoint).outputs[0]
    host.run("SaveSafetensors", checkpoint=checkpoint, filename="ema")
    assert torch.equal(read(path.with_name("ema.safetensors"))["a.weight"], noise(4, 4, seed=1))


def test_quantize_save_and_dequantize(host, source):
    fp8 = host.run("QuantizeFP8Scaled", checkpoint=host.load(source), keep="1.attn, 1.mlp")
    saved = host.run(
        "SaveSafetensors", checkpoint=fp8.outputs[0], save_recipe=True, save_report=True
    )
    output = source.with_name("m_fp8_scaled.safetensors")
    assert [n for n in read(output) if n.endswith("_scale")] == ["blocks.0.attn.weight_scale"]
    assert json.loads(saved.ui["weightpress"][0])["output_bytes"] == output.stat().st_size
    assert host.progress[-1][0] == host.progress[-1][1] > 0
    assert "blocks.0.attn" in (host.output / "weightpress" / "m_fp8_scaled.yaml").read_text()
    assert output.name in (host.output / "weightpress" / "m_fp8_scaled.html").read_text("utf-8")
    back = host.run("DequantizeToBF16", checkpoint=host.load(output), dtype="fp16").outputs[0]
    host.run("SaveSafetensors", checkpoint=back, filename="back")
    assert read(source.with_name("back.safetensors"))["blocks.0.attn.weight"].dtype == torch.float16


def test_save_takes_the_next_free_name_and_runs_again_when_its_file_is_gone(host, source):
    node = wp.NODE_CLASS_MAPPINGS["SaveSafetensors"]
    source.with_name("twice.safetensors").write_bytes(source.read_bytes())
    host.run("SaveSafetensors", checkpoint=host.load(source), filename="twice")
    before = node.IS_CHANGED(filename="twice")
    assert node.IS_CHANGED(filename="twice") == before
    source.with_name("twice_00001.safetensors").unlink()
    assert node.IS_CHANGED(filename="twice") != before


def test_cancel_leaves_no_file(host, source):
    checkpoint, host.cancelled = host.load(source), True
    with pytest.raises(KeyboardInterrupt):
        host.run("SaveSafetensors", checkpoint=checkpoint)
    assert list(source.parent.iterdir()) == [source]


def test_a_recipe_from_a_file_or_pasted(host, source):
    (host.models / "weightpress").mkdir()
    (host.models / "weightpress" / "r.yaml").write_text("format: int8")
    for given in ({"recipe": "r.yaml"}, {"recipe_text": "format: int8"}):
        plan, choices = host.run(
            "WeightpressQuantize", checkpoint=host.load(source), **given
        ).outputs
        assert "3 tensors to int8" in host.run("WeightpressInspect", checkpoint=plan).outputs[0]
        assert "nvfp4" in choices
    with pytest.raises(Exception, match="Both recipe and recipe_text"):
        host.run("WeightpressQuantize", checkpoint=plan, recipe="r.yaml", recipe_text="a: b")


def test_a_format_that_this_comfyui_lacks_is_a_warning(host, source):
    plan, choices = host.run(
        "WeightpressQuantize", checkpoint=host.load(source), format="w6a8"
    ).outputs
    assert "cannot load w6a8" in choices
    assert "cannot load w6a8" in host.run("SaveSafetensors", checkpoint=plan).outputs[0]


def test_inspect_and_compare(host, source):
    file = host.run("WeightpressInspect", checkpoint=host.load(source)).ui["weightpress"][0]
    assert (json.loads(file)["kind"], json.loads(file)["problems"]) == ("inspection", [])
    fp8 = host.run("QuantizeFP8Scaled", checkpoint=host.load(source)).outputs[0]
    shown = host.run("WeightpressCompare", a=host.load(source), b=fp8).ui["weightpress"][0]
    assert 0.02 < json.loads(shown)["error"] < 0.03


def test_a_calibration_is_loaded_saved_and_applied(host):
    released = FIXTURES / "released" / "b5495dd"
    source = write(host.models / "checkpoints" / "m.sft", read(released / "model.safetensors"))
    (host.models / "weightpress").mkdir()
    shutil.copy(released / "calibration.safetensors", host.models / "weightpress")
    (calibration,) = host.run("WeightpressLoadCalibration", name="calibration.safetensors").outputs
    host.run("WeightpressSaveAmax", calibration=calibration, filename="again")
    steps = {
        "ApplyAmaxArtefact": {"artefact": "again.json", "config_text": "per_layer_dtype: nvfp4"},
        "QuantizeFP8Scaled": {"calibration": calibration, "preset": "all"},
    }
    for node, inputs in steps.items():
        plan = host.run(node, checkpoint=host.load(source), **inputs).outputs[0]
        host.run("SaveSafetensors", checkpoint=plan, filename=node)
        result = read(source.with_name(f"{node}.safetensors"))
        assert "blocks.0.a.input_scale" in result
        assert ("blocks.0.a.weight_scale_2" in result) == (node == "ApplyAmaxArtefact")
    for inputs in {"config_text": " NVFP4\n"}, {"format": "nvfp4"}:
        inputs |= {"checkpoint": host.load(source), "artefact": "again.json"}
        plan = host.run("ApplyAmaxArtefact", **inputs).outputs[0]
        said = host.run("SaveSafetensors", checkpoint=plan, filename="ApplyAmaxArtefact").outputs[0]
        assert "Already saved" in said and "NVFP4 from an artefact can have more error" in said


def test_save_puts_gguf_where_its_loader_looks_and_says_if_that_is_missing(host):
    source = write(host.models / "checkpoints" / "m.safetensors", block_model())
    plan = host.run("WeightpressQuantize", checkpoint=host.load(source), format="q4_k_m").outputs[0]
    assert "ComfyUI-GGUF is missing" in host.run("SaveSafetensors", checkpoint=plan).outputs[0]
    assert (host.models / "diffusion_models" / "m_Q4_K_M.gguf").exists()
    host.paths["unet_gguf"] = []
    assert "is missing" not in host.run("SaveSafetensors", checkpoint=plan).outputs[0]
    with pytest.raises(Exception, match="only in diffusion_models"):
        host.run("SaveSafetensors", checkpoint=plan, folder="checkpoints")


def test_one_recording_keeps_one_pair_of_files_up_to_date(host):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    recorder = wp.Recorder(model, probes=0)
    for is_new_recording in (False, False, False, True):
        if is_new_recording:
            recorder.reset()
        with recorder.recording():
            model(torch.randn(8, 32))
        host.run("WeightpressSaveAmax", calibration=recorder.snapshot())
    names = sorted(path.name for path in (host.output / "weightpress").glob("*.safetensors"))
    texts = [host.run("WeightpressLoadCalibration", name=name).ui["text"][0] for name in names]
    assert [text.partition(": ")[2][:6] for text in texts] == ["3 runs", "1 run,"]
