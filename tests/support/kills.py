"""Kill conversions at random moments, and look at what they leave.

python tests/support/kills.py 200     (the tests run the first few)
"""

import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import weightpress as wp

INDEX = "model.safetensors.index.json"
JOBS = {
    "file": ("out/m.safetensors", None, None),
    "folder": ("out", "300kB", "150kB"),
    "gguf": ("out/m.gguf", None, None),
}
"""The output, and the shard sizes of the old one and the new."""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


class Job:
    """A conversion that replaces an older output of other numbers."""

    def __init__(self, base, kind, layers=4):
        self.source, self.folder = base / "source" / "model.safetensors", base / "out"
        self.output, (_, old_size, self.shard_size) = base / JOBS[kind][0], JOBS[kind]
        self.format = "q4_k" if kind == "gguf" else "int8"
        self.source.parent.mkdir()
        values = np.random.default_rng(0).standard_normal((layers, 256, 512)).astype(np.float16)
        save_file({f"blocks.{n}.a.weight": values[n] for n in range(layers)}, self.source)
        self.source.with_name("config.json").write_text("{}")
        self.report = self.run()
        self.new = contents(self.folder)
        wp.save(wp.quantize(wp.load(self.source)), self.output, shard_size=old_size, overwrite=True)
        self.old = contents(self.folder)

    def run(self, started=None, **options):
        plan = wp.quantize(wp.load(self.source), self.format)
        options |= {"progress": lambda done, total: started.send(0)} if started else {}
        return wp.save(plan, self.output, shard_size=self.shard_size, overwrite=True, **options)

    def reset(self):
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        for name, data in self.old.items():
            (self.folder / name).write_bytes(data)

    def judge(self):
        """What a crash left: the old set, the new, or whole files of one set and no index."""
        found = contents(self.folder)
        if found in (self.old, self.new):
            return "old" if found == self.old else "new"
        assert self.shard_size and INDEX not in found, sorted(found)
        assert found.items() <= self.old.items() or found.items() <= self.new.items()
        return "swapping"

    def recover(self):
        """The next run gives the right result and leaves nothing else. Whether it resumed."""
        report = self.run()
        assert contents(self.folder) == self.new
        assert {path.name for path in self.folder.iterdir()} == self.new.keys()
        errors = [[round(t.error, 9) for t in one.tensors] for one in (report, self.report)]
        assert errors[0] == errors[1]
        return "resumed" in str(report)


def start(job):
    """Gives the process once it has begun to write."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_warm_run, args=(job, theirs))
    process.start()
    assert ours.poll(300), "the conversion did not start"
    return process, ours


def _warm_run(job, started):
    with tempfile.TemporaryDirectory(dir=job.folder.parent) as folder:  # Loads the kernels.
        wp.save(wp.quantize(wp.load(job.source), job.format), Path(folder) / job.output.name)
    job.run(started=started)


def kill_at_random(job, count):
    chance, outcomes = random.Random(0), Counter()
    job.report = job.run()  # Timed with the kernels loaded.
    for _ in range(count):
        job.reset()
        process, _pipe = start(job)
        time.sleep(chance.uniform(0, 1.2 * job.report.seconds))
        process.kill()
        process.join()
        outcomes[job.judge()] += 1
        outcomes["resumed"] += job.recover()
    return outcomes


if __name__ == "__main__":
    for kind in JOBS:
        with tempfile.TemporaryDirectory() as base:
            outcomes = kill_at_random(Job(Path(base), kind, 16), int(sys.argv[1]) // len(JOBS))
            print(kind, json.dumps(outcomes))
