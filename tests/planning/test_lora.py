"""Merging LoRAs. What is expected is worked out with torch."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import block_model, converted, decoded, noise, raw, read, relative_error, write

import weightpress as wp
from weightpress.core.lora.apply import refuse_lora

LAYER, KOHYA = "blocks.1.mlp", "lora_unet_blocks_1_mlp"
NAME = f"{LAYER}.weight"
F32 = torch.float32


def pair(module, rows=272, columns=320, ends=(".lora_up.weight", ".lora_down.weight"), seed=10):
    """A LoRA of rank 4 for one layer, and its change."""
    up, down = noise(rows, 4, seed=seed) * 8, noise(4, columns, seed=seed + 1)
    return {module + ends[0]: up, module + ends[1]: down}, up.float() @ down.float()


@pytest.fixture
def merge(tmp_path):
    def merge(model, lora, strength=1.0):
        checkpoint = wp.load(write(tmp_path / "base.safetensors", model))
        path = write(tmp_path / "style.safetensors", lora)
        return converted(wp.apply_lora(checkpoint, path, strength))

    return merge


def assert_changed(result, model, changes):
    assert result.keys() == model.keys()
    for name, weight in model.items():
        if name in changes:
            torch.testing.assert_close(result[name], weight + changes[name], atol=1e-7, rtol=1e-6)
        else:
            assert raw(result[name]) == raw(weight)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "my.wrapper."])
@pytest.mark.parametrize(
    ("module", "ends"),
    [
        (KOHYA, (".lora_up.weight", ".lora_down.weight")),
        (f"diffusion_model.{LAYER}", (".lora_B.weight", ".lora_A.weight")),
        (f"base_model.model.{LAYER}", (".lora_B.default.weight", ".lora_A.default.weight")),
        (f"transformer.{LAYER}", (".lora.up.weight", ".lora.down.weight")),
        (LAYER, ("_lora.up.weight", "_lora.down.weight")),
    ],
)
def test_key_styles(merge, small_chunks, prefix, module, ends):
    model, (lora, change) = block_model(prefix, F32), pair(module, ends=ends)
    result = merge(model, lora | {f"{module}.alpha": torch.tensor(2)}, -0.7)
    assert_changed(result, model, {prefix + NAME: change * -0.7 * 2 / 4})


def test_differences_and_convolutions(merge, small_chunks):
    shapes = {"a.weight": (40, 30, 3, 3), "b.weight": (40, 30, 3, 3), "a.bias": (40,)}
    shapes |= {"q_norm.scale": (40,), "norm.weight": (9,), "norm.bias": (9,), "table": (1, 6, 40)}
    model = {name: noise(*shape, dtype=F32) for name, shape in shapes.items()}
    up, down = noise(40, 4, 1, 1, dtype=F32), noise(4, 30, 3, 3, seed=1, dtype=F32)
    middle, narrow = noise(4, 4, 3, 3, seed=2, dtype=F32) * 50, noise(4, 30, 1, 1, dtype=F32)
    lora = {"a.lora_up.weight": up, "a.lora_down.weight": down, "b.lora_up.weight": up}
    lora |= {"b.lora_mid.weight": middle, "b.lora_down.weight": narrow}
    changes = {
        "a.weight": torch.einsum("orxy,rihw->oihw", up, down),
        "b.weight": torch.einsum("orxy,rshw,siuv->oihw", up, middle, narrow),
    }
    keys = {"a.diff_b": "a.bias", "q_norm.diff": "q_norm.scale", "table.diff": "table"}
    for key, name in (keys | {"norm.w_norm": "norm.weight", "norm.b_norm": "norm.bias"}).items():
        lora[key] = changes[name] = noise(*shapes[name], seed=len(key), dtype=F32)
    assert_changed(merge(model, lora), model, changes)


def test_loha_and_lokr(merge, small_chunks):
    model = block_model(dtype=F32)
    first, one = pair(KOHYA, ends=(".hada_w1_a", ".hada_w1_b"))
    second, two = pair(KOHYA, ends=(".hada_w2_a", ".hada_w2_b"), seed=20)
    alpha = {f"{KOHYA}.alpha": torch.tensor(400.0)}
    assert_changed(merge(model, first | second | alpha), model, {NAME: one * two * 100})
    outer, (factors, inner) = noise(8, 4), pair(KOHYA, 34, 80, (".lokr_w2_a", ".lokr_w2_b"))
    lokr, change = alpha | {f"{KOHYA}.lokr_w1": outer}, torch.kron(outer.float(), inner)
    assert_changed(merge(model, lokr | factors), model, {NAME: change * 100})
    assert_changed(merge(model, lokr | {f"{KOHYA}.lokr_w2": inner}), model, {NAME: change})


def test_parts_of_fused_layers(merge, small_chunks):
    qkv, linear1 = "double_blocks.0.txt_attn.qkv", "single_blocks.0.linear1"
    shapes = {qkv: 192, linear1: 448, "final_layer.adaLN_modulation.1": 128}
    model = {f"{name}.weight": noise(rows, 64, dtype=F32) for name, rows in shapes.items()}
    lora, changes = {}, {name: torch.zeros_like(weight) for name, weight in model.items()}
    for module, name, rows in [
        ("transformer_blocks.0.attn.add_k_proj", qkv, [*range(64, 128)]),
        ("single_transformer_blocks.0.attn.to_v", linear1, [*range(128, 192)]),
        ("single_transformer_blocks.0.proj_mlp", linear1, [*range(192, 448)]),
        ("norm_out.linear", "final_layer.adaLN_modulation.1", [*range(64, 128), *range(64)]),
    ]:
        tensors, change = pair(f"transformer.{module}", len(rows), 64, seed=len(module))
        lora |= tensors
        changes[f"{name}.weight"][rows] = change
    assert_changed(merge(model, lora), model, changes)


def diffusers_flux():
    names = [f"transformer_blocks.0.attn.to_{letter}.weight" for letter in "qkv"]
    model = {name: noise(256, 256, seed=n, dtype=F32) for n, name in enumerate(names)}
    return names, model | {"x_embedder.weight": noise(256, 64, dtype=F32)}


def test_a_fused_lora_on_separate_layers(merge, tmp_path, small_chunks):
    (names, model), (lora, change) = (
        diffusers_flux(),
        pair("double_blocks.0.img_attn.qkv", 768, 256),
    )
    assert_changed(merge(model, lora), model, dict(zip(names, change.chunk(3), strict=True)))
    base, style = tmp_path / "base.safetensors", tmp_path / "style.safetensors"
    report = wp.save(wp.quantize(wp.apply_lora(wp.load(base), style)))
    exact = torch.cat([model[name] for name in names]) + change
    error = relative_error(decoded(report.output)["double_blocks.0.img_attn.qkv.weight"], exact)
    assert report.error == pytest.approx(error, rel=1e-3)
    assert report.lora.survives == pytest.approx(1, abs=0.01)


def test_text_encoders(merge):
    layer, flat = (
        "text_model.encoder.layers.0.self_attn.k_proj",
        "encoder_layers_0_self_attn_k_proj",
    )
    clip_l = f"conditioner.embedders.0.transformer.{layer}.weight"
    clip_g = "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight"
    t5 = "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q"
    model = {name: noise(16, 16, dtype=F32) for name in (clip_l, f"{t5}.weight")}
    model[clip_g] = noise(48, 16, dtype=F32)
    (one, a), (two, b) = (pair(f"lora_te{n}_text_model_{flat}", 16, 16, seed=n) for n in (1, 2))
    three, c = pair(t5, 16, 16)
    changes = {clip_l: a, clip_g: torch.cat([0 * b, b, 0 * b]), f"{t5}.weight": c}
    assert_changed(merge(model, one | two | three), model, changes)
    alone = {f"{layer}.weight": model[clip_l]}
    assert_changed(merge(alone, one), alone, {f"{layer}.weight": a})


def test_several_loras_are_rounded_once(run, model, tmp_path):
    before, half_step = read(model)[NAME], torch.full((272, 320), 2.0**-15)
    lora = write(tmp_path / "a.safetensors", {f"{KOHYA}.diff": half_step})
    out = tmp_path / "out.safetensors"
    assert run("convert", model, "-o", out, "--lora", lora, "--lora", f"{lora}:0.75")[0] == 0
    once = (before.float() + half_step + half_step * 0.75).bfloat16()
    assert not torch.equal(once, ((before + half_step).bfloat16() + half_step * 0.75).bfloat16())
    assert raw(read(out)[NAME]) == raw(once)


def test_the_bytes_do_not_depend_on_the_chunks(merge, request):
    model, lora = block_model(dtype=F32), {}
    lora[f"{KOHYA}.lora_up.weight"] = noise(272, 96, dtype=F32)
    lora[f"{KOHYA}.lora_down.weight"] = noise(96, 320, dtype=F32)
    whole = merge(model, lora)[NAME]
    request.getfixturevalue("small_chunks")
    assert raw(merge(model, lora)[NAME]) == raw(whole)


@pytest.mark.parametrize("format", ["fp8", "int8-convrot", "nvfp4"])
def test_a_quantized_model_is_decoded_patched_and_scaled_afresh(model, tmp_path, format):
    source = wp.save(wp.quantize(wp.load(model), format)).output
    lora, change = pair(KOHYA)
    patched = wp.apply_lora(wp.load(source), write(tmp_path / "style.safetensors", lora), 64)
    exact = decoded(source)[NAME] + 64 * change
    reference = write(tmp_path / "exact.safetensors", decoded(source) | {NAME: exact})
    ours = wp.save(wp.quantize(patched, format))
    assert ours.output.name.startswith(f"{source.stem}_lora_")
    expected = decoded(wp.save(wp.quantize(wp.load(reference), format)).output)[NAME]
    assert relative_error(decoded(ours.output)[NAME], expected) < 2e-3
    (row,) = (tensor for tensor in ours.tensors if tensor.name == NAME)
    assert row.error == pytest.approx(relative_error(expected, exact), rel=0.01)
    assert row.source_format != "bf16"
    kept = wp.save(patched)
    assert "1 quantized layer had to be decoded" in str(kept)
    torch.testing.assert_close(read(kept.output)[NAME], exact.bfloat16())
    assert raw(read(kept.output)["blocks.0.attn.weight"]) == raw(
        read(source)["blocks.0.attn.weight"]
    )


def test_dequantizing_gives_patched_layers_the_chosen_dtype(model, tmp_path):
    source, (lora, change) = wp.save(wp.quantize(wp.load(model))).output, pair(KOHYA)
    patched = wp.apply_lora(wp.load(source), write(tmp_path / "style.safetensors", lora))
    result = converted(wp.dequantize(patched, "fp32"))[NAME]
    torch.testing.assert_close(result, decoded(source)[NAME] + change)


@pytest.mark.parametrize("four_bit_source", [True, False])
def test_the_report_says_how_much_of_a_weak_lora_survives(run, model, tmp_path, four_bit_source):
    options = "--format", "nvfp4", "--effort", "fast"
    if four_bit_source:
        model = wp.save(wp.quantize(wp.load(model), "nvfp4", effort="fast")).output
    lora, change = pair(KOHYA)
    path, out = write(tmp_path / "weak.safetensors", lora), tmp_path / "out.safetensors"
    options += "--lora", f"{path}:0.03", "-o", out, "--report", tmp_path / "report.json"
    code, summary, warnings = run("quantize", model, *options)
    before, change = decoded(model)[NAME].double(), change.double() * 0.03
    moved = decoded(out)[NAME] - before
    survives = ((moved * change).sum() / change.square().sum()).item()
    assert survives < 0.2 if four_bit_source else survives == pytest.approx(1, abs=0.15)
    report = json.loads((tmp_path / "report.json").read_text())
    noisy = relative_error(moved, change)
    expected = {"tensors": 1, "survives": survives, "noise": noisy}
    assert code == 0 and report["lora"] == pytest.approx(expected, rel=1e-3, abs=1e-3)
    figures = {t["name"]: t["lora_survives"] for t in report["tensors"] if t["lora_survives"]}
    assert figures == pytest.approx({NAME: survives}, abs=1e-3)
    assert f"{report['lora']['survives']:.1%} of it survives" in summary
    assert ("of the LoRA survives" in warnings) == four_bit_source


def test_input_scales_carry_over(model, tmp_path):
    tensors = converted(wp.quantize(wp.load(model))) | {f"{LAYER}.input_scale": torch.tensor(3.0)}
    source = wp.load(write(tmp_path / "scaled.safetensors", tensors))
    patched = wp.apply_lora(source, write(tmp_path / "style.safetensors", pair(KOHYA)[0]))
    assert converted(wp.quantize(patched))[f"{LAYER}.input_scale"] == 3


def test_peft_alpha_is_pointed_out(model, tmp_path):
    config = json.dumps({"transformer.lora_alpha": 8, "transformer.r": 4})
    lora = write(tmp_path / "a.safetensors", pair(KOHYA)[0], {"lora_adapter_metadata": config})
    assert "alpha / rank = 2" in str(wp.save(wp.apply_lora(wp.load(model), lora)))


UP, DOWN = f"{KOHYA}.lora_up.weight", f"{KOHYA}.lora_down.weight"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (pair("lora_unet_blocks_7_mlp")[0], "1 of its 2 layers match nothing in model_a"),
        (pair("lora_te1_text_model_encoder_layers_0_mlp_fc1")[0], "for a text encoder"),
        ({UP: noise(100, 4)}, "[100, 320], but its place in blocks.1.mlp.weight is [272, 320]"),
        ({UP: noise(320, 4), DOWN: noise(4, 272)}, "[320, 272]"),
        ({UP: noise(272, 5)}, "do not fit"),
        ({UP: None}, "'up' matrix that goes with it is missing"),
        ({DOWN: None}, "'down' matrix that goes with it is missing"),
        ({DOWN: noise(4, 320) / 0}, f"style.safetensors: tensor '{DOWN}': it holds NaN"),
        ({DOWN: torch.ones(4, 320, dtype=torch.int8)}, "no part of a LoRA"),
        ({f"{KOHYA}.alpha": torch.tensor(torch.nan)}, "alpha is not one finite number"),
        ({"other.alpha": torch.tensor(1)}, "no matrices"),
        ({f"{KOHYA}.diff_b": noise(272)}, "blocks.1.mlp.bias"),
        ({f"{KOHYA}.lora_A.weight": noise(4, 320)}, "another spelling"),
        ({f"{KOHYA}.oft_blocks": noise(4, 4, 4)}, "OFT"),
        ({f"{KOHYA}.novel": noise(4)}, "1 tensor of no known kind"),
        ({UP: None, DOWN: None, **block_model()}, "it is not a LoRA"),
    ],
)
def test_bad_loras(refused, model, tmp_path, edit, words):
    tensors = {name: t for name, t in (pair(KOHYA)[0] | edit).items() if t is not None}
    lora = write(tmp_path / "style.safetensors", tensors)
    assert words in refused("quantize", model, "--lora", lora)


def test_files_in_the_wrong_place(refused, model, tmp_path):
    lora = write(tmp_path / "style.safetensors", pair(KOHYA)[0])
    assert "it is a LoRA, not a model" in refused("convert", lora, "--lora", model)
    assert "output is the input" in refused(
        "convert", model, "--lora", lora, "-o", lora, "--overwrite"
    )
    with pytest.raises(wp.WeightpressError, match="strength is nan"):
        wp.apply_lora(wp.load(model), lora, float("nan"))
    refuse_lora(wp.load(write(tmp_path / "both.safetensors", read(model) | read(lora))).opened)
    patched = wp.apply_lora(wp.load(model), lora)
    write(lora, pair(KOHYA, rows=8)[0])
    with pytest.raises(wp.WeightpressError, match="changed after it was opened"):
        wp.save(patched)


def test_merging_needs_no_torch(model, tmp_path):
    lora = write(tmp_path / "style.safetensors", pair(KOHYA)[0])
    code = "import sys, weightpress as w; w.save(w.apply_lora(w.load(sys.argv[1]), sys.argv[2]))"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, model, lora], check=True, cwd=tmp_path)
