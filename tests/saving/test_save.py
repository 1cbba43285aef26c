import dataclasses
import json
import os
import shutil
import threading
import tracemalloc

import pytest
import torch
from helpers import (
    block_model,
    metadata_of,
    noise,
    raw,
    read,
    relative_error,
    without_origin,
    write,
    write_json,
)

import weightpress as wp
from weightpress import kernels
from weightpress.core.disk import sink
from weightpress.core.disk.reader import Reader


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_planning_is_lazy_and_changes_nothing(model, monkeypatch):
    source = wp.load(model)
    monkeypatch.delattr(Reader, "read")
    planned = wp.dequantize(wp.quantize(source))
    assert wp.save(planned, dry_run=True).backend is None
    assert names_in(model.parent) == [model.name]
    assert not any(weight.format.quantized for weight in source.plan().weights.values())
    with pytest.raises(dataclasses.FrozenInstanceError):
        source.steps = ()
    with pytest.raises(TypeError):
        source.metadata["key"] = "value"


def test_dry_run_gives_the_exact_size(model):
    planned = wp.quantize(wp.load(model))
    assert wp.save(planned, dry_run=True).output_bytes == wp.save(planned).output.stat().st_size


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_same_bytes_on_every_backend_and_chunk_size(model, tmp_path, backend_name, request, format):
    planned = wp.quantize(wp.load(model), format, effort="fast")
    first = wp.save(planned, tmp_path / "a.safetensors", backend="numba").output
    request.getfixturevalue("small_chunks")
    second = wp.save(planned, tmp_path / "b.safetensors", backend=backend_name).output
    assert first.read_bytes() == second.read_bytes()


def test_a_search_has_the_same_bytes_at_every_chunk_size_and_the_same_error_on_every_backend(
    model, tmp_path, backend_name, request
):
    planned = wp.quantize(wp.load(model), "nvfp4", effort="best")
    reference = wp.save(planned, backend="torch")
    first = wp.save(planned, tmp_path / "a.safetensors", backend=backend_name)
    request.getfixturevalue("small_chunks")
    second = wp.save(planned, tmp_path / "b.safetensors", backend=backend_name)
    assert first.output.read_bytes() == second.output.read_bytes()
    assert first.error == pytest.approx(reference.error, rel=1e-3)


def test_chained_steps_equal_saved_steps_and_report_the_whole_error(model, small_chunks):
    planned = wp.quantize(wp.load(model), "nvfp4")
    stepwise = wp.save(wp.dequantize(wp.load(wp.save(planned).output)))
    chained = wp.save(wp.dequantize(planned))
    assert without_origin(chained.output) == without_origin(stepwise.output)
    name = chained.worst.name
    error = relative_error(read(chained.output)[name], read(model)[name])
    assert chained.worst.error == pytest.approx(error, rel=1e-4)


def test_memory_does_not_grow_with_a_layer(tmp_path, model, monkeypatch):
    """The limits are lowered, so that a layer of 67 MB is too large to be held whole."""
    monkeypatch.setattr("weightpress.kernels.cpu._MOST_THREADS", 2)
    monkeypatch.setattr("weightpress.core.saving.stream._LARGEST_HELD_LAYER", 32 << 20)
    monkeypatch.setattr("weightpress.core.saving.stream._LEAD", 1 << 20)
    monkeypatch.setattr(sink, "_BLOCK_BYTES", 1 << 18)
    wp.save(wp.quantize(wp.load(model)), backend="numba")
    large = noise(8192, 4096)
    source = write(tmp_path / "l.safetensors", {"blocks.0.fc.weight": large, "kept": large})
    tracemalloc.start()
    wp.save(wp.quantize(wp.load(source)), backend="numba")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 2


def test_shards_have_an_index_and_keep_layers_together(model, tmp_path):
    planned = wp.quantize(wp.load(model))
    wp.save(planned, tmp_path / "out" / "x.safetensors", shard_size="140kB")
    index = json.loads((tmp_path / "out" / "x.safetensors.index.json").read_text())
    shards = {name: read(tmp_path / "out" / name) for name in set(index["weight_map"].values())}
    assert sorted(shards) == [f"x-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    merged = {name: shards[file][name] for name, file in index["weight_map"].items()}
    whole = read(wp.save(planned).output)
    assert {n: raw(t) for n, t in merged.items()} == {n: raw(t) for n, t in whole.items()}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in whole.values())
    for name, shard in shards.items():
        header = metadata_of(tmp_path / "out" / name).get(
            "_quantization_metadata", '{"layers": []}'
        )
        for layer in json.loads(header)["layers"]:
            assert {f"{layer}.weight", f"{layer}.weight_scale"} <= shard.keys()


