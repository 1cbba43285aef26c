"""Inspecting a whole folder of models."""

import json
import shutil
from contextlib import suppress

import pytest
import torch
from faulty_files import undeclared
from helpers import block_model, noise, write, write_json

import weightpress as wp
from weightpress.cli.demo import write_demo_model
from weightpress.core.disk.reader import Reader


@pytest.fixture
def models(tmp_path):
    root = tmp_path / "models"
    flux = root / "diffusion_models/flux.safetensors"
    flux.parent.mkdir(parents=True)
    write_demo_model(flux)
    write(root / "checkpoints/noise.safetensors", *undeclared(block_model(), "blocks.0.attn"))
    shutil.copy(flux, root / "diffusion_models/flux_again.safetensors")
    (root / "checkpoints/cut.safetensors").write_bytes(flux.read_bytes()[:100_000])
    lora = {"a.lora_up.weight": noise(8, 4), "a.lora_down.weight": noise(4, 8)}
    write(root / "loras/style/\N{SNOWMAN}.safetensors", lora)
    wp.save(wp.load(flux), root / "sharded", shard_size="20MB")
    (root / "loras/readme.txt").write_text("This is no model.")
    return root


def listed(run, *arguments):
    code, out, _ = run("inspect", *arguments, "--json")
    document = json.loads(out)
    return (
        code,
        document,
        {one["path"].replace("\\", "/").split("/")[-1]: one for one in document["files"]},
    )


def test_each_model_is_listed_with_its_problems_and_savings(run, models):
    before = {path: path.stat().st_mtime_ns for path in models.rglob("*")}
    code, document, files = listed(run, models)
    assert (code, document["kind"], len(files)) == (0, "listing", 6)
    assert files["cut.safetensors"]["problems"][0]["kind"] == "unreadable"
    assert "convert" in files["noise.safetensors"]["problems"][0]["command"]
    flux, again = files["flux.safetensors"], files["flux_again.safetensors"]
    assert flux.keys() >= wp.inspect(flux["path"]).to_dict().keys()
    assert document["copies"] == [[flux["path"], again["path"]]]
    assert (again["copy_of"], again["savings"][0]["bytes"]) == (flux["path"], flux["bytes"])
    quantized = wp.save(wp.quantize(wp.load(flux["path"]), "int8"), dry_run=True)
    saved = flux["bytes"] - quantized.output_bytes
    assert flux["savings"][0]["bytes"] == pytest.approx(saved, rel=0.01)
    text = run("inspect", models)[1]
    assert all(words in text for words in ("LoRA, bf16", "Repair: weightpress", "a copy of"))
    assert {path: path.stat().st_mtime_ns for path in models.rglob("*")} == before


def test_one_other_byte_is_no_copy_and_only_likely_copies_are_read(run, models, monkeypatch):
    again = models / "diffusion_models/flux_again.safetensors"
    data = bytearray(again.read_bytes())
    data[len(data) // 31] ^= 1
    again.write_bytes(data)
    assert listed(run, models)[1]["copies"] == []
    data[-2] ^= 1
    again.write_bytes(data)
    sizes, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *given: sizes.append(given[3]) or read(*given))
    assert listed(run, models)[1]["copies"] == [] and 0 < sum(sizes) < len(data) / 10


def test_links_neither_trap_it_nor_count_as_copies(run, models):
    expected = listed(run, models)[1]
    with suppress(OSError):
        (models / "loras/style/up").symlink_to(models, target_is_directory=True)
    if not (models / "loras/style/up").is_symlink():  # Wine makes none, and raises no error.
        pytest.skip("this account may not make links")
    (models / "a_link").symlink_to(models / "loras", target_is_directory=True)
    (models / "loras/self").symlink_to(models / "loras/self")
    (models / "loras/hard.safetensors").hardlink_to(models / "diffusion_models/flux.safetensors")
    assert listed(run, models)[1] == expected
    (models / "loras/gone.safetensors").symlink_to(models / "nothing")
    assert listed(run, models)[2]["gone.safetensors"]["problems"]


def test_several_files_give_one_listing(run, models):
    paths = models / "diffusion_models/flux.safetensors", models / "missing.safetensors"
    code, document, files = listed(run, *paths)
    assert code == 0 and "no such file" in files["missing.safetensors"]["problems"][0]["message"]
    assert wp.inspect(paths).to_dict() == document


def test_a_models_own_folder_is_still_one_model(models, tmp_path):
    write(tmp_path / "own/model.safetensors", block_model())
    write(tmp_path / "own/original/other.safetensors", block_model())
    write_json(tmp_path / "own/config.json", {})
    assert all("tensors" in wp.inspect(p).to_dict() for p in (tmp_path / "own", models / "sharded"))


def test_check_reads_the_values(run, model):
    assert run("inspect", model, "--check")[0] == 0
    damaged = write(
        model.with_name("nan.safetensors"), block_model() | {"x": torch.tensor([torch.nan])}
    )
    assert run("inspect", damaged)[0] == 0 and run("inspect", damaged, "--check")[0] == 1
    code, _, files = listed(run, model.parent, "--check")
    kinds = {name: [problem["kind"] for problem in one["problems"]] for name, one in files.items()}
    assert (code, kinds) == (1, {model.name: [], damaged.name: ["not_finite"]})
