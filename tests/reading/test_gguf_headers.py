"""GGUF headers: the shapes that other tools lose, packed parameters, and long lists."""

import math
import sys
import tracemalloc
from pathlib import Path

import gguf
import pytest
from headers import headers
from helpers import FIXTURES, converted, gguf_fields, noise, read_gguf, write, write_gguf

import weightpress as wp
from weightpress.core.containers import gguf_shapes

WAN = {
    "patch_embedding.weight": noise(256, 16, 1, 2, 2),
    "patch_embedding.bias": noise(256),
    "head.modulation": noise(1, 2, 256),
    "head.head.weight": noise(64, 256),
    "blocks.0.modulation": noise(1, 6, 256),
    "blocks.0.self_attn.q.weight": noise(256, 256),
}


def as_ggml_stores(shape):
    shape = list(shape)
    if len(shape) == 5:
        shape[:2] = [math.prod(shape[:2])]
    while len(shape) > 1 and shape[0] == 1:
        del shape[0]
    return tuple(shape)


def test_the_table_of_shapes_is_that_of_the_headers(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(FIXTURES), *sys.path])
    from make_gguf_shapes import table

    assert Path(gguf_shapes.__file__).with_suffix(".json").read_text() == table(headers())


def test_every_known_model_gets_its_shapes_back():
    wrong = {}
    for model, header in headers().items():
        true = {name: tuple(shape) for name, (_, shape) in header["tensors"].items()}
        true = {name: shape for name, shape in true.items() if 0 not in shape}
        stored = {name: as_ggml_stores(shape) for name, shape in true.items()}
        restored = stored | gguf_shapes.lost_shapes(stored)
        if names := [n for n in true if restored[n] != true[n]] + [*gguf_shapes.lost_shapes(true)]:
            wrong[model] = names[0], true[names[0]], restored[names[0]]
    assert not wrong


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_file_from_stable_diffusion_cpp_has_its_true_shapes(tmp_path, prefix):
    stored = {prefix + name: t.reshape(as_ggml_stores(t.shape)) for name, t in WAN.items()}
    result = converted(wp.load(write_gguf(tmp_path / "in.gguf", None, stored)))
    assert all(result[prefix + name].equal(tensor.float()) for name, tensor in WAN.items())


def test_in_an_unknown_model_only_a_bias_changes_a_shape(tmp_path):
    shapes = {"a.weight": (64, 1, 2, 2), "a.bias": (16,), "pos_embed": (9, 32)}
    shapes |= {"transposed.weight": (64, 16, 2, 2), "transposed.bias": (16,)}
    path = write_gguf(tmp_path / "in.gguf", None, {n: noise(*s) for n, s in shapes.items()})
    result = {name: tuple(tensor.shape) for name, tensor in converted(wp.load(path)).items()}
    assert result == shapes | {"a.weight": (16, 4, 1, 2, 2)}


def test_five_dimensions_are_written_and_then_no_array_is(tmp_path):
    """stable-diffusion.cpp reads either, but not both in one file."""
    source = write(tmp_path / "wan.safetensors", WAN)
    output = wp.save(wp.quantize(wp.load(source), format="q8_0")).output
    assert {name: t.shape for name, t in read_gguf(output)[1].items()} == {
        name: t.shape for name, t in WAN.items()
    }
    assert not any("ARRAY" in kinds for kinds, _ in gguf_fields(output).values())


def test_a_file_with_an_array_has_at_most_four_dimensions(tmp_path):
    source = write_gguf(tmp_path / "in.gguf", "wan", WAN, lambda w: w.add_array("tags", [1, 2]))
    output = wp.save(wp.convert(wp.load(source)), tmp_path / "out.gguf").output
    assert read_gguf(output)[1]["patch_embedding.weight"].shape == (4096, 1, 2, 2)
    assert converted(wp.load(output))["patch_embedding.weight"].shape == (256, 16, 1, 2, 2)


def test_convert_unpacks_a_bare_parameter(tmp_path, run):
    packed = {name: (WAN[name], "Q8_0") for name in WAN if "modulation" in name or ".q." in name}
    source = write_gguf(tmp_path / "in.gguf", "wan", WAN | packed)
    (problem,) = wp.inspect(source).problems
    assert run(*problem.message.command)[0] == 0
    types, values = read_gguf(problem.message.command[-1])
    assert (types["head.modulation"], types["blocks.0.self_attn.q.weight"]) == ("F32", "Q8_0")
    assert values["head.modulation"].equal(read_gguf(source)[1]["head.modulation"])
    assert not wp.inspect(problem.message.command[-1]).problems


def test_a_long_tokenizer_takes_little_memory(tmp_path):
    count = 40_000

    def add_tokenizer(writer: gguf.GGUFWriter):
        writer.add_tokenizer_model("t5")
        writer.add_token_list([f"token{n}" for n in range(count)])
        writer.add_token_scores([-n / 1e4 for n in range(count)])
        writer.add_token_types([1] * count)

    tensors = {"enc.blk.0.attn_q.weight": noise(32, 32)}
    path = write_gguf(tmp_path / "t5.gguf", "t5encoder", tensors, add_tokenizer)
    tracemalloc.start()
    try:
        checkpoint = wp.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "spiece_model" in converted(checkpoint)
    assert peak < 500 * count
