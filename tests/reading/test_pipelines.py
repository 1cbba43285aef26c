"""Folders of diffusers and transformers, and the parts of pipelines and all-in-one files."""

import json
import lzma

import pytest
import torch
from headers import headers, write_header
from helpers import FIXTURES, block_model, converted, noise, read, write, write_json
from stub_host import StubHost

import weightpress as wp

LIBRARY = json.loads(lzma.decompress((FIXTURES / "library_headers.json.xz").read_bytes()))
OPTIONAL = {"spiece_model", "tekken_model", "y_embedder.y_embedding"}
"""The tokenizers are tested apart, and only training uses PixArt's empty caption."""


def real_size(tmp_path, name, part="transformer", **config):
    folder = tmp_path / "pipeline" / part
    write_header(folder / "model.safetensors", LIBRARY[name])
    write_json(folder / "config.json", LIBRARY[name]["config"] | config)
    write_json(folder.with_name("model_index.json"), {})
    if name == "LTX-2 AV":
        real_size(tmp_path, "connectors", "connectors")
    return folder.parent


def planned(path, **options):
    return wp.save(wp.convert(wp.load(path, **options)), dry_run=True)


@pytest.mark.parametrize("name", sorted(LIBRARY.keys() - {"connectors"}))
def test_a_real_size_model_gets_the_tensors_of_comfyuis_class(tmp_path, name):
    def comparable(shapes):
        stems = ((key.removeprefix("model.diffusion_model."), shape) for key, shape in shapes)
        return {k.replace(".scale", ".weight"): list(s) for k, s in stems if k not in OPTIONAL}

    report = planned(real_size(tmp_path, name))
    expected = ((key, shape) for key, (_, shape) in headers()[name]["tensors"].items())
    assert comparable((t.name, t.shape) for t in report.tensors) == comparable(expected)
    assert report.loader.verdict == "loads"


def test_the_connectors_give_the_text_projection_of_ltx_2(tmp_path):
    (tensor,) = planned(real_size(tmp_path, "LTX-2 AV"), part="connectors").tensors
    assert (tensor.name, tensor.shape) == (
        "text_embedding_projection.aggregate_embed.weight",
        (3840, 49 * 3840),
    )


def small_wan(seed=0):
    """The names of the real model's first block, with small tensors."""
    names = [n for n in LIBRARY["Wan2.x t2v"]["tensors"] if "blocks." not in n or "s.0." in n]
    shapes = {name: (256,) * len(LIBRARY["Wan2.x t2v"]["tensors"][name][1][:2]) for name in names}
    return {name: noise(*shapes[name], seed=seed + n) for n, name in enumerate(names)}


@pytest.fixture
def experts(tmp_path):
    folder = tmp_path / "models" / "diffusers" / "Wan2.2"
    for seed, part in enumerate(("transformer", "transformer_2")):
        write(folder / part / "diffusion_pytorch_model.safetensors", small_wan(100 * seed))
        write_json(folder / part / "config.json", {"attention_head_dim": 128})
    write(folder / "vae" / "diffusion_pytorch_model.safetensors", {"decoder.a": noise(4)})
    write_json(folder / "model_index.json", {})
    return folder


def test_both_experts_are_converted_each_with_its_lora(run, experts, tmp_path):
    name, lora = "blocks.0.self_attn.q", tmp_path / "low.safetensors"
    write(lora, {f"diffusion_model.{name}.diff": torch.ones(256, 256)})
    assert run("convert", experts, "--lora", f"transformer_2={lora}:0.5")[0] == 0
    high = read(experts.with_name("Wan2.2_transformer_converted.safetensors"))
    low = read(experts.with_name("Wan2.2_transformer_2_lora_converted.safetensors"))
    old = "blocks.0.attn1.to_q.weight"
    assert torch.equal(high[f"{name}.weight"], small_wan()[old])
    assert torch.equal(low[f"{name}.weight"], small_wan(100)[old] + 0.5)


def test_a_part_must_be_there(refused, experts, model):
    assert "transformer, transformer_2, vae" in refused("convert", experts, "--part", "clip")
    assert "not among the inputs" in refused("convert", experts, "--lora", f"unet={model}")
    assert "no parts" in refused("convert", model, "--part", "vae")
    with pytest.raises(wp.WeightpressError, match="two diffusion models"):
        wp.load(experts)


def test_inspect_lists_the_parts_and_repairs_the_names(run, experts):
    found = json.loads(run("inspect", experts, "--json")[1])
    assert [part["name"] for part in found["parts"]] == ["transformer", "transformer_2", "vae"]
    (problem,) = found["problems"]
    assert problem["kind"] == "diffusers_names" and "convert" in problem["command"]


def test_the_load_node_takes_a_part(experts, tmp_path, monkeypatch):
    host = StubHost(tmp_path, monkeypatch)
    for part in ("transformer_2", "VAE"):
        checkpoint = host.load(experts, part=part)
        assert "Parts" in host.run("WeightpressInspect", checkpoint=checkpoint).outputs[0]
        host.run("SaveSafetensors", checkpoint=checkpoint, filename="x")
    assert "head.modulation" in read(host.models / "diffusion_models" / "x.safetensors")
    assert "decoder.a" in read(host.models / "vae" / "x.safetensors")


