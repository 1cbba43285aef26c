"""Files as people have them, and files past the limits."""

import io
import json
import os
import tracemalloc
from contextlib import closing

import fuzz
import pytest
import torch
from headers import extend_sparsely
from helpers import block_model, converted, noise, raw, relative_error, write, write_json

import weightpress as wp
from weightpress.core.base import limits
from weightpress.core.disk.reader import absolute
from weightpress.core.weights.workers import Pool, Worker

RECIPE = 'format: int8\nlayers:\n  "blocks.1.mlp": nvfp4\n'
CONFIG = 'disable_list:\n  - "blocks.0*"\nper_layer_dtype:\n  "*": nvfp4\n'
AMAX = {f"blocks.{n}.attn.{kind}_quantizer": 0.1 for n in (0, 1) for kind in ("weight", "input")}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "tabs": lambda text: text.replace("  ", "\t").encode(),
    "capitals": lambda text: capitals(text).encode(),
    "numbers as strings": lambda text: text.replace(" 0.1", ' "1e-1"').encode(),
    "one pattern": lambda text: text.replace('\n  - "', ' "').encode(),
}


def capitals(text):
    for word in (
        "format",
        "int8",
        "nvfp4",
        "disable_list",
        "amax_values",
        "weight_map",
        "_quantizer",
    ):
        text = text.replace(word, word.upper())
    return text


def same(a, b):
    return {n: raw(t) for n, t in a.items()} == {n: raw(t) for n, t in b.items()}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_documents_as_editors_save_them(model, tmp_path, variant):
    shards = wp.save(wp.load(model), tmp_path / "shards", shard_size="200kB").output
    index = shards / "model.safetensors.index.json"
    recipe, config, artefact = (tmp_path / name for name in ("r.yaml", "c.yaml", "a.json"))
    texts = {index: index.read_text(), recipe: RECIPE, config: CONFIG}
    texts[artefact] = json.dumps({"amax_values": AMAX}, indent=2)
    results = []
    for encode in (str.encode, SAVED_AS[variant]):
        for path, text in texts.items():
            path.write_bytes(encode(text))
        source = wp.load(index)
        plans = wp.quantize(source, recipe=recipe), wp.apply_amax(source, artefact, config)
        results.append(list(map(converted, plans)))
    assert all(map(same, *results))


def test_yaml_anchors_and_merges(model, tmp_path):
    (tmp_path / "r.yaml").write_text("layers: {<<: {blocks.0: &f int8}, blocks.1.attn: *f}\n---\n")
    report = wp.save(wp.quantize(wp.load(model), recipe=tmp_path / "r.yaml"), dry_run=True)
    assert [tensor.format for tensor in report.tensors].count("int8") == 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
        (b"Entry not found", "error message"),
        (bytes(5000), "never finished"),
    ],
)
@pytest.mark.parametrize(
    "name", ["m.safetensors", "m.gguf", "m.ckpt", "m.safetensors.index.json", "r"]
)
def test_wrong_downloads_are_named(model, tmp_path, refused, data, cause, name):
    (path := tmp_path / name).write_bytes(data)
    assert cause in refused("quantize", *([model, "--recipe"] if name == "r" else []), path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value: line 1 column 1"),
        ('{"a": 1\n"b": 2}', "Expecting ',' delimiter: line 2 column 1"),
        ("```json\n{}", "Expecting value: line 1 column 1"),
        ('{"amax_values": {"blocks.0.attn.weight_quantizer": null}}', "its amax is None"),
    ],
)
def test_a_broken_artefact_names_the_cause(model, tmp_path, refused, text, cause):
    (artefact := tmp_path / "a.json").write_text(text)
    assert cause in refused("apply-amax", model, "--artefact", artefact)


def test_a_cut_file_says_by_how_much_and_a_lora_that_it_is_one(model, tmp_path, refused):
    model.write_bytes(model.read_bytes()[:-12345])
    assert "by 12,345 bytes" in refused("quantize", model)
    lora = {f"blocks.0.a.lora_{side}.weight": noise(256, 256) for side in "AB"}
    assert "LoRA, not a model" in refused("quantize", write(tmp_path / "l.safetensors", lora))


def test_hugging_face_cache_of_links(model, tmp_path):
    blobs = wp.save(wp.load(model), tmp_path / "blobs", shard_size="200kB").output
    write_json(blobs / "config.json", {"a": 1})
    (snapshot := tmp_path / "snapshots" / "0123abcd").mkdir(parents=True)
    for number, path in enumerate(sorted(blobs.iterdir())):
        path.rename(blobs / f"{number:040x}")
        try:
            (snapshot / path.name).symlink_to(os.path.join("..", "..", "blobs", f"{number:040x}"))
            (snapshot / path.name).stat()
        except OSError:
            pytest.skip("this account cannot make links")
    output = wp.save(wp.quantize(wp.load(snapshot)), tmp_path / "out").output
    assert json.loads((output / "config.json").read_text()) == {"a": 1}
    assert same(converted(wp.load(output)), converted(wp.quantize(wp.load(model))))


def test_long_and_foreign_paths_and_capital_extensions(model, tmp_path, run):
    folder = tmp_path.joinpath(*["模型 é [1] {x}" + "n" * 70] * 4)
    absolute(folder).mkdir(parents=True)
    absolute(source := folder / ("Ü" * 100 + ".SAFETENSORS")).write_bytes(model.read_bytes())
    output = folder / "OUT.SafeTensors"
    assert run("quantize", source, "-o", output, "--report", folder / "r.HTML")[0] == 0
    assert same(converted(wp.load(output)), converted(wp.quantize(wp.load(model))))


