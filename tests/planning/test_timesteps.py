"""Layers that only the timestep drives: calibrating them with no recording, and pruning them."""

import json

import pytest
import torch
from headers import headers, write_header
from helpers import declaration_of, decoded, metadata_of, noise, read, relative_error, write
from timestep_models import H3, QWEN, h3_like, linear, modulation_input, qwen_like

import weightpress as wp
from weightpress.core.architectures.timesteps import timestep_embedder
from weightpress.core.calibration import timesteps

INNER, LAST = "transformer_blocks.1.txt_mod.1", "transformer_blocks.3.txt_mod.1"
UNSEEN = torch.rand(50, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "qwen.safetensors", qwen_like())


def saved(source, *format, dry_run=False, **options):
    plan = wp.quantize(wp.load(source), *format, target="any", **options)
    return wp.save(plan, overwrite=True, dry_run=dry_run)


def formats(report):
    return {t.name.removesuffix(".weight"): t.format.split()[-1].lower() for t in report.tensors}


def modulation_error(report, tensors):
    x = modulation_input(tensors, QWEN, 1000 * UNSEEN)
    return relative_error(linear(decoded(report.output), INNER, x), linear(tensors, INNER, x))


@pytest.mark.parametrize("format", ["w4a8", "nvfp4", "q4_k"])
def test_4_bits_have_less_error_than_uncalibrated_int8(source, format):
    report, tensors = saved(source, format), qwen_like()
    int8 = modulation_error(saved(source, "int8-convrot", effort="fast"), tensors)
    assert modulation_error(report, tensors) < int8
    assert formats(report)[INNER] == format
    assert formats(report)[LAST] in ("int8-convrot", "fp8", "q8_0")
    assert "The timestep alone drives" in str(report)


def test_the_inputs_of_such_a_layer_are_never_rounded_to_4_bits(source):
    nvfp4, w4a4 = (read(saved(source, format).output) for format in ("nvfp4", "w4a4"))
    assert declaration_of(nvfp4, INNER)["full_precision_matrix_mult"]
    assert declaration_of(w4a4, INNER)["linear_dtype"] == "int8"
    assert "full_precision_matrix_mult" not in declaration_of(
        nvfp4, "transformer_blocks.1.attn.to_q"
    )


@pytest.mark.parametrize("options", [{"for_loras": True}, {"effort": "fast"}])
@pytest.mark.parametrize("goal", [{"format": "w4a8"}, {"bits": 7.2}])
def test_loras_and_the_fast_effort_keep_modulation_at_8_bits(source, options, goal):
    assert formats(saved(source, dry_run=True, **goal))[INNER] == "w4a8"
    assert formats(saved(source, dry_run=True, **goal, **options))[INNER] == "int8-convrot"


def test_a_recipe_and_an_example_give_the_same_file(source, tmp_path):
    plan = wp.quantize(wp.load(source), "nvfp4", target="any")
    first = wp.save(plan, tmp_path / "first.safetensors").output
    wp.save_recipe(plan, recipe := tmp_path / "recipe.yaml")
    for again in ({"recipe": recipe}, {"like": first}):
        assert saved(source, **again).output.read_bytes() == first.read_bytes()


def test_a_lora_on_the_embedder_moves_the_curve(source, tmp_path):
    up, down = noise(512, 4, seed=1) * 5, noise(4, 256, seed=2) * 5
    lora = {f"{QWEN[1]}.lora_B.weight": up, f"{QWEN[1]}.lora_A.weight": down}
    merged = wp.apply_lora(wp.load(source), write(tmp_path / "lora.safetensors", lora))
    report = wp.save(wp.quantize(merged, "w4a8", target="any"), tmp_path / "merged.safetensors")
    tensors, plain = qwen_like(), saved(source, "w4a8")
    tensors[f"{QWEN[1]}.weight"] = tensors[f"{QWEN[1]}.weight"] + up.float() @ down.float()
    assert modulation_error(report, tensors) < 0.5 * modulation_error(plain, tensors)


