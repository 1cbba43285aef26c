"""Plans for the headers of real-size models, with the table as the only source of knowledge."""

import re

import pytest
from headers import headers, write_header
from helpers import read, write

import weightpress as wp
from weightpress.cli.demo import write_demo_model

FORMATS = ["fp8", "int8-convrot", "nvfp4", "w4a8"]


def planned(tmp_path, name, format, save=(), **options):
    path = tmp_path / "model.safetensors"
    if not path.exists():
        write_header(path, headers()[name] if isinstance(name, str) else name)
    return wp.save(wp.quantize(wp.load(path), format, **options), dry_run=True, **dict(save))


def formats_of(report):
    return {tensor.name: tensor.format for tensor in report.tensors}


@pytest.mark.parametrize("name", headers())
def test_each_model_loads_or_is_refused(tmp_path, name):
    source = wp.load(write_header(tmp_path / "model.safetensors", headers()[name]))
    for format in FORMATS:
        try:
            report = wp.save(wp.quantize(source, format), dry_run=True)
        except wp.WeightpressError as error:
            assert headers()[name]["refused"] and "would load as noise" in str(error)
        else:
            assert "refused" not in headers()[name]
            verdict = report.to_dict()["loader"]
            assert (verdict["verdict"], verdict["checked_by"]) == ("loads", "table")


@pytest.mark.parametrize(
    ("name", "format", "official"),
    [
        ("Krea2", "fp8", 13.1),
        ("Gemma4 E2B", "int8-convrot", 5.2),
        ("Qwen3-VL 8B ideogram", "int8-convrot", 9.4),
        ("Qwen3.5 9B", "int8-convrot", 10.5),
        ("Z-Image", "int8-convrot", 6.2),
        ("all-in-one Flux+T5+clip", "fp8", 17.2),
        ("gpt-oss 20B (MoE)", "nvfp4", 13.2),
    ],
)
def test_files_are_as_small_as_the_official_ones(tmp_path, name, format, official):
    report = planned(tmp_path, name, format, tables=True)
    assert report.output_bytes / 1e9 == pytest.approx(official, rel=0.1)
    assert report.to_dict()["loader"]["verdict"] == "loads"


@pytest.mark.parametrize(
    ("name", "node", "model"),
    [
        ("Flux.2 dev", "UNETLoader", "Flux2"),
        ("Anima net.", "UNETLoader", "Anima"),
        ("Qwen3 4B zimage", "CLIPLoader", "QWEN3_4B"),
        ("all-in-one SDXL", "CheckpointLoaderSimple", "SDXL"),
        ("VAE MiniMax H3", "VAELoader", "MiniMaxH3VideoVAE"),
    ],
)
def test_the_verdict_names_the_node_and_the_model(tmp_path, name, node, model):
    report = planned(tmp_path, name, "fp8")
    inspection = wp.inspect(tmp_path / "model.safetensors")
    for result in (report, inspection):
        verdict = result.to_dict()["loader"]
        assert (verdict["node"], verdict["comfyui"]) == (node, "0.33.0")
        assert model in verdict["model"].split(" or ")
        assert verdict["text"] in str(result) and "Loads in" in str(result)


def test_an_unknown_model_is_written_as_not_verified(model, run):
    code, summary, warnings = run("quantize", model)
    assert (code, warnings) == (0, "")
    assert "not verified" in summary and "--comfyui" in summary and "Loads in" not in summary
    assert wp.inspect(model).to_dict()["loader"] | {"text": ""} == {
        "verdict": "unverified", "checked_by": None, "node": None, "model": None, "comfyui": None,
        "text": "",
    }  # fmt: skip


def test_a_known_model_with_a_new_layer_is_not_verified(tmp_path):
    tensors = headers()["Flux.1"]["tensors"] | {"double_blocks.3.new.weight": ["BF16", [512, 512]]}
    verdict = planned(tmp_path, {"tensors": tensors}, "fp8").to_dict()["loader"]
    assert verdict["verdict"] == "unverified" and "double_blocks.3.new" in verdict["text"]
    kept = planned(tmp_path, None, "fp8", keep="3.new")
    assert kept.to_dict()["loader"]["verdict"] == "loads"


def test_a_text_encoder_of_another_size_is_not_verified(tmp_path):
    tensors = headers()["Qwen3 4B zimage"]["tensors"]
    tensors = tensors | {"model.embed_tokens.weight": ["BF16", [50000, 2560]]}
    assert planned(tmp_path, {"tensors": tensors}, "fp8").loader.verdict == "unverified"


