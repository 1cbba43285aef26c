"""Nothing that the user asks for is dropped in silence, and long lists take linear time."""

import json
import sys

import pytest
import torch
from helpers import FIXTURES, block_model, converted, noise, read, write, write_json

import weightpress as wp

PEFT = FIXTURES / "peft"


@pytest.fixture
def moe(tmp_path):
    more = {f"{name}.weight": noise(256, 256) for name in ("blocks.0.moe.gate", "embed_tokens")}
    more["odd.weight"] = noise(258, 256)
    return write(tmp_path / "moe.safetensors", block_model() | more)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("*.gate", "router"),
        ("embed_tokens", "table"),
        ("blocks.0.norm.weight", "not the weight"),
        ("odd", "multiple of 4"),
    ],
)
def test_a_recipe_entry_that_cannot_be_carried_out(moe, tmp_path, refused, entry, reason):
    recipe = write_json(tmp_path / "r.json", {"layers": {entry: "int8"}})
    error = refused("quantize", moe, "--recipe", recipe)
    assert f"'{entry}' cannot be carried out" in error and reason in error.split("carried out")[1]


def test_what_a_recipe_does_in_part_is_a_warning(moe, tmp_path, run):
    layers = {"blocks.0.": "int8", "0.attn": "nvfp4", "embed_tokens.weight": "int8"}
    recipe = write_json(tmp_path / "r.json", {"layers": layers})
    code, _, warnings = run("quantize", moe, "--recipe", recipe, "-o", tmp_path / "o.safetensors")
    assert code == 0 and read(tmp_path / "o.safetensors")["embed_tokens.weight"].dtype == torch.int8
    assert "asks for it: blocks.0.moe.gate.weight" in warnings
    assert "'0.attn' changes nothing" in warnings


def test_fp8_matmul_without_fp8_is_a_warning(model, run):
    assert "changes nothing" in run("quantize", model, "--format", "int8", "--fp8-matmul")[2]


def test_a_size_without_a_unit(model, refused, run):
    assert "a unit" in refused("quantize", model, "--size", "12")
    assert "a unit" in run("convert", model, "--shard-size", "5", "--dry-run")[2]
    assert run("quantize", model, "--size", "400000", "--dry-run")[0] == 0


@pytest.mark.parametrize("kind", ["lora", "rslora_patterns", "conv1d", "loha", "lokr"])
@pytest.mark.parametrize("given", ["adapter", "adapter/adapter_model.safetensors"])
def test_a_peft_adapter_gives_pefts_own_result(kind, given):
    ours = converted(wp.apply_lora(wp.load(PEFT / kind / "base.sft"), PEFT / kind / given))
    torch.testing.assert_close(ours, read(PEFT / kind / "merged.sft"), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("option", [{"init_lora_weights": "pissa"}, {"arrow_config": {"k": 1}}])
def test_a_peft_option_that_changes_the_result_is_refused(tmp_path, refused, option):
    adapter = PEFT / "lora" / "adapter"
    write(tmp_path / "adapter_model.safetensors", read(adapter / "adapter_model.safetensors"))
    config = json.loads((adapter / "adapter_config.json").read_text())
    write_json(tmp_path / "adapter_config.json", config | option)
    flags = "--lora", tmp_path, "-o", tmp_path / "out" / "o.safetensors"
    assert f"'{next(iter(option))}" in refused("convert", PEFT / "lora" / "base.sft", *flags)


def test_our_artefact_lists_only_the_layers_of_the_rule(tmp_path, run):
    layers = {"img_in": torch.nn.Linear(256, 256), "blocks": torch.nn.Sequential()}
    layers["blocks"].append(torch.nn.Linear(256, 256))
    module = torch.nn.Sequential()
    for name, layer in layers.items():
        module.add_module(name, layer)
    recorder = wp.Recorder(module, probes=0)
    with recorder.recording():
        module(noise(8, 256).float())
    recorder.snapshot().save(artefact := tmp_path / "a.json")
    amax = json.loads(artefact.read_text())["amax_values"]
    assert list(amax) == ["blocks.0.weight_quantizer", "blocks.0.input_quantizer"]
    model = write(tmp_path / "m.safetensors", module.state_dict())
    assert "would keep" not in run("apply-amax", model, "--artefact", artefact)[2]
    write_json(artefact, {"amax_values": amax | {"img_in.weight_quantizer": 1}})
    warnings = run("apply-amax", model, "--artefact", artefact, "--overwrite")[2]
    assert "1 layer that weightpress would keep" in warnings and "img_in" in warnings


def calls_made(action):
    """How many functions are called, which unlike the time is the same on a busy machine."""
    count = 0

    def tick(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(tick)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("kind", ["recipe", "keep", "amax"])
def test_one_pattern_a_layer_takes_linear_time(tmp_path, kind):
    def work(count):
        layers = [f"blocks.{number}.attn" for number in range(count)]
        tensors = {f"{name}.weight": noise(4, 4) for name in (*layers, "last")}
        source = wp.load(write(tmp_path / f"{count}.safetensors", tensors))
        amax = {"amax_values": {f"{name}.weight_quantizer": 1 for name in layers}}
        artefact = write_json(tmp_path / "a.json", amax)
        key = "layers" if kind == "recipe" else "per_layer_dtype"
        config = write_json(tmp_path / "c.json", {key: dict.fromkeys(layers, "fp8")})
        actions = {
            "recipe": lambda: wp.quantize(source, recipe=config),
            "keep": lambda: wp.quantize(source, preset="all", keep=layers),
            "amax": lambda: wp.apply_amax(source, artefact, config),
        }
        return calls_made(actions[kind])

    work(10)
    assert work(1500) < 13 * work(150)