def test_a_read_only_folder(tmp_path, run, refused, monkeypatch):
    source = write(tmp_path / "locked" / "m.safetensors", block_model())
    make = os.mkdir

    def refuse(path, *arguments):  # Permissions do not stop root, nor do they on Windows.
        if source.parent.name in str(path):
            raise PermissionError(13, "Permission denied")
        make(path, *arguments)

    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setattr("pathlib.Path.mkdir", lambda path, **_: os.path.isdir(path) or refuse(path))
    source.chmod(0o444)
    assert "another folder with -o" in refused("quantize", source)
    assert run("quantize", source, "-o", tmp_path / "out.safetensors")[0] == 0


def test_an_index_cannot_name_the_files_that_we_write(model, tmp_path):
    (folder := tmp_path / "in").mkdir()
    names = dict.fromkeys(block_model(), "__init__.pyw")
    model.rename(folder / "__init__.pyw")
    write_json(folder / "model.safetensors.index.json", {"weight_map": names})
    output = wp.save(wp.load(folder), tmp_path / "out").output
    assert {path.suffix for path in output.iterdir()} == {".safetensors", ".json"}


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (lambda: '{"a":[' + "[]," * 3_000_000 + "[]]}", "objects and lists"),
        (lambda: '{"a":[' + "0," * 7_000_000 + "0]}", "6,000,000 values"),
        (lambda: '{"a":' + "[" * 500_000, "nested too deeply"),
    ],
)
def test_a_header_past_a_limit_is_refused_in_little_memory(tmp_path, refused, header, cause):
    path = fuzz.write(tmp_path / "m.safetensors", {}, dump=lambda _: header().encode())
    error, peak = peak_of(lambda: refused("inspect", path))
    assert cause in error and peak < 100e6


def test_brackets_in_text_do_not_count(tmp_path):
    text = '\\"[{,' * 2_000_000
    assert wp.load(fuzz.write(tmp_path / "m.safetensors", {}, {"a": text})).metadata["a"] == text


def test_counts_and_lengths(model, tmp_path, refused, monkeypatch):
    named = fuzz.write(tmp_path / "n.safetensors", {"n" * 1001: b"1"})
    assert "1,000 characters" in refused("inspect", named)
    assert "10,000 shards" in refused("inspect", write(tmp_path / "m-1-of-999999.safetensors", {}))
    wide = write(
        tmp_path / "w.safetensors", {"w": torch.zeros(1, 2**22 + 1, dtype=torch.float8_e5m2)}
    )
    assert "values in a row" in refused("dequantize", wide)
    monkeypatch.setattr(limits, "TENSORS", 6)  # The model's own number; scales add to it.
    assert "fp8_scaled.safetensors: it has more than 6 tensors" in refused("quantize", model)
    monkeypatch.setattr(limits, "TENSORS", 5)
    assert "model_a.safetensors: it has more than 5 tensors" in refused("inspect", model)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LAUGHS + "disable_list: *a60", "not text"),
        ("disable_list: " + "[" * 500, "nested too deeply"),
        ("disable_list: &a [*a]", "recursive"),
        ("disable_list: !!python/object/apply:os.getcwd []\nper_layer_dtype: x", "'x' is unknown"),
        ("disable_list: '((a{1000}){1000}){1000}'", "counted repeats"),
        ("disable_list: '(b|.|..|[^x])+(.|..)+(.|..)+\\d\\1$'", "takes too long"),
    ],
    ids=range(6),
)
def test_a_costly_config_is_refused(model, tmp_path, refused, text, cause):
    amax = AMAX | {"b" * 200 + "1x.weight_quantizer": 1}
    artefact = write_json(tmp_path / "a.json", {"amax_values": amax})
    (config := tmp_path / "c.yaml").write_text(text)
    assert cause in refused("apply-amax", model, "--artefact", artefact, "--config", config)


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_damage_gives_only_our_own_errors(target, tmp_path):
    accepted = sum(fuzz.trial(target, seed, tmp_path) for seed in range(200))
    assert 0 < accepted < 200


def test_rows_beyond_4_gib_and_2_to_the_31_elements(tmp_path):
    """Only the last rows are written and read; benchmarks/large.py converts such a file whole."""
    (rows, width), last, path = (131_200, 16_384), noise(4, 16_384), tmp_path / "m.safetensors"
    entry = {"dtype": "BF16", "shape": [rows, width], "data_offsets": [0, 2 * rows * width]}
    fuzz.write(path, {}, dump=lambda _: json.dumps({"blocks.0.a.weight": entry}).encode())
    with io.FileIO(path, "r+") as handle:
        extend_sparsely(handle, path.stat().st_size + 2 * (rows - 4) * width)
        handle.write(raw(last)[2])
    (layer,) = wp.quantize(wp.load(path), "int8").plan().weights.values()
    with closing(Worker(Pool("numba"))) as worker:
        result = torch.from_numpy(layer.float32(range(rows - 4, rows), worker))
    path.unlink()
    assert relative_error(result, last) < 0.012
    assert layer.layout["weight"].span(range(rows - 4, rows), rows)[0] == (rows - 4) * width > 2**31