def test_a_format_that_no_tested_release_loads_is_not_verified(tmp_path):
    assert planned(tmp_path, "Flux.1", "w5a8").loader.verdict == "unverified"
    report = planned(tmp_path, "Flux.1", "w4a8", save={"comfyui_release": "0.30"})
    assert report.loader.verdict == "wrong" and "Warning: ComfyUI 0.30 cannot" in str(report)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"shard_size": "5GB"}, "shards"), ({"convention": "sidecar"}, "sidecar")],
)
def test_what_no_stock_loader_opens(tmp_path, options, cause):
    verdict = planned(tmp_path, "Flux.1", "fp8", save=options).to_dict()["loader"]
    assert verdict["verdict"] == "wrong" and cause in verdict["text"]


def test_a_part_that_loads_wrongly_stays_in_16_bits(tmp_path):
    report = planned(tmp_path, "all-in-one SAM3.1+text", "fp8", tables=True)
    text_tower = {v for k, v in formats_of(report).items() if "language_backbone.encoder" in k}
    assert text_tower == {"bf16"} and report.loader.verdict == "loads"
    forced = planned(tmp_path, None, "fp8", target="any")
    assert forced.loader.verdict == "wrong"


def test_a_layer_whose_width_is_detected_is_not_packed(tmp_path):
    formats = formats_of(planned(tmp_path, "Cascade B", "nvfp4"))
    assert formats["down_blocks.1.0.channelwise.0.weight"] == "fp8"
    assert formats["down_blocks.1.0.channelwise.4.weight"] == "nvfp4"


def test_dense_gates_are_quantized_and_routers_are_not(tmp_path):
    krea = formats_of(planned(tmp_path / "a", "Krea2", "fp8"))
    assert krea["blocks.3.attn.gate.weight"] == krea["blocks.3.mlp.gate.weight"] == "fp8"
    names = ["layers.0.mlp.gate", "layers.0.mlp.experts.0.up", "layers.0.attn.gate"]
    tensors = {f"{name}.weight": ["BF16", [256, 512]] for name in names}
    unknown = planned(tmp_path / "b", {"tensors": tensors}, "fp8")
    assert list(map(formats_of(unknown).get, tensors)) == ["bf16", "fp8", "fp8"]


@pytest.mark.parametrize(("format", "table"), [("nvfp4", "fp8"), ("w4a8", "int8-convrot")])
def test_tables_get_8_bits(tmp_path, format, table):
    names = "model.language_model.embed_tokens.weight", "lm_head.weight"
    plain = planned(tmp_path, "Qwen3-VL 8B ideogram", format)
    assert {formats_of(plain)[name] for name in names} == {"bf16"}
    report = planned(tmp_path, None, format, tables=True)
    assert {formats_of(report)[name] for name in names} == {table}
    assert formats_of(report)["model.visual.pos_embed.weight"] == "bf16"
    assert report.oldest_comfyui == "0.33"


def test_the_bundled_encoder_is_quantized_on_request(tmp_path):
    def quantized_parts(**options):
        formats = formats_of(planned(tmp_path, "all-in-one Flux+T5+clip", "fp8", **options))
        return {name.split(".")[1] for name, format in formats.items() if format == "fp8"}

    assert quantized_parts() == {"diffusion_model"}
    assert quantized_parts(bundled_encoder=True) == {"diffusion_model", "t5xxl"}
    report = planned(tmp_path / "sdxl", "all-in-one SDXL", "fp8", bundled_encoder=True)
    assert "Warning: The file has no bundled text encoder" in str(report)


@pytest.mark.parametrize(
    ("format", "release", "bank"),
    [
        ("int8-convrot", None, "fp8"),
        ("mxfp8", None, "fp8"),
        ("w4a8", None, "nvfp4"),
        ("int8-convrot", "0.45", "int8-convrot"),
        ("fp8", "0.20", "bf16"),
    ],
)
def test_a_bank_of_experts_gets_a_format_that_the_release_loads(tmp_path, format, release, bank):
    report = planned(tmp_path, "gpt-oss 20B (MoE)", format, save={"comfyui_release": release})
    assert formats_of(report)["layers.9.mlp.experts.gate_up_proj.weight"] == bank


def test_a_size_may_use_the_tables(tmp_path):
    report = planned(tmp_path, "Qwen3 0.6B anima", None, size="430MB")
    assert formats_of(report)["model.embed_tokens.weight"] == "int8-convrot"
    assert report.output_bytes <= 430e6 and report.loader.verdict == "loads"


def without(name, pattern):
    tensors = headers()[name]["tensors"]
    return {"tensors": {k: v for k, v in tensors.items() if not re.search(pattern, k)}}


def with_prefix(name, prefix):
    return {"tensors": {prefix + k: v for k, v in headers()[name]["tensors"].items()}}


