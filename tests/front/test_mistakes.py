"""The command line takes what users type, or names what is wrong with it."""

import pytest
from downloads import sparse_model
from helpers import block_model, noise, raw, read, write, write_json

import weightpress as wp
from weightpress.core.formats import FORMATS
from weightpress.core.formats.spellings import format_named
from weightpress.core.planning.options import QuantizeOptions

NAMES = QuantizeOptions.declared()["format"].choices


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_known_by_the_name_of_its_file_and_of_its_declaration(model, name):
    output = wp.save(wp.quantize(wp.load(model), name), dry_run=True).output
    assert format_named(output.stem.removeprefix("model_a_"), NAMES) == name
    if declaration := FORMATS[name].declaration:
        assert format_named(declaration["format"], NAMES) == name.removesuffix("-convrot")


def test_repeated_formats_count_each_once(run, model):
    formats = "--format", "FP8_E4M3FN", "--format", "int8_convrot,fp8_scaled"
    assert run("quantize", model, *formats)[0] == 0
    names = sorted(path.stem for path in model.parent.iterdir())
    assert names == ["model_a", "model_a_fp8_scaled", "model_a_int8_convrot"]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("quantise IN", "Did you mean quantize?"),
        ("quantize IN --format int8-convrt", "Did you mean int8-convrot?"),
        ("quantize IN --fromat fp8", "Did you mean --format?"),
        ("quantize IN --format fp16", "convert --dtype"),
        ("quantize IN out.safetensors", "-o out.safetensors"),
        ("quantize IN --format w4a8 out.safetensors", "w4a8 -o out.safetensors"),
        ("quantize IN Q4_K_M", "--format Q4_K_M"),
        ("quantize IN Q4_K_M out.gguf", "--format Q4_K_M -o out.gguf"),
        ("convert IN fp16", "--dtype fp16"),
        ("convert IN --lora IN 0.8", "after a colon"),
        ("convert IN --lora IN:strong", "'strong' is not a strength"),
    ],
)
def test_a_mistake_is_named_in_two_lines(run, model, monkeypatch, arguments, hint):
    monkeypatch.chdir(model.parent)
    code, _, error = run(*arguments.replace("IN", model.name).split())
    assert code == 2 and hint in error and error.count("\n") == 2
    assert list(model.parent.iterdir()) == [model]


def test_a_file_alone_is_inspected(run, model):
    assert run(model, "--gpu", "4090") == run("inspect", model, "--gpu", "4090")


def test_a_strength_may_have_a_decimal_comma(run, model, tmp_path):
    pair = {"lora_up.weight": noise(256, 4), "lora_down.weight": noise(4, 256) * 50}
    lora = write(tmp_path / "l.safetensors", {f"blocks.0.attn.{k}": t for k, t in pair.items()})
    results = []
    for number, strength in enumerate(("0,8", "0.8", "8")):
        output = tmp_path / f"{number}.safetensors"
        assert run("convert", model, "--lora", f"{lora}:{strength}", "-o", output)[0] == 0
        results.append(raw(read(output)["blocks.0.attn.weight"]))
    assert results[0] == results[1] != results[2]


def test_a_pipelines_index_stands_for_it_and_each_part_counts(run, tmp_path):
    for part in ("transformer", "text_encoder", "vae"):
        write(tmp_path / "pipe" / part / "model.safetensors", block_model())
    write_json(index := tmp_path / "pipe/model_index.json", {})
    assert run("quantize", index, "--part", "text_encoder", "--part", "transformer")[0] == 0
    names = sorted(path.stem for path in tmp_path.glob("*.safetensors"))
    assert names == ["pipe_text_encoder_fp8_scaled", "pipe_transformer_fp8_scaled"]
    assert wp.inspect(index).to_dict()["parts"]


def test_help_opens_with_examples_and_the_common_flags(run):
    text = run("quantize", "--help")[1]
    order = "examples:", "--format F[,F]", "--dry-run  ", "other options:", "--effort"
    assert sorted(order, key=text.index) == list(order) and text.index("examples:") < 200


def test_a_percent_sign_in_a_help_text_stays_one(run):
    text = " ".join(run("convert", "--help")[1].split())
    assert "39% smaller" in text and "option_strings" not in text


def test_a_dry_run_groups_its_layers_and_ends_with_the_summary(run, tmp_path):
    source = sparse_model(tmp_path / "qwen.safetensors", "Qwen-Image")
    lines = run("quantize", source, "--dry-run")[1].splitlines()
    assert len(lines) < 50 and lines[-1].split()[1] in ("tensor,", "tensors,")
    assert any("transformer_blocks.{1-59}.img_mod.1.weight" in line for line in lines)
    assert max(len(line) for line in lines if "saves memory" in line) <= 80
