"""What must hold whichever outputs ComfyUI's cache keeps or drops, in a real server."""

import json
import shutil

import pytest
import torch
from comfy_server import conversion, serve
from helpers import read
from test_measure import measuring, panel
from workflows import prompt, sampling

import weightpress as wp

CACHES = {
    "default": [],
    "little_ram": ["--cache-ram", "100"],
    "lru": ["--cache-lru", "50"],
}
MARKS = {"little_ram": pytest.mark.ci}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=MARKS.get(name, ())) for name in CACHES]
)
def server(request, tmp_path_factory):
    base = tmp_path_factory.mktemp("cache")
    with serve("COMFYUI_ROOT", base, arguments=CACHES[request.param]) as server:
        yield server


def calibrate(server, seed, **changed):
    nodes = sampling(server.make("flux").name, seed, probes=0, text=prompt(seed), **changed)
    return server.run(**nodes)


def test_four_prompts_count_as_four_with_other_workflows_between(server):
    other = server.make("wan").name
    for seed in range(1, 5):
        shown = calibrate(server, seed)["snapshot"]["text"][0]
        assert shown.startswith(f"{seed} run"), shown
        server.sample(other)
    assert shown.endswith(
        "It is ready."
    )  # There is no warning, so the four prompts count as different.
    changed = "ProbeOffloading", {"model": ["loader", 0], "on": False}
    assert calibrate(server, 5, lora=changed)["snapshot"]["text"][0].startswith("1 run,")


def test_record_calls_keeps_its_latest_runs_with_other_workflows_between(server):
    name, other = server.make("flux").name, server.make("wan").name

    def measured(seed, runs=3):
        nodes = measuring(name, {"format": "w4a4", "effort": "fast"}, name, text=prompt(seed))
        nodes["caching"] = "ProbeCaching", {"model": ["loader", 0]}
        nodes["record"][1].update(model=["caching", 0], runs=runs)
        result = panel(server.run(**nodes))
        assert result["candidates"][1]["error"] == 0  # No patch has kept a cache between replays.
        server.sample(other)
        return result["calls"]

    assert [measured(seed) for seed in range(1, 5)] == [2, 4, 6, 6]
    assert measured(5, runs=2) == 2


def test_a_calibration_does_not_replace_one_with_more_runs(server):
    inputs = {"calibration": ["snapshot", 0], "filename": "kept", "overwrite": True}
    saving = {"amax": ("WeightpressSaveAmax", inputs)}
    folder = server.base / "output" / "weightpress"

    def runs():
        return {path.stem: wp.load_calibration(path).runs for path in folder.glob("kept*.s*")}

    for seed in (1, 2, 3):
        calibrate(server, seed, **saving)
    assert runs() == {"kept": 3}
    saving["lora"] = "ProbeOffloading", {"model": ["loader", 0], "on": False}
    for seed in (1, 2):
        assert "it holds 3 runs" in calibrate(server, seed, **saving)["amax"]["text"][0]
    assert runs() == {"kept": 3, "kept_00001": 2}


def test_a_replaced_file_is_sampled_and_is_the_one_that_was_asked_for_last(server):
    source = server.make("flux").name

    def save(format, filename="replaced"):
        step = "WeightpressQuantize", {"format": format, "effort": "fast"}
        outputs = server.run(**conversion(source, step, filename=filename, overwrite=True))
        return json.loads(outputs["save"]["weightpress"][0])["output"]

    exact = {format: server.sample(save(format, format))[0] for format in ("fp8", "w4a4")}
    assert not torch.equal(*exact.values())
    for format in ("fp8", "w4a4", "fp8"):
        assert torch.equal(server.sample(save(format))[0], exact[format]), format


@pytest.mark.parametrize("deleted", [False, True])
def test_a_loader_beside_the_save_node_gives_the_new_weights_in_the_next_run(server, deleted):
    source, name = server.make("flux").name, f"beside_{deleted}.safetensors"

    def saving(format):
        step = "WeightpressQuantize", {"format": format, "effort": "fast"}
        return conversion(source, step, filename=name, overwrite=not deleted)

    def sampled(dump):
        nodes = sampling(name, 1)
        del nodes["calibrate"], nodes["snapshot"]
        nodes["sampler"][1]["model"] = ["loader", 0]
        inputs = {"model": ["loader", 0], "latent": ["sampler", 0], "name": dump}
        return nodes | {"dump": ("ProbeDump", inputs)}

    server.run(**saving("fp8"))
    server.run(**sampled("old.safetensors"))
    if deleted:
        (server.models / name).unlink()
    server.run(**saving("w4a4"), **({} if deleted else sampled("old.safetensors")))
    server.run(**sampled("new.safetensors"))
    old, new = (read(server.base / "output" / f"{n}.safetensors")["latent"] for n in ("old", "new"))
    assert not torch.equal(old, new)


def test_an_unchanged_workflow_writes_one_file_across_a_restart(tmp_path):
    nodes = conversion("tiny_flux.safetensors", ("QuantizeFP8Scaled", {"format": "fp8"}))
    with serve("COMFYUI_ROOT", tmp_path / "first") as first:
        first.make("flux")
        assert not panel(first.run(**nodes), "save")["skipped"]
    with serve("COMFYUI_ROOT", tmp_path / "second") as second:
        shutil.copytree(first.models, second.models, dirs_exist_ok=True)
        assert panel(second.run(**nodes), "save")["skipped"]
    assert len(list(second.models.iterdir())) == 2
