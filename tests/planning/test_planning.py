"""Families, like, recipes, and help with the choice."""

import json
import re

import pytest
import torch
from helpers import (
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


def plan_of(checkpoint):
    tensors = wp.save(checkpoint, dry_run=True).tensors
    return {t.name.removesuffix(".weight"): t.format for t in tensors if t.converted}


def model_of(tmp_path, layers, name="m"):
    layer = noise(256, 256)
    return wp.load(write(tmp_path / f"{name}.safetensors", {f"{n}.weight": layer for n in layers}))


@pytest.mark.parametrize(
    ("family", "tell", "kept", "quantized"),
    [
        (
            "Qwen-Image",
            "txt_norm",
            "transformer_blocks.0.img_mod.1",
            "transformer_blocks.10.img_mod.1",
        ),
        (
            "Z-Image",
            "cap_embedder.1",
            "noise_refiner.0.feed_forward.w1",
            "layers.0.feed_forward.w1",
        ),
        ("Z-Image", "cap_embedder.1", "layers.0.adaLN_modulation.0", "layers.0.attention.qkv"),
        (
            "Chroma",
            "distilled_guidance_layer.in_proj",
            "distilled_guidance_layer.layers.0.in_layer",
            "single_blocks.0.linear1",
        ),
        ("Cosmos", "blocks.0.mlp.layer1", "blocks.0.adaln_modulation_mlp.1", "blocks.0.mlp.layer2"),
        ("Wan", "head.modulation", "img_emb.proj.1.fc", "blocks.0.multi_head"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_family_rules(tmp_path, family, tell, kept, quantized, prefix):
    planned = wp.quantize(model_of(tmp_path, [prefix + name for name in (tell, kept, quantized)]))
    assert prefix + quantized in plan_of(planned) and prefix + kept not in plan_of(planned)
    assert wp.save(planned, dry_run=True).architecture.startswith(family)


def test_an_unknown_model_is_said_to_be(model, run):
    assert "architecture is unknown" in run("quantize", model, "--dry-run")[1]


def test_below_8_bits_the_sensitive_layers_get_8(tmp_path):
    parts = ("attn.qkv", "attn.proj", "mlp.2", "modulation.lin")
    plan = plan_of(
        wp.quantize(
            model_of(tmp_path, [f"blocks.{n}.{p}" for n in range(16) for p in parts]), "w4a8"
        )
    )
    narrow = {f"blocks.{n}.attn.qkv" for n in range(1, 15)}
    narrow |= {f"blocks.{n}.{part}" for n in range(2, 14) for part in parts[1:3]}
    assert {name for name, format in plan.items() if format == "w4a8"} == narrow
    assert {plan[name] for name in plan.keys() - narrow} == {"int8-convrot"}


def test_all_in_one_file_changes_only_the_models_layers(tmp_path):
    others = (
        "vae.decoder.up.0.q vocoder.blocks.0.fc text_encoders.t5xxl.transformer.encoder.block.0.k"
    )
    others += (
        " conditioner.embedders.0.transformer.text_model.encoder.layers.0.mlp.fc1 audio.blocks.0.fc"
    )
    tensors = {f"{name}.weight": noise(256, 256) for name in others.split()}
    tensors |= {"model.diffusion_model.input_blocks.1.0.in_layers.2.weight": noise(256, 256, 3, 3)}
    tensors |= {f"model.diffusion_model.out.{n}.bias": noise(4) for n in range(4)}
    tensors |= {"v_pred": torch.zeros(0), "spiece_model": torch.arange(200, dtype=torch.uint8)}
    layer = "model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn1.to_q"
    path = write(tmp_path / "m.safetensors", tensors | {f"{layer}.weight": noise(256, 256)})
    result = converted(wp.quantize(wp.load(path), "w4a4"))
    assert all(raw(result[name]) == raw(tensor) for name, tensor in tensors.items())
    assert declaration_of(result, layer)["format"] == "convrot_w4a4"


MIXED = {"blocks.0.attn": "nvfp4", "blocks.1.mlp": "int8-convrot", "img_in": "fp8"}


@pytest.fixture
def official(tmp_path):
    source = wp.load(write(tmp_path / "base.safetensors", block_model("model.diffusion_model.")))
    recipe = write_json(tmp_path / "mixed.json", {"format": "keep", "layers": MIXED})
    return wp.save(wp.quantize(source, recipe=recipe), tmp_path / "official.safetensors").output


def test_like_across_prefixes(model, official):
    assert plan_of(wp.quantize(wp.load(model), like=official)) == MIXED
    assert plan_of(wp.quantize(wp.load(model), "int8", like=wp.load(official))) == dict.fromkeys(
        MIXED, "int8"
    )
    assert "img_in" not in plan_of(wp.quantize(wp.load(model), like=official, keep="img_in"))


@pytest.mark.parametrize("convention", ["legacy", "deepseek", "sidecar"])
def test_like_across_conventions(model, convention):
    example = wp.save(wp.quantize(wp.load(model), keep="1.attn"), convention=convention).output
    assert plan_of(wp.quantize(wp.load(model), like=example)) == {
        "blocks.0.attn": "fp8",
        "blocks.1.mlp": "fp8",
    }


def test_like_offers_and_takes_input_scales(model, tmp_path, run):
    amax = {"blocks.0.attn.weight_quantizer": 1, "blocks.0.attn.input_quantizer": 896}
    example = wp.save(
        wp.apply_amax(wp.load(model), write_json(tmp_path / "a.json", {"amax_values": amax}))
    )
    command = ["quantize", model, "--like", example.output, "--overwrite", "-o", tmp_path / "o.sft"]
    assert "--like-input-scales" in run(*command)[1]
    assert "blocks.0.attn.input_scale" not in read(tmp_path / "o.sft")
    assert run(*command, "--like-input-scales")[0] == 0
    assert read(tmp_path / "o.sft")["blocks.0.attn.input_scale"] == 2
    assert declaration_of(read(tmp_path / "o.sft"), "blocks.0.attn") == {"format": "float8_e4m3fn"}


def test_bad_likes(model, official, tmp_path, refused):
    other = write(tmp_path / "other.safetensors", {name: noise(512, 256) for name in block_model()})
    assert "another architecture or size" in refused("quantize", other, "--like", official)
    assert "no quantized layer" in refused("quantize", model, "--like", other)
    assert "--like" in refused("quantize", model, "--like-input-scales")


def test_recipe(model, tmp_path):
    recipe = tmp_path / "r.yaml"
    recipe.write_text(
        'format: W4A4\nlayers:\n  mlp: keep\n  "*_in": int8\n  1.attn: mxfp8\n  .1.: fp8\n'
    )
    expected = {"img_in": "int8", "blocks.0.attn": "w4a4", "blocks.1.attn": "mxfp8"}
    assert plan_of(wp.quantize(wp.load(model), recipe=recipe)) == expected


@pytest.mark.parametrize("name", ["r.yaml", "r.json"])
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_a_saved_recipe_gives_the_same_file(model, official, tmp_path, run, name, effort):
    flags = ["--like", official, "--effort", effort]
    code, plan, _ = run("quantize", model, *flags, "--dry-run", "--save-recipe", tmp_path / name)
    assert code == 0 and "nvfp4" in plan and not list(tmp_path.glob("model_a_*"))
    run("quantize", model, *flags, "-o", tmp_path / "a.sft")
    run("quantize", model, "--recipe", tmp_path / name, "-o", tmp_path / "b.sft")
    assert (tmp_path / "a.sft").read_bytes() == (tmp_path / "b.sft").read_bytes()
    assert f"exactly {(tmp_path / 'a.sft').stat().st_size:,} bytes" in plan


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("formt: fp8", "key 'formt' is unknown. Choose version, format"),
        ("format: fp3", "format 'fp3' is unknown. Choose fp8"),
        ("layers: {attn: [fp8]}", "(a list)"),
        ("layers: [attn]", "pattern: format"),
        ("layers: {atn: fp8}", "nearest names are attn"),
        ("effort: hard", "effort 'hard'"),
        ("version: 2", "Update weightpress"),
        ("", "empty"),
    ],
)
def test_bad_recipes(model, tmp_path, refused, text, cause):
    (tmp_path / "r.yaml").write_text(text)
    error = refused("quantize", model, "--recipe", tmp_path / "r.yaml")
    assert cause in error and "r.yaml" in error


def test_inspect_gives_each_formats_size_and_whether_the_gpu_runs_it(model, run):
    choices = json.loads(run("inspect", model, "--json", "--gpu", "RTX 2060")[1])["choices"]
    native = {choice["format"] for choice in choices if choice["native"]}
    assert native == {"int8", "int8-convrot", "w4a4", "w3a8", "w4a8", "w5a8", "w6a8"}
    assert {"fp8", "nvfp4", "q4_k_m"} < {choice["format"] for choice in choices}
    for choice in choices:
        saved = wp.save(wp.quantize(wp.load(model), choice["format"])).output
        assert choice["bytes"] == saved.stat().st_size
    text = run("inspect", model, "--gpu", "RTX 2060")[1]
    assert re.search(r"\n *fp8 .* as 16 bits ", text) and re.search(r"\n *int8 .* faster ", text)
    assert "does not run fp8 natively" in run("quantize", model, "--gpu", "3090", "--overwrite")[2]


def test_diffusers_layers_are_fused_and_keep_answers_to_their_old_names(tmp_path, small_chunks):
    block = "single_transformer_blocks.0"
    parts = [f"{block}.attn.to_q", f"{block}.attn.to_k", f"{block}.attn.to_v", f"{block}.proj_mlp"]
    layers = [*parts, f"{block}.proj_out", "x_embedder", "norm_out.linear"]
    tensors = {f"{name}.weight": noise(272, 256, seed=seed) for seed, name in enumerate(layers)}
    source = wp.load(write(tmp_path / "m.safetensors", tensors))
    result = converted(wp.quantize(source, keep="to_k"))
    assert torch.equal(
        result["single_blocks.0.linear1.weight"], torch.cat([tensors[f"{p}.weight"] for p in parts])
    )
    assert torch.equal(
        result["final_layer.adaLN_modulation.1.weight"],
        tensors["norm_out.linear.weight"].roll(136, 0),
    )
    recipe = write_json(tmp_path / "r.json", {"layers": {"to_q": "keep"}})
    assert plan_of(wp.quantize(source, recipe=recipe)) == {"single_blocks.0.linear2": "fp8"}
    foreign = wp.load(wp.save(wp.quantize(source, "nvfp4", target="any")).output)
    assert f"{block}.attn.to_q.weight" in foreign.opened.weights
    mended = wp.quantize(foreign, "int8")
    assert 0 < wp.compare(foreign, mended).error < 0.01 and not wp.compare(source, mended).only_in_a
    assert plan_of(wp.quantize(source, like=foreign)) == {
        f"single_blocks.0.linear{n}": "nvfp4" for n in (1, 2)
    }


def test_a_whole_name_keeps_only_that_tensor(tmp_path):
    tensors = {f"{stack}.0.a.weight": noise(256, 256) for stack in ("blocks", "vace_blocks")}
    source = wp.load(write(tmp_path / "m.safetensors", tensors))
    report = wp.save(wp.quantize(source, keep="blocks.0.a.weight"), dry_run=True)
    assert [t.name for t in report.tensors if t.converted] == ["vace_blocks.0.a.weight"]
