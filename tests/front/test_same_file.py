"""A plan is made for its destination, so every front end gives the same file for one request."""

from pathlib import Path

import pytest
from helpers import block_model, noise, read, write, write_json
from stub_host import StubHost

import weightpress as wp
from weightpress.core.planning import budget

BLOCK = "single_transformer_blocks.0"
DIFFUSERS = [f"{BLOCK}.attn.to_{letter}" for letter in "qkv"]
DIFFUSERS += [f"{BLOCK}.proj_mlp", f"{BLOCK}.proj_out", "x_embedder"]
CONVENTIONS = ["comfy", "legacy", "deepseek", "sidecar"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    return StubHost(tmp_path, monkeypatch)


@pytest.fixture
def source(host):
    tensors = {f"{name}.weight": noise(256, 256, seed=n) for n, name in enumerate(DIFFUSERS)}
    return write(host.models / "diffusion_models" / "m.safetensors", tensors)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def as_flags(options):
    return [
        word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)
    ]


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("shards", [{}, {"shard_size": "300kB"}], ids=["whole", "shards"])
@pytest.mark.parametrize(
    "asked",
    [{}, {"size": "680kB"}, {"preset": "all", "base_dtype": "fp16", "keep": "proj_out"}],
    ids=["plain", "size", "preset"],
)
def test_command_line_python_and_nodes_agree(host, source, run, convention, shards, asked):
    name = "x.safetensors" if convention in ("comfy", "legacy") else "x"
    by_command, by_python, by_nodes = (source.parent / word for word in ("cli", "python", "nodes"))
    saving = {"convention": convention, **shards}
    assert run("quantize", source, "-o", by_command / name, *as_flags(asked | saving))[0] == 0
    wp.save(wp.quantize(wp.load(source), **asked), by_python / name, **saving)
    inputs = {"checkpoint": host.load(source), "format": "auto", **asked}
    plan = host.run("WeightpressQuantize", **inputs).outputs[0]
    host.run("SaveSafetensors", checkpoint=plan, filename="nodes/x", **saving)
    files = contents(by_command)
    assert files == contents(by_python) == contents(by_nodes)
    assert not asked.get("size") or 400_000 < sum(map(len, files.values())) <= 680_000


def test_another_tools_convention_keeps_the_diffusers_names(source):
    folder = wp.save(wp.quantize(wp.load(source)), convention="deepseek").output
    assert f"{BLOCK}.attn.to_q.weight_scale_inv" in read(folder / "model.safetensors")
    assert "single_blocks.0.linear1.weight" in read(wp.save(wp.quantize(wp.load(source))).output)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("shard_size", [None, "150kB"])
def test_the_smallest_size_that_is_accepted_is_kept_to(model, tmp_path, convention, shard_size):
    def saved(size):
        path, plan = tmp_path / "out" / "x", wp.quantize(wp.load(model), size=size)
        return wp.save(plan, path, convention=convention, shard_size=shard_size, overwrite=True)

    with pytest.raises(wp.WeightpressError, match="the smallest file") as refusal:
        saved(1000)
    least = int(str(refusal.value).split("(")[-1].split()[0].replace(",", ""))
    for size in (least, least + 70_000):
        assert size - 90_000 < sum(file.stat().st_size for file in saved(size).files) <= size


def test_showing_a_plan_and_saving_it_reads_the_sample_once(model, monkeypatch):
    calls, measure = [], budget.measure_costs
    monkeypatch.setattr(budget, "measure_costs", lambda *given: calls.append(1) or measure(*given))
    plan = wp.quantize(wp.load(model), bits=6)
    assert not calls
    assert wp.save(plan, dry_run=True).output_bytes == wp.save(plan).output_bytes
    assert len(calls) == 1


def test_a_wrong_pattern_is_an_error_at_once(model):
    with pytest.raises(wp.WeightpressError, match="matches no tensor"):
        wp.quantize(wp.load(model), keep="nothing")


def test_a_file_is_named_for_what_it_holds(model, tmp_path):
    def name_of(checkpoint):
        report = wp.save(checkpoint, dry_run=True)
        return Path(report.output).stem.split("_", 2)[2], str(report)

    source, layers = wp.load(model), [n for n, t in block_model().items() if t.ndim == 2][1:]
    changes = {name.replace(".weight", ".diff"): block_model()[name] for name in layers}
    whole = write(tmp_path / "whole.safetensors", changes)
    part = write(tmp_path / "part.safetensors", dict([changes.popitem()]))
    name, text = name_of(wp.apply_lora(wp.quantize(source), whole))
    assert name == "lora_bf16" and "had to be decoded" in text
    assert name_of(wp.apply_lora(wp.quantize(source), part))[0] == "lora_mixed"
    recipe = write_json(tmp_path / "r.json", {"layers": dict.fromkeys(layers, "fp8")})
    name, text = name_of(wp.quantize(source, "nvfp4", recipe=recipe))
    assert name == "fp8_scaled" and "No layer is nvfp4" in text
    odd = wp.load(write(tmp_path / "odd_one.sft", {"blocks.0.fc.weight": noise(256, 264)}))
    assert name_of(wp.quantize(odd, "nvfp4"))[0] == "fp8_scaled"
    assert name_of(wp.quantize(source, "w4a8"))[0] == "w4a8"
