"""The ring that the input is read into: it gives the file's bytes once, and blocks no thread."""

import os
import random
import shutil
import subprocess
from collections import Counter

import pytest
from helpers import noise, write

import weightpress as wp
from weightpress.core.disk import page_cache, sectors
from weightpress.core.disk.read_ahead import ReadAhead
from weightpress.core.disk.reader import Extent, InputFile, Reader
from weightpress.core.saving import stream

RING = 16 * page_cache.SECTOR


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(random.Random(0).randbytes(1_000_001))
    return InputFile.at(tmp_path / "data")


@pytest.fixture
def large(tmp_path):
    shapes = {f"blocks.{n}.ffn.weight": (1024 * (n % 3 + 1), 2048) for n in range(6)}
    tensors = {name: noise(*shape, seed=len(name) + shape[0]) for name, shape in shapes.items()}
    return write(tmp_path / "m.safetensors", tensors | {"head.weight": noise(1024, 1024)})


def test_views_hold_the_files_bytes_for_as_long_as_they_are_claimed(file, drive):
    content = file.path.read_bytes()
    extents = [Extent(file, 500_001, 500_000), Extent(file, 3, 300_000)]
    ahead, held = ReadAhead(extents, RING), []
    with ahead.running():
        for extent in extents:
            for done in range(0, extent.size, 10_000):
                claim = ahead.claim(ahead.position_of(extent) + done)
                wanted = Extent(file, extent.offset + done, 10_000)
                held.append((claim, wanted, ahead.views(claim, wanted)))
                assert b"".join(map(bytes, held[-1][2])) == content[wanted.offset :][:10_000]
                if len(held) == 2:
                    claim, (_, offset, size), views = held.pop(0)
                    assert b"".join(map(bytes, views)) == content[offset : offset + size]
                    ahead.release(claim)
            ahead.release(held.pop()[0])


def test_what_it_cannot_hold_is_left_to_an_ordinary_read(file):
    ahead = ReadAhead([Extent(file, 100, 500_000)], RING)
    with ahead.running():
        claim = ahead.claim(20_000)
        assert ahead.views(claim, Extent(file, 20_100, 10))
        for offset in (0, 100, 200_000, 500_095):
            assert not ahead.views(claim, Extent(file, offset, 10))


def test_a_read_that_fails_stops_no_thread(file):
    ahead = ReadAhead([Extent(file, 0, 5000)], RING)
    file.path.unlink()
    with ahead.running():
        assert not ahead.views(ahead.claim(0), Extent(file, 0, 10))


@pytest.mark.parametrize("formats", ["fp8", "w4a8", "fp8,int8,q4_k"])
def test_each_byte_is_read_once(large, run, monkeypatch, formats):
    counts, read_runs, fill = Counter(), Reader.read_runs, sectors._fill

    def counting(function):
        def call(reader, file, offsets, runs):
            counts[file.path] += sum(run.nbytes for run in runs)
            function(reader, file, offsets, runs)

        return call

    monkeypatch.setattr(Reader, "read_runs", counting(read_runs))
    monkeypatch.setattr(sectors, "_fill", counting(fill))
    monkeypatch.setattr(stream, "_LEAD", 8 << 20)
    assert run("quantize", large, "--format", formats, "--target", "any")[0] == 0
    assert 1 <= counts[large] / large.stat().st_size < 1.1


@pytest.mark.parametrize("format", ["fp8", "int8-convrot", "q4_k"])
def test_tensors_at_odd_offsets_give_the_same_file(large, tmp_path, format):
    content, odd = large.read_bytes(), tmp_path / "odd.safetensors"
    end = 8 + int.from_bytes(content[:8], "little")
    odd.write_bytes((end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:])
    usual, shifted = (wp.save(wp.quantize(wp.load(p), format, preset="all")) for p in (large, odd))
    assert shifted.output.read_bytes() == usual.output.read_bytes()


def test_the_bytes_do_not_depend_on_the_ring(large, tmp_path, monkeypatch):
    plan = wp.quantize(wp.load(large), "nvfp4", target="any")
    whole = wp.save(plan).output.read_bytes()
    monkeypatch.setattr(stream, "_LARGEST_HELD_LAYER", 0)
    monkeypatch.setattr(stream, "_LEAD", 0)
    assert wp.save(plan, tmp_path / "small ring.safetensors").output.read_bytes() == whole
    monkeypatch.setattr(stream, "LEAST_EXTENT", 1 << 40)
    assert wp.save(plan, tmp_path / "no ring.safetensors").output.read_bytes() == whole


@pytest.mark.skipif(not shutil.which("fincore"), reason="it needs fincore, from util-linux")
@pytest.mark.parametrize("held", [0, 1 << 30], ids=["read twice", "read once"])
def test_a_job_leaves_little_in_the_systems_cache(large, monkeypatch, held):
    def cached(path):
        return int(subprocess.check_output(["fincore", "-bno", "RES", path])) / path.stat().st_size

    with large.open("r+b") as file:
        os.fsync(file.fileno())
        page_cache.forget(file.fileno())
    if cached(large) > 0.1 or not (uncached := page_cache.open_uncached(str(large), "r")):
        pytest.skip("the temporary folder is in memory, or has no uncached access")
    uncached.close()
    monkeypatch.setattr(stream, "_LEAD", 4 << 20)
    monkeypatch.setattr(stream, "_LARGEST_HELD_LAYER", held)
    output = wp.save(wp.quantize(wp.load(large), "fp8", preset="all")).output
    assert cached(large) < 0.2 and cached(output) < 0.2
