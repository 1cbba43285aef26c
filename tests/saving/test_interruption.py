"""Failures and crashes at every step of a save, resuming, and two runs at once."""

import errno
import io
import itertools
import json
import os
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import noise, write
from kills import JOBS, Job, contents, kill_at_random

import weightpress as wp
from weightpress.core.disk import journal, sink, staging


@pytest.fixture(params=JOBS)
def job(request, tmp_path):
    return Job(tmp_path, request.param)


@pytest.fixture
def sharded(tmp_path):
    return Job(tmp_path, "folder")


@contextmanager
def before_each_step(action):
    """Calls ``action(step)`` before every write, flush and rename, one at a time."""
    lock = threading.Lock()

    def watched(step, function):
        def call(*arguments):
            with lock:
                action(step)
                return function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            io, "FileIO", type("W", (io.FileIO,), {"write": watched("write", io.FileIO.write)})
        )
        patch.setattr(sink, "_BLOCK_BYTES", 1 << 15)
        # Which blocks are written twice depends on the threads' order, and the steps must not vary.
        patch.setattr(sink, "_MOST_UNFINISHED", 1000)
        patch.setattr(os, "fsync", watched("flush", os.fsync))
        patch.setattr(os, "replace", watched("rename", os.replace))
        yield


def copy_without_locks(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(staging.LOCK_NAME))


def crash_images(job, **options):
    """The destination as a kill before each step would leave it."""
    images = []

    def photograph(step):
        images.append(job.folder.with_name(f"image{len(images)}"))
        copy_without_locks(job.folder, images[-1])

    with before_each_step(photograph):
        job.run(**options)
    return images


def restore(job, image):
    shutil.rmtree(job.folder)
    copy_without_locks(image, job.folder)


@pytest.mark.parametrize(
    ("kind", "lasting"), [(errno.ENOSPC, False), (errno.EIO, True), (KeyboardInterrupt, False)]
)
def test_every_step_fails_in_turn(job, kind, lasting):
    failed = Counter()
    for nth in itertools.count():
        job.reset()
        steps = []

        def fail(step, steps=steps, nth=nth):
            steps.append(step)
            if len(steps) == nth + 1 or (lasting and len(steps) > nth):
                raise kind if kind is KeyboardInterrupt else OSError(kind, os.strerror(kind))

        try:
            with before_each_step(fail):
                job.run()
        except (wp.WeightpressError, KeyboardInterrupt) as error:
            assert kind is KeyboardInterrupt or os.strerror(kind) in str(error)
            failed[steps[nth]] += 1
            if not lasting:  # Else it cannot undo its renames either, which is like a crash.
                whole = job.judge() == "old" or (not job.shard_size and kind is KeyboardInterrupt)
                assert whole and not list(job.folder.glob(".*"))
            else:
                job.judge()
                job.recover()
        else:  # It was past the last step, or only the flush of a folder failed.
            assert job.judge() == "new" and steps[nth : nth + 1] in ([], ["flush"])
            if nth >= len(steps):
                break
    assert failed.keys() == {"write", "flush", "rename"}


def test_a_crash_before_every_step(job):
    outcomes = Counter()
    for image in crash_images(job):
        restore(job, image)
        outcomes[state := job.judge()] += 1
        if state == "swapping":  # Any later run finishes that first, even one that then refuses.
            with pytest.raises(wp.WeightpressError, match="exists already"):
                wp.save(wp.load(job.source), job.output)
            assert job.judge() == "new"
        outcomes["resumed"] += job.recover()
    assert outcomes["old"] and bool(job.shard_size) == bool(
        outcomes["resumed"] * outcomes["swapping"]
    )


def test_real_kills(job):
    outcomes = kill_at_random(job, 2)
    assert outcomes["old"] + outcomes["new"] + outcomes["swapping"] == 2


def half_done(job):
    restore(job, next(i for i in crash_images(job) if len(list(i.glob("*/*.done"))) == 2))


def test_resuming_skips_the_finished_shards(sharded):
    half_done(sharded)
    seen = []
    assert "resumed from 2 shards" in str(sharded.run(progress=lambda done, _: seen.append(done)))
    assert min(filter(None, seen)) > 2 * 256 * 512 and sharded.judge() == "new"