def verdicts(tmp_path, header):
    """Those of a dry run and of ``inspect``."""
    report = planned(tmp_path, header, "fp8")
    return [report.loader, wp.inspect(tmp_path / "model.safetensors").loader]


@pytest.mark.parametrize(
    ("name", "pattern", "lacking"),
    [
        ("Wan 1.3B", r"^blocks\.(1[5-9]|2\d)\.|^head", "head.head"),
        ("Wan 1.3B", "^patch_embedding", "patch_embedding"),
        ("Wan 1.3B", r"^time_embedding\.2", "time_embedding.2"),
        ("Wan 1.3B", r"^blocks\.7\.", "blocks.7"),
        ("Wan 1.3B", r"^blocks\.0\.", "blocks.0"),
        ("Wan 1.3B", r"^blocks\.3\.ffn\.0\.weight", "blocks.3.ffn.0"),
        ("Wan 1.3B", r"^blocks\.29\.self_attn\.q", "blocks.29.self_attn.q"),
        ("Wan 1.3B", r"ffn\.2", "blocks.#.ffn.2"),
        ("Flux.1", "^final_layer", "final_layer."),
        ("Flux.1", r"^guidance_in\.out_layer", "guidance_in.out_layer"),
        ("all-in-one Z-Image+Qwen3", r"^text_enc.*\.layers\.5\.", "text_encoders."),
    ],
)
def test_an_incomplete_model_is_not_verified(tmp_path, name, pattern, lacking):
    for verdict in verdicts(tmp_path, without(name, pattern)):
        assert verdict.verdict == "unverified" and f"lacks {lacking}" in verdict.text("cli")


def test_a_text_encoder_whose_table_has_another_name_is_not_verified(tmp_path):
    tensors = dict(headers()["t5xxl (+clip_l)"]["tensors"])
    tensors["encoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    assert {v.verdict for v in verdicts(tmp_path, {"tensors": tensors})} == {"unverified"}


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("Flux.1", "^guidance_in"),
        ("Flux.1", "^vector_in"),
        ("Flux.1", r"^double_blocks\.(8|9|1\d)\."),
        ("Qwen3-VL 8B ideogram", r"^lm_head|\.visual\.blocks"),
    ],
)
def test_a_smaller_variant_still_loads(tmp_path, name, pattern):
    assert {v.verdict for v in verdicts(tmp_path, without(name, pattern))} == {"loads"}


@pytest.mark.parametrize(
    ("prefix", "convention", "release", "verdict"),
    [
        ("", "legacy", "0.3.60", "loads"),
        ("", "comfy", "0.3.60", "wrong"),
        ("", "comfy", "0.3.70", "loads"),
        ("model.diffusion_model.", "comfy", "0.3.70", "wrong"),
        ("model.diffusion_model.", "comfy", "0.4", "loads"),
    ],
)
def test_the_release_must_read_the_convention(tmp_path, prefix, convention, release, verdict):
    source = write_demo_model(tmp_path / "demo.safetensors")
    tensors = {prefix + name: tensor for name, tensor in read(source).items()}
    source = write(tmp_path / "model.safetensors", tensors)
    report = wp.save(wp.quantize(wp.load(source)), convention=convention, comfyui_release=release)
    for result in (report, wp.inspect(report.output, comfyui_release=release)):
        assert result.loader.verdict == verdict
        assert ("--convention to legacy" in result.loader.text("cli")) == (verdict == "wrong")


def test_a_release_between_the_tested_and_the_needed_one(tmp_path):
    text = planned(tmp_path, "Flux.1", "w3a8", save={"comfyui_release": "0.36"}).loader.text("cli")
    assert text.startswith("ComfyUI 0.36 cannot load it: that needs 0.45 or newer, by our estimate")
    assert text.count("0.36") == 1 and "legacy" not in text


@pytest.mark.parametrize("prefix", ["diffusion_model.", "transformer.", "module."])
def test_a_trainers_prefix_is_named(tmp_path, prefix):
    for verdict in verdicts(tmp_path, with_prefix("Wan 1.3B", prefix)):
        assert verdict.verdict == "unverified" and f"prefix '{prefix}'" in verdict.text("cli")


def test_inspect_says_that_a_lora_is_one(tmp_path):
    tensors = {f"diffusion_model.blocks.0.q.lora_{s}.weight": ["BF16", [16, 16]] for s in "AB"}
    verdict = wp.inspect(write_header(tmp_path / "lora.safetensors", {"tensors": tensors})).loader
    assert verdict.verdict == "unverified" and "It is a LoRA" in verdict.text("cli")
