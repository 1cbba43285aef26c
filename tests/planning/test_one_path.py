"""Every front end goes through one job path, and every size shown is that of a real plan."""

import pytest
import yaml
from helpers import block_model, write
from stub_host import StubHost

import weightpress as wp
from weightpress.core import job
from weightpress.core.base.sizes import format_size
from weightpress.core.loaders.comfyui import ComfyUI


@pytest.fixture
def calls(monkeypatch):
    """The names of the costly steps, each time that one runs."""
    made = []

    def count(owner, name):
        sound = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: made.append(name) or sound(*given))

    for owner, name in (ComfyUI, "profile"), (job, "lay_out"), (job, "stage"):
        count(owner, name)
    return made


@pytest.mark.parametrize("front", ["python", "command line", "node"])
@pytest.mark.parametrize("format", ["fp8", "q4_k_m", "w4a8"])
def test_a_save_detects_its_model_once_and_lays_out_once(
    tmp_path, monkeypatch, run, calls, front, format
):
    host = StubHost(tmp_path, monkeypatch)
    source = write(host.models / "diffusion_models" / "m.safetensors", block_model())
    plan = wp.quantize(wp.quantize(wp.load(source), "int8"), format)
    if front == "python":
        wp.save(plan)
    elif front == "node":
        host.run("SaveSafetensors", checkpoint=plan)
    else:
        assert run("quantize", source, "--format", format)[0] == 0
    assert calls == ["profile", "lay_out", "stage"]


def test_the_choices_are_the_sizes_of_the_files(tmp_path, monkeypatch):
    host = StubHost(tmp_path, monkeypatch)
    source = write(host.models / "diffusion_models" / "m.safetensors", block_model())
    inputs = {"checkpoint": host.load(source), "keep": "blocks.1"}
    lines = host.run("WeightpressQuantize", **inputs).outputs[1].splitlines()
    for choice in wp.inspect(source).to_dict()["choices"]:
        format = choice["format"]
        assert (
            choice["bytes"] == wp.save(wp.quantize(wp.load(source), format)).output.stat().st_size
        )
        if choice["oldest_comfyui"] == "after 0.33":  # The node lists only what its host loads.
            continue
        kept = wp.save(wp.quantize(wp.load(source), format, keep="blocks.1"), overwrite=True)
        (line,) = (line for line in lines if line.split()[0] == format)
        assert format_size(kept.output.stat().st_size) in line


def test_a_recipe_has_the_formats_that_were_saved(model, tmp_path):
    plan, recipe = wp.quantize(wp.load(model), bits=7.5), tmp_path / "r.yaml"

    def formats_in_recipe(**keywords):
        wp.save_recipe(plan, recipe, **keywords)
        return set(yaml.safe_load(recipe.read_text())["layers"].values())

    for_today = formats_in_recipe()
    report = wp.save(plan, comfyui_release="0.45")
    saved = {tensor.format for tensor in report.tensors if tensor.converted}
    assert formats_in_recipe() == saved != for_today
    assert formats_in_recipe(comfyui_release="0.33") == for_today
