"""The mechanisms that make a file of very many small layers quick to convert."""

import errno
import io
import json
import os
import threading

import numpy as np
import pytest
from helpers import noise, write

import weightpress as wp
from weightpress.core.containers.safetensors import make_header
from weightpress.core.formats.scaled import scale_for
from weightpress.core.saving import stream
from weightpress.core.weights import workers
from weightpress.core.weights.encoded import Encoded

COUNT = 4 * workers._BATCH


@pytest.fixture
def layers():
    return {f"blocks.{n:03}.a.weight": noise(32, 64, seed=n) for n in range(COUNT)}


def quantized(path, format="fp8"):
    return wp.quantize(wp.load(path), format, preset="all")


def test_one_thread_encodes_a_long_run_of_small_layers(tmp_path, layers, monkeypatch):
    threads, encode = set(), Encoded.encode

    def watched(self, rows, worker):
        threads.add(threading.get_ident())
        return encode(self, rows, worker)

    monkeypatch.setattr(Encoded, "encode", watched)
    wp.save(quantized(write(tmp_path / "m.safetensors", layers)))
    assert len(threads) == 1


def test_large_layers_and_those_with_an_earlier_step_are_not_small(tmp_path):
    tensors = {"a.weight": noise(32, 64), "b.weight": noise(256, 256)}
    once = quantized(write(tmp_path / "m.safetensors", tensors))
    twice = wp.quantize(once, "int8", preset="all")
    assert [stream._is_small(weight) for weight in once.plan().weights.values()] == [True, False]
    assert not any(map(stream._is_small, twice.plan().weights.values()))


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "w4a8"])
def test_the_result_is_the_same_without_the_shortcuts(tmp_path, layers, monkeypatch, format):
    layers = {name: layer.repeat(1, 4) for name, layer in layers.items()}
    layers |= {"blocks.100.b.weight": noise(256, 256), "blocks.200.a.bias": noise(33)}
    checkpoint = quantized(write(tmp_path / "m.safetensors", layers), format)
    calls = []
    quick = wp.save(checkpoint, tmp_path / "a.safetensors", progress=lambda *c: calls.append(c))
    monkeypatch.setattr(stream, "_SMALL_VALUES", 0)
    plain = wp.save(checkpoint, tmp_path / "b.safetensors")
    assert quick.output.read_bytes() == plain.output.read_bytes()
    assert quick.tensors == plain.tensors
    done, total = calls[-1]
    assert done == total == sum(tensor.bytes for tensor in quick.tensors)


def test_a_damaged_layer_in_a_run_of_small_ones_is_named(tmp_path, layers):
    layers["blocks.100.a.weight"][3, 5] = float("nan")
    source = write(tmp_path / "m.safetensors", layers)
    with pytest.raises(wp.WeightpressError, match=r"blocks\.100\.a\.weight.*NaN at \[3, 5\]"):
        wp.save(quantized(source))
    assert list(tmp_path.iterdir()) == [source]


def test_a_full_disk_is_reported_when_the_last_block_is_written(tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = write(tmp_path / "m.safetensors", {"a.weight": noise(32, 64)})
    monkeypatch.setattr(io, "FileIO", Full)
    with pytest.raises(wp.WeightpressError, match=os.strerror(errno.ENOSPC)):
        wp.save(quantized(source))
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("metadata", [{}, {'"é\n': "\\ ☃"}])
@pytest.mark.parametrize("names", [[], ['a"\\\t', "ü.{weight}", ""]])
def test_the_header_is_compact_json_whatever_the_names(names, metadata):
    expected = {"__metadata__": metadata} if metadata else {}
    for n, name in enumerate(names):
        expected[name] = {"dtype": "U8", "shape": [2, 3], "data_offsets": [6 * n, 6 * n + 6]}
    header = make_header([(name, "U8", (2, 3)) for name in names], metadata)
    text = json.dumps(expected, separators=(",", ":"), ensure_ascii=False)
    assert header.data[8:].rstrip() == text.encode()


@pytest.mark.parametrize("amax", [0.0, 1e-50, 1e-40, 0.1, 3e38, float("inf"), float("nan")])
def test_one_amax_gets_the_scale_that_it_would_in_an_array(amax):
    assert scale_for(amax, 448.0).tobytes() == scale_for(np.array([amax]), 448.0).tobytes()
