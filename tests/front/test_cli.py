import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import block_model, noise, read, relative_error, write

import weightpress as wp
from weightpress.core.base.sizes import parse_size


def test_there_and_back(model, tmp_path, run):
    code, summary, warnings = run("quantize", model, "--keep", "mlp", "--backend", "numba")
    assert (code, warnings) == (0, "")
    for part in ("kB ->", "backend numba", "2.6", "worst", "matches 'mlp'", "outside the repeated"):
        assert part in summary
    assert run("dequantize", tmp_path / "model_a_fp8_scaled.safetensors", "--quiet") == (0, "", "")
    back, source = read(tmp_path / "model_a_fp8_scaled_bf16.safetensors"), read(model)
    assert {n: (t.dtype, t.shape) for n, t in back.items()} == {
        n: (t.dtype, t.shape) for n, t in source.items()
    }
    assert (
        0.02 < relative_error(back["blocks.0.attn.weight"], source["blocks.0.attn.weight"]) < 0.03
    )


def test_report_file(model, tmp_path, run, refused):
    assert run("quantize", model, "--report", tmp_path / "r.json")[0] == 0
    report = json.loads((tmp_path / "r.json").read_text())
    result, name = read(tmp_path / report["output"]), report["worst"]["name"]
    error = relative_error(result[name].float() * result[f"{name}_scale"], read(model)[name])
    assert report["worst"]["error"] == pytest.approx(error, rel=1e-4)
    assert len(report["tensors"]) == 6 and tmp_path.name not in json.dumps(report)
    flags = ["-o", tmp_path / "b.safetensors", "--report"]
    assert "exists already" in refused("quantize", model, *flags, tmp_path / "r.json")
    assert "cannot be written" in refused("quantize", model, *flags, model / "r.json")


def test_inspect(model, run):
    output = wp.save(wp.quantize(wp.load(model))).output
    facts = json.loads(run("inspect", output, "--json")[1])
    assert facts["conventions"] == ["comfy"] and facts["problems"] == []
    assert facts["formats"]["fp8"]["bytes"] == 2 * 256 * 256 + 272 * 320 + 3 * 4
    assert facts["parameters"] == sum(tensor.numel() for tensor in read(model).values())


def test_compare(tmp_path, run):
    odd = {
        "mask": torch.tensor([0, -torch.inf]),
        "empty": torch.zeros(0, 3),
        "same": torch.arange(3),
    }
    a = (
        block_model()
        | odd
        | {"ids": torch.arange(3), "shape": noise(2), "nan": noise(2), "a": noise(1)}
    )
    b = a | {"ids": torch.arange(1, 4), "shape": noise(3), "nan": noise(2) * torch.nan}
    b["b"] = b.pop("a")
    b["img_in.weight"] = a["img_in.weight"].float() * 1.25
    paths = (
        write(tmp_path / "a.sft", a),
        write(tmp_path / "b.sft", {f"net.{k}": v for k, v in b.items()}),
    )
    result = json.loads(run("compare", *paths, "--json")[1])
    errors = {tensor["name"]: tensor["error"] for tensor in result["tensors"] if tensor["error"]}
    assert errors == {"img_in.weight": pytest.approx(0.25)}
    assert sorted(result["mismatched"]) == ["ids", "nan", "shape"]
    assert (result["only_in_a"], result["only_in_b"]) == (["a"], ["net.b"])
    assert "25.00%  img_in.weight" in run("compare", *paths)[1]


def test_names_cannot_steer_the_terminal(tmp_path, run):
    evil = "\x1b[2J\r\x9b\u202e{keep}"
    tensors = {f"blocks.0.{evil}.weight": noise(256, 256), evil: noise(1)}
    path = write(tmp_path / "m.safetensors", tensors, {evil: evil})
    output = tmp_path / "m_fp8_scaled.safetensors"
    for command in (
        ["quantize", path],
        ["quantize", path, "--keep", "x" + evil],
        ["inspect", path],
        ["compare", path, output],
    ):
        printed = "".join(run(*command)[1:])
        assert r"\x1b[2J\r\x9b\u202e{keep}" in printed and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "arguments",
    ["", "quantize", "quantize a --format fp3", "quantize a --shard-size big", "apply-amax a"],
)
def test_bad_usage(run, arguments):
    code, _, error = run(*arguments.split())
    assert code == 2 and "usage:" in error


def test_sizes():
    assert [parse_size(size) for size in ("5GB", "1.5 GiB", "2m", 7)] == [5e9, 3 * 2**29, 2e6, 7]


def test_progress_bar_on_a_terminal(model, run, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda stream: True, raising=False)
    assert "B/s" in run("quantize", model)[2]


def test_demo_runs_from_a_folder_of_any_name_without_torch(tmp_path):
    pack = tmp_path / "weight press.v1"
    ignored = shutil.ignore_patterns(".*", "tests", "build")
    shutil.copytree(Path(wp.__file__).parent, pack, ignore=ignored)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, pack, "demo", "-o", tmp_path / "demo"]
    summary = subprocess.check_output(command, env=environment, text=True)
    assert "backend numba" in summary and "22 tensors to fp8" in summary
    assert "Loads in" in summary
    result = read(tmp_path / "demo" / "demo_fp8_scaled.safetensors")
    assert result["single_blocks.0.linear1.weight"].dtype == torch.float8_e4m3fn
