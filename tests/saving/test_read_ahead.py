import threading
import time

import pytest
from helpers import noise, raw, write

import weightpress as wp
from weightpress.core.disk import read_ahead
from weightpress.core.disk.reader import Extent, InputFile, Reader


@pytest.fixture
def fetched(monkeypatch):
    """The offsets that the thread reads, in pieces of 1,000 bytes and up to 3,000 ahead."""
    offsets = []

    class Watched(Reader):
        def read(self, file, offset, count):
            offsets.append(offset)
            return super().read(file, offset, count)

    for name, value in {"Reader": Watched, "_PIECE": 1000, "_LEAD": 3000}.items():
        monkeypatch.setattr(read_ahead, name, value)
    return offsets


def reach(fetched, count):
    deadline = time.monotonic() + 30
    while len(fetched) < count and time.monotonic() < deadline:
        time.sleep(0.001)


def test_it_keeps_its_lead_and_skips_what_is_small_or_used(model, fetched):
    file = InputFile.at(model)
    sizes = {50_000: 2000, 10: 500, 20_000: 30_000}
    ahead = read_ahead.ReadAhead([Extent(file, *extent) for extent in sizes.items()])
    with ahead.running():
        reach(fetched, 3)
        ahead.advance(10_500)
        reach(fetched, 6)
    assert fetched == [50_000, 51_000, 20_000, 28_000, 29_000, 30_000]


def test_a_job_announces_what_it_converts_and_uses_it_up(tmp_path, monkeypatch, small_chunks):
    made, start = [], read_ahead.ReadAhead.__init__
    monkeypatch.setattr(
        read_ahead.ReadAhead, "__init__", lambda self, e: made.append((self, e)) or start(self, e)
    )
    layer = noise(256, 256)
    source = write(tmp_path / "m.safetensors", {"blocks.0.a.weight": layer, "kept": noise(99)})
    wp.save(wp.quantize(wp.load(source)))
    ((ahead, ((_, offset, size),)),) = made
    assert source.read_bytes()[offset:][:size] == raw(layer)[-1] and ahead._used == size


def test_a_file_that_is_gone_is_left_for_the_job_to_report(model, fetched, monkeypatch):
    faults, file = [], InputFile.at(model)
    monkeypatch.setattr(threading, "excepthook", faults.append)
    model.unlink()
    with read_ahead.ReadAhead([Extent(file, 0, 5000)]).running():
        reach(fetched, 1)
    assert fetched == [0] and not faults


@pytest.mark.parametrize("name", ["weightpress", "weightpress-read", "weightpress-flush"])
def test_ctrl_c_as_a_thread_starts_leaves_none_running(model, fetched, monkeypatch, name):
    start, before = threading.Thread.start, set(threading.enumerate())

    def interrupted(thread):
        thread.daemon = True  # So that a failure does not hang pytest.
        start(thread)
        if thread.name == name:
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        wp.save(wp.quantize(wp.load(model)))
    assert set(threading.enumerate()) <= before and list(model.parent.iterdir()) == [model]
