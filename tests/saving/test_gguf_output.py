"""GGUF outputs, as the gguf package reads them."""

import json
from collections import Counter

import gguf
import pytest
import torch
from helpers import (
    block_model,
    gguf_fields,
    metadata_of,
    noise,
    read,
    read_gguf,
    relative_error,
    write,
    write_gguf,
)
from llama_cpp_files import llama_file

import weightpress as wp


def wan(prefix=""):
    shapes = {"patch_embedding.weight": (256, 16, 1, 2, 2), "head.modulation": (1, 2, 256)}
    shapes["head.head.weight"] = 64, 256
    for block in range(8):
        shapes |= {f"blocks.{block}.self_attn.{x}.weight": (256, 256) for x in "qvo"}
        shapes |= {f"blocks.{block}.ffn.0.weight": (512, 256), f"blocks.{block}.ffn.0.bias": (512,)}
        shapes[f"blocks.{block}.modulation"] = 1, 6, 256
    return {prefix + k: noise(*shape, seed=n) for n, (k, shape) in enumerate(shapes.items())}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "wan.safetensors", wan())


def quantized(source, *format, **options):
    return wp.save(wp.quantize(wp.load(source), *format, **options), overwrite=True)


def test_every_shape_survives(source, tmp_path):
    output = quantized(source, "q4_k").output
    assert output.name == "wan_Q4_K.gguf"
    fields, (types, values) = gguf_fields(output), read_gguf(output)
    assert fields["general.architecture"] == (["STRING"], "wan")
    for name, original in wan().items():
        assert values[name].shape == original.shape
        if types[name] != "Q4_K":
            assert torch.equal(values[name].reshape(original.shape), original.float())
    assert Counter(types.values())["Q4_K"] == 32
    assert types["patch_embedding.weight"] == types["blocks.0.modulation"] == "F32"
    back = read(wp.save(wp.dequantize(wp.load(output))).output)
    assert {k: v.shape for k, v in back.items()} == {k: v.shape for k, v in wan().items()}


def test_metadata_keeps_its_types_through_safetensors(tmp_path):
    def add_fields(writer):
        writer.add_string("config", '{"transformer": {"é": 1}}')
        writer.add_uint64("steps", 2**40)
        writer.add_float32("shift", 0.1)
        writer.add_bool("distilled", True)
        writer.add_array("sizes", [1, 2, 3])
        writer.add_array("tags", ["a", "b"])
        writer.add_string("digits", "12")

    first = write_gguf(tmp_path / "first.gguf", "ltxv", block_model(), add_fields)
    between = wp.save(wp.convert(wp.load(first)), tmp_path / "between.safetensors").output
    assert metadata_of(between)["config"] == '{"transformer": {"é": 1}}'
    before, after = gguf_fields(first), gguf_fields(quantized(between, "q8_0").output)
    assert all(after[key] == field for key, field in before.items() if "GGUF." not in key)


def test_dtypes_that_gguf_lacks_keep_their_values(tmp_path):
    odd = {
        "mask": torch.tensor([True, False]),
        "bytes": torch.tensor([255, 1], dtype=torch.uint8),
        "steps": torch.tensor([2**40]),
        "gain": torch.tensor(1.5),
        "cast": torch.tensor([0.5, -448]).to(torch.float8_e4m3fn),
    }
    values = read_gguf(quantized(write(tmp_path / "m.safetensors", wan() | odd), "q8_0").output)[1]
    assert all(
        values[k].flatten().tolist() == v.double().flatten().tolist() for k, v in odd.items()
    )


def test_an_all_in_one_file_gives_its_diffusion_model(tmp_path):
    tensors = wan("model.diffusion_model.") | {"vae.decoder.conv.weight": noise(4, 4, 3, 3)}
    report = quantized(write(tmp_path / "m.safetensors", tensors), "q8_0")
    assert read_gguf(report.output)[0].keys() == wan().keys()
    assert "vae.decoder.conv.weight" in str(report)


def test_mixes_give_the_sensitive_layers_more_bits(run, source):
    types = {}
    for name in ("q4_k", "Q4_K_S", "q4_K_m"):
        assert run("quantize", source, "--format", name)[0] == 0
        types[name] = read_gguf(source.with_name(f"wan_{name.upper()}.gguf"))[0]

    def of(layer):
        return [found[f"blocks.{layer}.weight"] for found in types.values()]

    assert of("0.ffn.0") == of("7.self_attn.q") == ["Q4_K", "Q5_K", "Q6_K"]
    assert of("4.self_attn.v") == of("4.self_attn.o") == ["Q4_K", "Q4_K", "Q5_K"]
    assert of("4.self_attn.q") == ["Q4_K"] * 3
    file_type = gguf_fields(source.with_name("wan_Q4_K_M.gguf"))["general.file_type"]
    assert file_type == (["UINT32"], gguf.LlamaFileType.MOSTLY_Q4_K_M)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--format", "q4_k", "-o", "x.safetensors"], "x.gguf"),
        (["--format", "nvfp4", "-o", "x.gguf"], "--format q8_0 -o x.gguf"),
        (["--format", "q4_k", "--shard-size", "1MB"], "--shard-size"),
        (["--format", "q4_k", "--convention", "legacy"], "--convention"),
        (["--gguf-architecture", "wan"], "--gguf-architecture"),
    ],
)
def test_what_does_not_go_with_the_container_is_refused(
    refused, source, monkeypatch, flags, expected
):
    monkeypatch.chdir(source.parent)
    assert expected in refused("quantize", source, *flags)


