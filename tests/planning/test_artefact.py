import pytest
import torch
from helpers import (
    E4M3,
    block_model,
    converted,
    declaration_of,
    noise,
    raw,
    read,
    write,
    write_json,
)

import weightpress as wp

AMAX = {
    "blocks.0.attn.weight_quantizer": 0.125,
    "blocks.0.attn.input_quantizer": [[3.0, 5000.0], [1, 2]],
    "blocks.1.attn.weight_quantizer": [0.01, 0.25],
    "blocks.1.attn.input_quantizer": 42,
    "blocks.1.mlp.input_quantizer": 1,
    "img_in.weight_quantizer": 0.5,
}


@pytest.fixture
def artefact(tmp_path):
    def artefact(values=AMAX):
        return write_json(tmp_path / "amax.json", {"metadata": {}, "amax_values": values})

    return artefact


@pytest.fixture
def config(tmp_path):
    def config(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding)
        return tmp_path / "config.yaml"

    return config


def formats(tensors):
    layers = [name[:-12] for name in tensors if name.endswith(".comfy_quant")]
    return {layer: declaration_of(tensors, layer)["format"] for layer in layers}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("", ""), ("model.diffusion_model.", ""), ("", "module."), ("net.", "dit.")],
)
def test_scales_come_from_the_artefact(tmp_path, artefact, ours, theirs):
    tensors = block_model(ours)
    source = wp.load(write(tmp_path / "m.safetensors", tensors))
    report = wp.save(wp.apply_amax(source, artefact({theirs + k: v for k, v in AMAX.items()})))
    result, layer, scale = read(report.output), f"{ours}blocks.0.attn", torch.tensor(0.125) / 448
    assert formats(result).keys() == {
        ours + n for n in ("blocks.0.attn", "blocks.1.attn", "img_in")
    }
    assert raw(result[f"{layer}.weight_scale"]) == raw(scale)
    assert raw(result[f"{layer}.weight"]) == raw(
        (tensors[f"{layer}.weight"].float() / scale).to(E4M3)
    )
    assert raw(result[f"{layer}.input_scale"]) == raw(torch.tensor(5000.0) / 448)
    assert declaration_of(result, layer) == {"format": "float8_e4m3fn"}
    assert declaration_of(result, f"{ours}img_in")["full_precision_matrix_mult"]
    assert "No dtype is set for 3 layers" in str(report) and "exceed" not in str(report)


def test_nvfp4_scales_and_the_detectors_layers(model, artefact, config):
    yaml = config('per_layer_dtype: {"*": float4_e2m1fn_x2}')
    result = converted(wp.apply_amax(wp.load(model), artefact(), yaml))
    assert formats(result)["blocks.1.attn"] == "nvfp4"
    assert raw(result["blocks.1.attn.weight_scale_2"]) == raw(torch.tensor(0.25) / 2688)
    assert raw(result["blocks.1.attn.input_scale"]) == raw(torch.tensor(42.0) / 2688)
    assert formats(result)["img_in"] == "float8_e4m3fn"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_patterns(model, artefact, config, encoding):
    yaml = """
disable_list: ["*_in", "attn", "ghost"]  # Matched from the start, so "attn" disables nothing.
per_layer_dtype:
  blocks.(0|7).attn: float8_e5m2
  blocks: NVFP4
  "*": fp8_e4m3fn
"""
    values = artefact(AMAX | {"ghost.weight_quantizer": 1})
    result = converted(wp.apply_amax(wp.load(model), values, config(yaml, encoding)))
    assert formats(result) == {"blocks.0.attn": "float8_e5m2", "blocks.1.attn": "nvfp4"}


def test_weights_beyond_the_amax_are_clipped_with_a_warning(model, artefact, run, tmp_path):
    values = artefact({"blocks.0.attn.weight_quantizer": 0.01})
    code, _, warnings = run("apply-amax", model, "--artefact", values)
    assert code == 0 and "exceed the artefact's amax" in warnings and "blocks.0.attn" in warnings
    weight = read(tmp_path / "model_a_fp8_scaled.safetensors")["blocks.0.attn.weight"]
    assert weight.float().abs().max() == 448


def test_zero_amax_is_measured_instead(model, artefact):
    values = {"blocks.0.attn.weight_quantizer": 0, "blocks.0.attn.input_quantizer": 0}
    report = wp.save(wp.apply_amax(wp.load(model), artefact(values)))
    assert report.error < 0.03 and "amax is 0" in str(report)
    assert "blocks.0.attn.input_scale" not in read(report.output)


def test_a_convolution_in_the_artefact_is_kept(tmp_path, artefact):
    source = write(tmp_path / "m.safetensors", block_model() | {"conv.weight": noise(8, 8, 3, 3)})
    result = converted(
        wp.apply_amax(wp.load(source), artefact(AMAX | {"conv.weight_quantizer": 1}))
    )
    assert raw(result["conv.weight"]) == raw(noise(8, 8, 3, 3))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"other.attn.weight_quantizer": 1}, "none of its layers"),
        (AMAX | {"blocks.2.attn.weight_quantizer": 1}, "lacks blocks.2.attn"),
        ({"blocks.0.attn.input_quantizer": 1}, "no 'amax_values'"),
        ([], "no 'amax_values'"),
        *(
            ({"img_in.weight_quantizer": bad}, "must be finite")
            for bad in (-1, float("nan"), float("inf"), 1e39, "x", [], {}, True, [1, [2]])
        ),
    ],
)
def test_bad_artefacts(model, artefact, refused, values, cause):
    error = refused("apply-amax", model, "--artefact", artefact(values))
    assert cause in error and "amax.json" in error


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("disable_list:\n- *img_in*", "in quotes"),
        ("disable_list: ['(']", "pattern '(' is not valid"),
        ("disable_list: [[a]]", "not text"),
        ("disabled: [a]", "neither disable_list nor"),
        ("per_layer_dtype: {a: int3}", "'int3' is unknown"),
        ("per_layer_dtype: {a: nvfp4, a: fp8}", "occurs twice"),
        ("- a", "not one mapping"),
    ],
)
def test_bad_configs(model, artefact, config, refused, yaml, cause):
    error = refused("apply-amax", model, "--artefact", artefact(), "--config", config(yaml))
    assert cause in error and "config.yaml" in error