def test_a_layers_origin_includes_the_embedder(source):
    plan = wp.quantize(opened := wp.load(source), "w4a8", target="any").plan()
    (embedder,) = opened.opened.weights[f"{QWEN[0]}.weight"].source_tensors
    assert embedder in plan.weights[f"{INNER}.weight"].source_tensors


def test_a_damaged_embedder_is_named(tmp_path):
    tensors = qwen_like()
    tensors[f"{QWEN[1]}.weight"][3, 3] = float("nan")
    with pytest.raises(wp.WeightpressError, match=r"linear_2\.weight.*NaN"):
        saved(write(tmp_path / "damaged.safetensors", tensors), "w4a8")


@pytest.mark.parametrize(
    ("name", "driven"),
    [
        ("Qwen-Image", 120), ("MiniMax H3", 51), ("Flux.1", 0), ("HunyuanVideo", 0),
        ("Hunyuan3D 2", 0), ("SD3.5", 0), ("HunyuanVideo1.5", 108), ("PixelDiT", 28),
    ],
)  # fmt: skip
def test_only_modulation_with_no_other_input_is_recognized(tmp_path, name, driven):
    path = write_header(tmp_path / "model.safetensors", headers()[name])
    embedder = timestep_embedder(wp.load(path).opened.weights)
    assert (len(embedder.driven) if embedder else 0) == driven


def test_real_sizes_are_planned_without_computing_the_curve(tmp_path, monkeypatch):
    monkeypatch.delattr(timesteps, "_linear")
    qwen = write_header(tmp_path / "qwen.safetensors", headers()["Qwen-Image"])
    assert wp.save(wp.quantize(wp.load(qwen), "w4a8"), dry_run=True).output_bytes <= 12.7e9
    h3 = write_header(tmp_path / "h3.safetensors", headers()["MiniMax H3"])
    report = wp.save(wp.convert(wp.load(h3), prune_modulation=True), dry_run=True)
    assert report.output_bytes < 0.65 * report.input_bytes and report.loader.verdict == "loads"


def pruned_modulation(tensors, layer):
    position = UNSEEN * (len(tensors["adaln_t_table"]) - 1)
    below, above = (tensors["adaln_t_table"][position.long() + step] for step in (0, 1))
    return linear(tensors, layer, torch.lerp(below, above, position.frac()[:, None]))


@pytest.mark.parametrize("command", [["convert"], ["quantize", "--base-dtype", "bf16"]])
def test_pruning_keeps_the_modulation_with_its_lora(run, tmp_path, command):
    tensors, layer = h3_like(), "blocks.1.adaln_proj.linear"
    config = {"transformer": {"time_embed_dim": 256, "norm_eps": 1e-6}}
    source = write(tmp_path / "h3.safetensors", tensors, {"config": json.dumps(config)})
    up, down = noise(2304, 4, seed=1) * 5, noise(4, 256, seed=2) * 5
    lora = {f"{layer}.lora_B.weight": up, f"{layer}.lora_A.weight": down}
    flags = "--lora", write(tmp_path / "lora.safetensors", lora), "--target", "any"
    run(*command, source, "--prune-modulation", *flags, "-o", out := tmp_path / "out.safetensors")
    tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] + up.float() @ down.float()
    expected, result = linear(tensors, layer, modulation_input(tensors, H3, UNSEEN)), read(out)
    assert relative_error(pruned_modulation(result, layer), expected) < 1e-4
    assert result[f"{layer}.weight"].shape == (2304, 16) and f"{H3[0]}.weight" not in result
    assert json.loads(metadata_of(out)["config"]) == {"transformer": {"norm_eps": 1e-6}}


def test_what_cannot_be_pruned_is_refused(source, tmp_path):
    with pytest.raises(wp.WeightpressError, match="not MiniMax H3"):
        wp.convert(wp.load(source), prune_modulation=True)
    tensors = h3_like()
    tensors[f"{H3[0]}.weight"] *= 1000
    tensors[f"{H3[1]}.bias"] *= 0
    jagged = wp.load(write(tmp_path / "jagged.safetensors", tensors))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("weightpress.core.planning.prune_modulation.RANK", 2)
        with pytest.raises(wp.WeightpressError, match="do not hold this embedder's output"):
            wp.save(wp.convert(jagged, prune_modulation=True, target="any"))
