"""What happens when a ComfyUI cannot be asked. The host tests cover one that can."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import noise, write

import weightpress as wp


def fake_comfyui(folder, sd=""):
    """It imports, but has none of the internals that the check needs."""
    (folder / "comfy").mkdir(parents=True)
    (folder / "comfy" / "cli_args.py").write_text("class args: pass")
    (folder / "comfy" / "sd.py").write_text(sd)
    return folder


@pytest.mark.parametrize("command", ["quantize", "inspect"])
def test_a_folder_that_is_no_comfyui(model, tmp_path, refused, command):
    assert "is not a ComfyUI" in refused(command, model, "--comfyui", tmp_path)
    assert "No ComfyUI is named" in refused(command, model, "--comfyui-python", sys.executable)
    assert "not a release" in refused(command, model, "--comfyui-release", "newest")


def test_a_comfyui_that_does_not_import(model, tmp_path_factory, refused, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    folder = fake_comfyui(tmp_path_factory.mktemp("host"), "print('hello'); import lacking_thing")
    error = refused("quantize", model, "--comfyui", folder)
    assert "No module named 'lacking_thing'" in error and "--comfyui-python" in error
    error = refused("quantize", model, "--comfyui", folder, "--comfyui-python", folder / "python")
    assert "no such program" in error


def test_a_check_that_fails_does_not_block_the_conversion(model, tmp_path, run):
    folder, report = fake_comfyui(tmp_path / "host"), tmp_path / "report.json"
    code, _, warnings = run("quantize", model, "--comfyui", folder, "--report", report)
    assert code == 0 and "could not be asked" in warnings
    assert json.loads(report.read_text())["loader"]["checked_by"] is None
    by_table = wp.save(wp.quantize(wp.load(model)), tmp_path / "table.safetensors").output
    assert by_table.read_bytes() == (tmp_path / "model_a_fp8_scaled.safetensors").read_bytes()
    assert "could not be asked" in str(wp.inspect(model, comfyui=folder))


def test_a_surrounding_comfyui_that_does_not_import_is_only_a_warning(model, tmp_path):
    pack = fake_comfyui(tmp_path / "host", "import lacking_thing") / "custom_nodes" / "weightpress"
    ignored = shutil.ignore_patterns(".*", "tests", "build", "docs")
    shutil.copytree(Path(__file__).parents[2], pack, ignore=ignored)
    command = [sys.executable, pack, "quantize", model, "--dry-run"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "could not be asked" in result.stderr and "lacking_thing" in result.stderr


@pytest.mark.parametrize(
    ("release", "bits", "formats"),
    [
        (None, 5.6, {"w4a4", "w4a8", "int8-convrot"}),
        ("0.45", 6.0, {"w4a8", "w5a8", "w6a8"}),
        ("0.45", 3.8, {"w3a8", "w4a4", "w4a8"}),
        ("v0.20.1", 5.6, {"nvfp4", "fp8"}),
    ],
)
def test_a_budget_uses_the_formats_that_the_release_loads(tmp_path, release, bits, formats):
    tensors = {f"blocks.{n}.fc.weight": noise(256, 512, seed=n) for n in range(7)}
    source = wp.load(write(tmp_path / "m.safetensors", tensors))
    report = wp.save(wp.quantize(source, bits=bits), comfyui_release=release, dry_run=True)
    used = {tensor.format for tensor in report.tensors}
    assert len(used) > 1 and used <= formats


PROBE_THAT_FAILS_ONCE = """
import os, sys, types

class Probe:
    def abilities(self):
        return {"release": "9.9", "formats": [], "row_scaled_banks": False}

    def load(self, header, route):
        return dict(probe_failed=False, scaled=header["tensors"], unused=[])

    def identify(self, header, folder):
        if "bad.0.fc.weight" in header["tensors"]:
            %s

sys.modules["probe.asking"] = types.SimpleNamespace(Probe=Probe)
"""


@pytest.mark.parametrize(
    "failure", ["raise ValueError", "os._exit(1)", "return dict(probe_failed=True, error='meta')"]
)
def test_a_failed_check_in_a_batch_is_only_that_model_s(tmp_path, run, failure):
    folder = fake_comfyui(tmp_path / "host", PROBE_THAT_FAILS_ONCE % failure)
    models = [
        write(tmp_path / f"{name}.safetensors", {f"{name}.0.fc.weight": noise(256, 256)})
        for name in ("bad", "good")
    ]
    code, _, warnings = run("quantize", *models, "--comfyui", folder, "--preset", "all")
    assert code == 0 and warnings.count("could not be asked") == 1
    assert warnings.count("Your ComfyUI 9.9 cannot open this model") == 1