def test_a_tensor_that_the_table_lacks_is_an_error(refused, run, tmp_path):
    path = write(tmp_path / "m.safetensors", small_wan() | {"blocks.0.face.weight": noise(4, 4)})
    assert "'blocks.0.face.weight'" in refused("convert", path)
    assert "'blocks.0.face.weight'" in refused("quantize", path)
    assert run("inspect", path)[0] == 0
    assert run("convert", path, "--target", "any", "-o", tmp_path / "same.safetensors")[0] == 0
    assert read(tmp_path / "same.safetensors").keys() == read(path).keys()


def test_a_folder_keeps_the_names_that_go_with_its_config(experts, tmp_path):
    report = wp.save(wp.convert(wp.load(experts, part="transformer")), tmp_path / "copy")
    assert {tensor.name for tensor in report.tensors} == small_wan().keys()


def test_quantized_layers_are_renamed_with_their_scales(tmp_path):
    source = wp.load(write(tmp_path / "m.safetensors", small_wan()))
    theirs = wp.save(wp.quantize(source, target="any")).output
    renamed, old = converted(wp.convert(wp.load(theirs))), read(theirs)
    assert renamed["blocks.0.ffn.2.weight_scale"] == old["blocks.0.ffn.net.2.weight_scale"]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Wan2.x t2v", {"attention_head_dim": 64}),
        ("Wan VACE", {"vace_layers": list(range(8))}),
        ("CogVideoX", {"use_rotary_positional_embeddings": False}),
    ],
)
def test_a_setting_that_comfyui_cannot_follow_is_an_error(tmp_path, name, config):
    with pytest.raises(wp.WeightpressError, match=f"its config has {next(iter(config))}"):
        planned(real_size(tmp_path, name, **config))


def test_sdxl_is_marked_as_its_scheduler_says(tmp_path):
    (scheduler := real_size(tmp_path, "SDXL", "unet") / "scheduler").mkdir()
    config = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    write_json(scheduler / "scheduler_config.json", config)
    assert {"v_pred", "ztsnr"} < {tensor.name for tensor in planned(scheduler.parent).tensors}


def test_a_tokenizer_is_embedded_or_said_to_be_missing(tmp_path):
    folder = tmp_path / "pipeline" / "text_encoder_2"
    name = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"
    write(folder / "model.safetensors", {name: noise(32, 4)})
    write_json(folder / "config.json", {"model_type": "umt5"})
    assert "spiece.model" in str(planned(folder))
    (tokenizer := folder.with_name("tokenizer_2")).mkdir()
    (tokenizer / "spiece.model").write_bytes(b"\n\x03abc")
    assert converted(wp.convert(wp.load(folder)))["spiece_model"].tolist() == list(b"\n\x03abc")


def test_the_parts_of_an_all_in_one_file(run, tmp_path):
    tensors = block_model("model.diffusion_model.") | block_model("text_encoders.t5.transformer.")
    tensors |= {"vae.decoder.a": noise(4), "text_encoders.spiece_model": torch.ones(3).byte()}
    path = write(tmp_path / "all.safetensors", tensors)
    expected = {
        "transformer": ("diffusion_model", block_model().keys()),
        "t5": ("t5", {*block_model(), "spiece_model"}),
        "vae": ("vae", {"decoder.a"}),
    }
    for asked, (part, names) in expected.items():
        assert run("convert", path, "--part", asked)[0] == 0
        assert read(tmp_path / f"all_{part}_converted.safetensors").keys() == names
    parts = {part["name"]: part["bytes"] for part in wp.inspect(path).to_dict()["parts"]}
    assert parts.keys() == {"diffusion_model", "t5", "vae"} and parts["vae"] == 8


@pytest.mark.parametrize("name", ["Wan2.x i2v", "Krea2", "HunyuanVideo", "SDXL", "PixArt"])
def test_a_loras_names_fit_the_model_in_both_forms(tmp_path, name):
    forms = LIBRARY[name], headers()[name]
    for header, other in (forms, forms[::-1]):
        lora = {}
        for key, (_, shape) in header["tensors"].items():
            if len(shape) == 2 and key.endswith(".weight"):
                stem = key.removesuffix(".weight")
                lora[f"{stem}.lora_B.weight"] = "BF16", [shape[0], 1]
                lora[f"{stem}.lora_A.weight"] = "BF16", [1, shape[1]]
        path = write_header(tmp_path / "lora.safetensors", {"tensors": lora})
        model = wp.load(write_header(tmp_path / "model.safetensors", other))
        report = wp.save(wp.apply_lora(model, path), dry_run=True)
        layers = [k for k, (_, s) in other["tensors"].items() if len(s) == 2 and "weight" in k]
        assert report.lora.tensors == len(layers)
