"""The blocks that an output is written in: any order of writes gives the same file."""

import io
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from weightpress.core.disk import page_cache, sink

BLOCK = 2 * page_cache.SECTOR


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sink, "_BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(sink, "_FLUSH_BYTES", 20 * BLOCK)


@pytest.mark.parametrize("order", ["in order", "shuffled", "twice"])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_writes_with_gaps_gives_the_file(tmp_path, drive, order, seed):
    chance, path = random.Random(seed), tmp_path / "größe ☃"
    expected = bytearray(chance.randbytes(40 * BLOCK + seed))
    cuts = [0, *sorted(chance.sample(range(1, len(expected)), 100)), len(expected)]
    pieces = list(pairwise(cuts))
    for start, stop in pieces[5:-1:10]:
        expected[start:stop] = bytes(stop - start)
        pieces.remove((start, stop))
    if order != "in order":
        pieces *= 2 if order == "twice" else 1
        chance.shuffle(pieces)

    def write(piece):
        start, stop = piece
        reused = np.array(expected[start:stop], np.uint8)
        file.write(start, reused)
        reused[:] = 0
        assert file.read(start, stop - start) == expected[start:stop]

    with io.FileIO(path, "x+") as handle, sink.sink_for(handle, path) as file:
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(write, pieces))
        for start, stop in pieces:
            assert file.read(start, stop - start) == expected[start:stop]
    assert path.read_bytes() == expected


def test_small_writes_reach_the_disk_once_as_whole_blocks_in_order(tmp_path, monkeypatch):
    path, written, write = tmp_path / "file", [], sink._File.write

    def watched(self, offset, data):
        written.append((offset, len(data)))
        write(self, offset, data)

    monkeypatch.setattr(sink._File, "write", watched)
    with io.FileIO(path, "x+") as handle, sink.sink_for(handle, path) as file:
        for offset in [*range(3, 2 * BLOCK + 3, 3), 0]:
            file.write(offset, b"abc")
    assert written == [(0, BLOCK), (BLOCK, BLOCK), (2 * BLOCK, page_cache.SECTOR)]
    assert path.read_bytes() == b"abc" * (2 * BLOCK // 3 + 2)


def test_an_ordinary_drive_is_opened_past_the_cache(tmp_path):
    (path := tmp_path / "größe ☃").write_bytes(b"abc")
    if not (handle := page_cache.open_uncached(str(path), "r+")):
        pytest.skip("the temporary folder's file system has no uncached access")
    with handle:
        assert handle.readinto(sector := page_cache.aligned_bytes(page_cache.SECTOR)) == 3
    assert sector[:3].tobytes() == b"abc"
    assert page_cache.open_uncached(str(tmp_path / "missing"), "r") is None
