"""Asking the host: in a running server, and from the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from comfy_server import WorkflowFailed, conversion, serve
from headers import headers, write_header
from helpers import block_model, noise, read, relative_error, write
from host_marks import comfyui_release, is_older_than

import weightpress as wp

ROOT, PYTHON = os.environ.get("COMFYUI_ROOT"), os.environ.get("COMFYUI_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(not ROOT, reason="set COMFYUI_ROOT to run the host tests")
HOST = {"comfyui": ROOT, "comfyui_python": PYTHON}
FP8 = "QuantizeFP8Scaled", {"format": "fp8"}


def shown(outputs, node):
    return json.loads(outputs[node]["weightpress"][0])


def inspected(comfy, name, *steps):
    nodes = conversion(name, *steps)
    nodes["save"] = "WeightpressInspect", {"checkpoint": nodes["save"][1]["checkpoint"]}
    return shown(comfy.run(**nodes), "save")


@pytest.mark.ci
def test_a_model_class_that_only_this_host_has(comfy):
    source = comfy.make("new")
    report = shown(comfy.run(**conversion(source.name, FP8, filename="new_fp8")), "save")
    assert report["loader"] | {"text": ""} == {
        "verdict": "loads", "checked_by": "host", "node": "UNETLoader", "model": "Tomorrow",
        "comfyui": comfyui_release(), "text": "",
    }  # fmt: skip
    tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
    assert tensors["blocks.0.plain.weight"]["reason"] == "ComfyUI would ignore its scale"
    assert tensors["blocks.0.ffn.0.weight"]["format"] == "fp8"
    plain = comfy.sample(source.name)[0]
    assert 0 < relative_error(comfy.sample("new_fp8.safetensors")[0], plain) < 0.1
    # With no host to ask, the file is not verified. It is indeed wrong, and the host sees that.
    unasked = wp.save(wp.quantize(wp.load(source)))
    assert unasked.to_dict()["loader"]["verdict"] == "unverified"
    assert comfy.sample(unasked.output.name)[1]["blocks.0.plain.weight"].abs().max() == 448
    assert inspected(comfy, unasked.output.name)["loader"]["verdict"] == "wrong"


@pytest.mark.needs_comfyui("0.33", "the models of the table")
def test_the_check_does_not_disturb_the_server(comfy):
    def state(nonce):
        return comfy.run(state=("ProbeState", {"nonce": nonce}))["state"]["state"]

    source = comfy.make("flux")
    image = comfy.sample(source.name)[0]
    state("A new prompt makes ComfyUI drop the model that it has sampled.")
    before, logged = state("before"), len((comfy.base / "server.log").read_text())
    for name in ("MiniMax H3", "all-in-one SAM3.1+text", "Qwen3.5 9B"):
        write_header(comfy.models / f"{name}.safetensors", headers()[name])
        verdict = inspected(comfy, f"{name}.safetensors", FP8)["loader"]
        assert (verdict["verdict"], verdict["checked_by"]) == ("loads", "host")
    assert state("after") == before
    log = (comfy.base / "server.log").read_text()[logged:].splitlines()
    assert all("got prompt" in line or "Prompt executed" in line for line in log)
    shutil.copy(source, comfy.models / "again.safetensors")  # This gets past ComfyUI's cache.
    assert torch.equal(comfy.sample("again.safetensors")[0], image)


@pytest.mark.ci
def test_a_model_whose_loader_ignores_scales_is_refused_in_the_graph(comfy):
    write_header(comfy.models / "dino.safetensors", headers()["vision DINOv2-L"])
    with pytest.raises(WorkflowFailed, match="Load CLIP Vision ignores its scales"):
        comfy.run(**conversion("dino.safetensors", FP8))


@pytest.mark.ci
def test_a_model_that_the_host_does_not_know_is_written_with_a_warning(comfy):
    write(comfy.models / "stranger.safetensors", block_model())
    report = shown(comfy.run(**conversion("stranger.safetensors", FP8)), "save")
    assert (report["loader"]["verdict"], report["loader"]["checked_by"]) == ("unverified", "host")
    assert any(note["warning"] and "cannot open" in note["cause"] for note in report["notes"])
    assert (comfy.models / report["output"]).exists()


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.ci
def test_inspect_finds_a_tensor_of_the_wrong_shape_or_name(comfy, is_quantized):
    tensors = read(comfy.make("wan"))
    tensors["blocks.0.self_attn.k.weight"] = noise(256, 512)
    tensors["blocks.0.ffn.9.weight"] = tensors.pop("blocks.0.ffn.2.weight")
    path = write(comfy.models / f"damaged_{is_quantized}.safetensors", tensors)
    if is_quantized:
        report = shown(comfy.run(**conversion(path.name, FP8)), "save")
        assert report["loader"]["verdict"] == "wrong"
        path = comfy.models / report["output"]
    view = inspected(comfy, path.name)
    assert {problem["kind"] for problem in view["problems"]} == {"wrong_shape", "missing_tensor"}
    causes = " ".join(note["cause"] for note in view["notes"])
    assert "self_attn.k.weight': its shape is [256, 512], but" in causes
    assert "ffn.2.weight" in causes and "ffn.9.weight" in causes
    assert view["loader"]["verdict"] == "wrong"


@pytest.mark.ci
def test_a_budget_uses_only_what_the_host_loads(comfy):
    step = "WeightpressQuantize", {"format": "auto", "effort": "fast", "bits": 5.5}
    report = inspected(comfy, comfy.make("wan").name, step)
    formats = {tensor["format"] for tensor in report["tensors"]}
    assert formats <= {"w4a4", "w4a8", "int8-convrot", "bf16"}
    assert ("w4a8" in formats) != is_older_than("0.31")


@pytest.mark.parametrize("convention", ["comfy", "legacy"])
def test_the_command_line_asks_without_importing_torch(comfy, tmp_path, convention):
    code = (
        "import sys; from weightpress.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, "quantize", comfy.make("flux"), "--report", "r.json"]
    command += ["--comfyui", ROOT, "--comfyui-python", PYTHON, "-o", "out.safetensors"]
    subprocess.run([*command, "--convention", convention], cwd=tmp_path, check=True)
    inspection = wp.inspect(tmp_path / "out.safetensors", **HOST).to_dict()
    for result in (json.loads((tmp_path / "r.json").read_text()), inspection):
        assert (result["loader"]["verdict"], result["loader"]["checked_by"]) == ("loads", "host")


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_the_pack_asks_the_comfyui_around_it_when_the_table_has_no_answer(tmp_path):
    for path in Path(ROOT).iterdir():
        if path.name != "custom_nodes":
            (tmp_path / path.name).symlink_to(path)
    (tmp_path / "custom_nodes").mkdir()
    (tmp_path / "custom_nodes" / "weightpress").symlink_to(Path(__file__).parents[2])

    def checked_by(header):
        path = write_header(tmp_path / "model.safetensors", header)
        command = [PYTHON, "custom_nodes/weightpress", "inspect", path, "--json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))["loader"]["checked_by"]

    assert checked_by(headers()["Krea2"]) == "table"
    assert checked_by({"tensors": {"blocks.0.new.weight": ["BF16", [256, 256]]}}) == "host"


def test_a_bank_that_the_host_would_misread_is_not_said_to_load(tmp_path):
    source = wp.load(write_header(tmp_path / "m.safetensors", headers()["gpt-oss 20B (MoE)"]))
    report = wp.save(wp.quantize(source, "int8-convrot", target="any"), dry_run=True, **HOST)
    assert report.loader.verdict == "wrong" and "only in fp8 or nvfp4" in str(report)


@pytest.mark.ci
def test_the_check_neither_uses_nor_rewinds_the_global_generator(comfy):
    inspected(comfy, comfy.make("flux").name)  # This makes the server import the check.
    error, drawn, usual = comfy.run(p=("ProbeDrawWhileAsking", {"nonce": ""}))["p"]["draws"]
    assert error is None and drawn == usual


@pytest.mark.ci
def test_the_check_gives_the_same_answers_with_dynamic_vram(comfy, tmp_path):
    """In this mode, which is NVIDIA's default, a layer has no weight until one is loaded."""

    def answers(server):
        source = server.make("new")
        tensors = read(source) | {"blocks.0.self_attn.k.weight": noise(256, 512)}
        damaged = write(server.models / "misshapen.safetensors", tensors)
        encoder = write_header(
            server.models / "real_size.safetensors", headers()["Qwen3 4B zimage"]
        )
        views = [inspected(server, path.name, FP8) for path in (source, encoder)]
        views.append(inspected(server, damaged.name))
        return [(view["loader"], view["tensors"]) for view in views]

    # The server is new, so it has no answers from before the mode was turned on.
    with serve("COMFYUI_ROOT", tmp_path) as dynamic:
        dynamic.make("new")
        assert dynamic.run(on=("ProbeDynamicVram", {}))["on"]["has_lazy_layers"] == [True]
        found = answers(dynamic)
    assert [loader["verdict"] for loader, _ in found] == ["loads", "loads", "wrong"]
    assert all(loader["checked_by"] == "host" for loader, _ in found)
    assert found == answers(comfy)