def test_a_name_that_is_too_long_is_refused(refused, tmp_path):
    source = write(tmp_path / "m.safetensors", wan() | {"é" * 64: noise(4)})
    assert "127 bytes" in refused("quantize", source, "--format", "q8_0")


def test_a_text_encoder_gets_a_label_under_which_the_pack_moves_no_rows(refused, tmp_path):
    source, expected = llama_file(tmp_path / "llama.gguf")
    output = wp.save(wp.convert(wp.load(source))).output
    reader = gguf.GGUFReader(output)
    assert reader.get_field("general.architecture").contents() == "qwen3"
    found = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    found["model.embed_tokens.weight"] = found.pop("token_embd.weight")
    assert all((found[name] == values).all() for name, values in expected.items())
    labelled = "convert", source, "-o", tmp_path / "new.gguf", "--gguf-architecture", "llama"
    assert "rearranges a text encoder" in refused(*labelled)


def test_an_unlisted_family_is_said_to_be_so_and_takes_a_label(run, model):
    code, out, warnings = run("quantize", model, "-o", output := model.with_suffix(".gguf"))
    assert code == 0 and "--gguf-architecture" in warnings and "not verified" in out.lower()
    assert read_gguf(output)[0]["blocks.0.attn.weight"] == "Q8_0"
    run("quantize", model, "-o", output, "--gguf-architecture", "sd3", "--overwrite")
    assert gguf_fields(output)["general.architecture"][1] == "sd3"


def test_like_another_gguf(source, tmp_path):
    def kind(name):
        return "Q4_1" if ".ffn." in name else "Q5_0" if ".q." in name else "F16"

    theirs = {k: (v, kind(k)) if v.ndim == 2 else v for k, v in wan().items()}
    report = quantized(source, like=write_gguf(tmp_path / "theirs.gguf", "wan", theirs))
    types = read_gguf(report.output)[0]
    found = [types[f"blocks.3.{layer}.weight"] for layer in ("self_attn.q", "self_attn.v", "ffn.0")]
    assert found == ["Q5_0", "BF16", "Q4_K"] and "Q4_1" in str(report)


@pytest.mark.parametrize("size", [1_300_000, 1_900_000, 2_700_000])
def test_a_size_is_met(source, size):
    report = wp.save(wp.quantize(wp.load(source), size=size), source.with_suffix(".gguf"))
    assert 0.98 * size < report.output.stat().st_size <= size


def test_a_saved_recipe_gives_the_same_types(run, source, tmp_path):
    recipe, first, second = (tmp_path / name for name in ("r.yaml", "first.gguf", "second.gguf"))
    flags = "--format", "q3_k_m", "--keep", "blocks.2.", "--save-recipe", recipe
    run("quantize", source, *flags, "-o", first)
    run("quantize", source, "--recipe", recipe, "-o", second)
    types = read_gguf(first)[0]
    assert types == read_gguf(second)[0] and types["blocks.2.ffn.0.weight"] == "BF16"


def test_a_lora_is_baked_into_a_quantized_input(source, tmp_path):
    up, down, name = noise(512, 4) * 20, noise(4, 256, seed=1) * 20, "blocks.3.ffn.0"
    lora = {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}
    fp8 = wp.load(quantized(source, "fp8").output)
    baked = wp.apply_lora(fp8, write(tmp_path / "lora.safetensors", lora), 0.5)
    result = read_gguf(wp.save(wp.quantize(baked, "q8_0")).output)[1][f"{name}.weight"]
    assert relative_error(result, wan()[f"{name}.weight"] + 0.5 * up.float() @ down.float()) < 0.01


def test_compare_gives_the_reports_error(source):
    report = quantized(source, "q5_k")
    comparison = wp.compare(wp.load(source), wp.load(report.output)).to_dict()
    found = {t["name"]: t["error"] for t in comparison["tensors"] if t["error"]}
    assert found == pytest.approx({t.name: t.error for t in report.tensors if t.error}, rel=1e-3)


def test_convert_copies_the_blocks(source, tmp_path):
    first = quantized(source, "q4_k_m").output
    second = wp.save(wp.convert(wp.load(first)), tmp_path / "second.gguf").output
    before, after = read_gguf(first), read_gguf(second)
    assert before[0] == after[0] and all(torch.equal(after[1][k], v) for k, v in before[1].items())


def test_inspect_finds_and_repairs_a_dropped_dimension(run, tmp_path):
    dropped = {k: v[0] if "modulation" in k else v for k, v in wan().items()}
    path = write_gguf(tmp_path / "theirs.gguf", "wan", dropped)
    (problem,) = json.loads(run("inspect", path, "--json")[1])["problems"]
    assert problem["kind"] == "dropped_dimension"
    assert run(*problem["command"].split()[1:])[0] == 0
    (repaired,) = set(tmp_path.glob("*.gguf")) - {path}
    assert read_gguf(repaired)[1]["head.modulation"].shape == (1, 2, 256)
    assert not wp.inspect(repaired).to_dict()["problems"]
