"""The ring that the input is read into: it gives the file's bytes once, and blocks no thread."""

import os
import random
import sys
from collections import Counter

import pytest
from helpers import noise, write

import weightpress as wp
from weightpress.core.disk import page_cache, read_ahead
from weightpress.core.disk.read_ahead import ReadAhead
from weightpress.core.disk.reader import Extent, InputFile, Reader
from weightpress.core.saving import stream


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_PIECE", 100)
    (tmp_path / "data").write_bytes(random.Random(0).randbytes(20_000))
    return InputFile.at(tmp_path / "data")


@pytest.fixture
def large(tmp_path):
    shapes = {f"blocks.{n}.ffn.weight": (1024 * (n % 3 + 1), 2048) for n in range(6)}
    tensors = {name: noise(*shape, seed=len(name) + shape[0]) for name, shape in shapes.items()}
    return write(tmp_path / "m.safetensors", tensors | {"head.weight": noise(1024, 1024)})


def test_views_hold_the_files_bytes_for_as_long_as_they_are_claimed(file):
    content, extents = file.path.read_bytes(), [Extent(file, 9001, 7777), Extent(file, 3, 5000)]
    ahead, held = ReadAhead(extents, 1024), []
    with ahead.running():
        for extent in extents:
            for done in range(0, extent.size - 230, 230):
                claim = ahead.claim(ahead.position_of(extent) + done)
                wanted = Extent(file, extent.offset + done, 230)
                held.append((claim, wanted, ahead.views(claim, wanted)))
                if len(held) == 2:
                    claim, (_, offset, size), views = held.pop(0)
                    assert b"".join(map(bytes, views)) == content[offset : offset + size]
                    ahead.release(claim)
            ahead.release(held.pop()[0])


def test_what_it_cannot_hold_is_left_to_an_ordinary_read(file):
    ahead = ReadAhead([Extent(file, 100, 10_000)], 1024)
    with ahead.running():
        claim = ahead.claim(2000)
        assert ahead.views(claim, Extent(file, 2100, 10))
        for offset in (0, 100, 5000, 10_095):
            assert not ahead.views(claim, Extent(file, offset, 10))


def test_a_read_that_fails_stops_no_thread(file):
    ahead = ReadAhead([Extent(file, 0, 5000)], 1024)
    file.path.unlink()
    with ahead.running():
        assert not ahead.views(ahead.claim(0), Extent(file, 0, 10))


@pytest.mark.parametrize("formats", ["fp8", "w4a8", "fp8,int8,q4_k"])
def test_each_byte_is_read_once(large, run, monkeypatch, formats):
    counts, read_runs = Counter(), Reader.read_runs

    def counting(self, file, offsets, runs):
        counts[file.path] += sum(run.nbytes for run in runs)
        read_runs(self, file, offsets, runs)

    monkeypatch.setattr(Reader, "read_runs", counting)
    monkeypatch.setattr(stream, "_LEAD", 8 << 20)
    assert run("quantize", large, "--format", formats, "--target", "any")[0] == 0
    assert 1 <= counts[large] / large.stat().st_size < 1.1


def test_the_bytes_do_not_depend_on_the_ring(large, tmp_path, monkeypatch):
    plan = wp.quantize(wp.load(large), "nvfp4", target="any")
    whole = wp.save(plan).output.read_bytes()
    monkeypatch.setattr(stream, "_LARGEST_HELD_LAYER", 0)
    monkeypatch.setattr(stream, "_LEAD", 0)
    assert wp.save(plan, tmp_path / "small ring.safetensors").output.read_bytes() == whole
    monkeypatch.setattr(stream, "LEAST_EXTENT", 1 << 40)
    assert wp.save(plan, tmp_path / "no ring.safetensors").output.read_bytes() == whole


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes this advice")
def test_the_system_is_told_to_forget_what_has_been_used(large, monkeypatch):
    forgotten = Counter()

    def forget(descriptor, offset=0, size=0):
        forgotten[os.fstat(descriptor).st_ino] += size

    monkeypatch.setattr(page_cache, "forget", forget)
    monkeypatch.setattr(stream, "_LEAD", 0)
    wp.save(wp.quantize(wp.load(large), "int8", target="any"))
    assert forgotten[large.stat().st_ino] > large.stat().st_size / 3