@pytest.mark.parametrize("change", ["input", "format", "effort", "shard"])
def test_no_resuming_after_a_change(sharded, change):
    half_done(sharded)
    if change == "input":
        os.utime(sharded.source, (1, 1))
    for shard in sharded.folder.glob("*/*.partial") if change == "shard" else ():
        shard.write_bytes(b"damaged")
    options = {"format": {"format": "int8-convrot"}, "effort": {"effort": "best"}}.get(change, {})
    plan = wp.quantize(wp.load(sharded.source), **{"format": "int8"} | options)
    report = wp.save(plan, sharded.output, shard_size=sharded.shard_size, overwrite=True)
    assert "resumed" not in str(report) and not list(sharded.folder.glob(".*"))


def test_resuming_minds_a_loras_strength(sharded, tmp_path):
    lora = {
        "blocks.0.a.lora_up.weight": noise(256, 2),
        "blocks.0.a.lora_down.weight": noise(2, 512),
    }
    lora = write(tmp_path / "lora.safetensors", lora)

    def run(strength=1.0):
        plan = wp.quantize(wp.apply_lora(wp.load(sharded.source), lora, strength))
        return wp.save(plan, sharded.output, shard_size="150kB", overwrite=True)

    sharded.run = run
    image = next(i for i in crash_images(sharded) if len(list(i.glob("*/*.done"))) == 2)
    for strength, is_resumed in ((1.0, True), (0.5, False)):
        restore(sharded, image)
        assert ("resumed from 2 shards" in str(run(strength))) == is_resumed


def test_a_run_to_another_name_clears_rubbish_but_not_shards(sharded):
    half_done(sharded)
    (rubbish := sharded.folder / ".weightpress-0badf00d").mkdir()
    (rubbish / "0.partial").write_text("left by a killed run")
    wp.save(wp.load(sharded.source), sharded.folder / "other.safetensors")
    assert not rubbish.exists() and len(list(sharded.folder.glob("*/*.partial"))) == 2


def test_two_runs_do_not_mix(job):
    refusals = []

    def intrude(done, total):
        with pytest.raises(wp.WeightpressError, match="another run is writing it") as refusal:
            wp.save(wp.load(job.source), job.output, shard_size=job.shard_size, overwrite=True)
        wp.save(wp.load(job.source), job.folder / "other.safetensors").output.unlink()
        refusals.append(refusal)

    job.run(progress=lambda done, total: refusals or intrude(done, total))
    assert refusals and job.judge() == "new"


def test_a_file_system_without_locks(job, monkeypatch):
    def refuse(descriptor, blocking):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.lock_descriptor", refuse)
    job.recover()


@pytest.mark.parametrize("name", ["../source/config.json", "..", "/"])
def test_a_journal_cannot_reach_outside(sharded, name):
    half_done(sharded)
    (work,), before = sharded.folder.glob(".*"), contents(sharded.source.parent)
    (work / journal.NAME).write_text(json.dumps({"old": [name], "new": []}))
    with pytest.raises(wp.WeightpressError, match="journal is damaged"):
        sharded.run()
    assert contents(sharded.source.parent) == before


def test_a_lora_that_changes_during_the_run(job, tmp_path):
    lora = write(tmp_path / "lora.safetensors", {"blocks.0.a.diff": noise(256, 512)})
    plan = wp.apply_lora(wp.load(job.source), lora)
    with (
        before_each_step(lambda step: step == "flush" and os.utime(lora, (1, 1))),
        pytest.raises(wp.WeightpressError, match=r"lora\.safetensors: the file changed"),
    ):
        wp.save(plan, job.output, overwrite=True)
    assert job.judge() == "old"


@pytest.mark.skipif(os.name != "nt", reason="only Windows refuses to replace an open file")
def test_an_output_that_is_open(job):
    name = next(name for name in job.old if name.endswith((".safetensors", ".gguf")))
    with (
        Path(job.folder / name).open("rb"),
        pytest.raises(wp.WeightpressError, match="has it open"),
    ):
        job.run()
    assert job.judge() == "old"