def test_a_folder_gets_the_models_config_and_tokenizer(tmp_path):
    source = write(tmp_path / "in" / "model.safetensors", block_model()).parent
    write_json(source / "config.json", {"hidden": 1, "quantization_config": {}})
    for name in ("tokenizer.json", "merges.txt", "pytorch_model.bin", ".gitattributes"):
        (source / name).write_text(name)
    out = wp.save(wp.quantize(wp.load(source)), tmp_path / "out").output
    assert names_in(out) == ["config.json", "merges.txt", "model.safetensors", "tokenizer.json"]
    assert json.loads((out / "config.json").read_text()) == {"hidden": 1}
    assert (out / "merges.txt").read_text() == "merges.txt"


def test_overwriting_a_folder_leaves_no_stale_shard(model, tmp_path, refused):
    planned, out = wp.quantize(wp.load(model)), tmp_path / "out"
    wp.save(planned, out, shard_size="100kB")
    (out / "notes.txt").write_text("mine")
    assert "exists already" in refused("quantize", model, "-o", out)
    wp.save(planned, out, overwrite=True)
    assert names_in(out) == ["model.safetensors", "notes.txt"]


def test_existing_output(model, tmp_path, refused, run):
    output = tmp_path / "model_a_fp8_scaled.safetensors"
    output.write_text("old")
    assert "--overwrite" in refused("quantize", model)
    assert run("quantize", model, "--overwrite")[0] == 0
    assert "blocks.0.attn.weight_scale" in read(output)


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_output_that_is_the_input(model, tmp_path, refused, link):
    output = tmp_path / "link.safetensors" if link else model
    try:
        link and link(model, output)
    except OSError:
        pytest.skip("this account cannot make links")
    if not output.exists():
        pytest.skip("links do not work here")
    assert "the output is the input" in refused("quantize", model, "-o", output, "--overwrite")


def test_output_folder_that_is_the_input(model, tmp_path, refused):
    assert "is the input" in refused("quantize", tmp_path, "-o", tmp_path, "--overwrite")
    assert "not a folder" in refused("quantize", model, "-o", write_json(tmp_path / "file", {}))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "infinity")])
def test_nan_or_infinity(tmp_path, refused, backend_name, small_chunks, format, value, word):
    tensors = block_model()
    tensors["blocks.1.mlp.weight"][200, 7] = value
    source = write(tmp_path / "m.safetensors", tensors)
    flags = ["--format", format, "--backend", backend_name, "-o", tmp_path / "new" / "deep"]
    error = refused("quantize", source, *flags)
    assert f"'blocks.1.mlp.weight': found {word} at [200, 7] while quantizing" in error


def test_too_little_space_is_found_first(model, refused, monkeypatch):
    usage = shutil.disk_usage(model.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "but 1.00 kB is free" in refused("quantize", model)


def test_a_file_that_the_library_rejects_gets_no_name(model, refused, monkeypatch):
    write_at = sink.Sink.write
    monkeypatch.setattr(sink.Sink, "write", lambda s, at, data: at and write_at(s, at, data))
    assert "the safetensors library cannot open" in refused("quantize", model)


@pytest.mark.parametrize("when", ["start", "end"])
def test_cancelling_leaves_no_file_and_no_thread(model, when):
    def progress(done, total):
        if when == "start" or done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wp.save(wp.quantize(wp.load(model)), progress=progress)
    assert names_in(model.parent) == [model.name]
    assert not [thread for thread in threading.enumerate() if "weightpress" in thread.name]


@pytest.mark.parametrize("when", ["before", "during"])
def test_an_input_that_changes(model, when):
    def touch(done=1, total=1):
        if done == total:
            os.utime(model, (1, 1))

    planned = wp.quantize(wp.load(model))
    if when == "before":
        touch()
    with pytest.raises(wp.WeightpressError, match="changed after it was opened"):
        wp.save(planned, progress=touch)
    assert names_in(model.parent) == [model.name]


def test_without_numba_auto_says_so_and_a_named_backend_fails(model, refused, monkeypatch):
    def broken():
        raise ImportError("Numba needs NumPy 2.0 or less")

    monkeypatch.setitem(kernels.BACKENDS, "numba", broken)
    monkeypatch.setitem(kernels.BACKENDS, "triton", broken)
    assert "needs NumPy 2.0" in refused("quantize", model, "--backend", "numba")
    report = wp.save(wp.quantize(wp.load(model)))
    assert report.backend.startswith("torch") and "numba does not run here" in str(report)
