"""Run everything that needs an NVIDIA GPU: tests, checks of the formats, and timings.

    python benchmarks/gpu.py                   all the parts
    python benchmarks/gpu.py kernels formats   some of them
    python benchmarks/gpu.py --rehearse        all the parts, tiny and on the CPU

Each part runs in its own process, so a crash or a CUDA error loses no other part's results. The
exit status is 1 if any part failed. A kernel that is slow is not a failure. It needs the packages
of the ``test`` extra.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PARTS = ("tests", "formats", "kernels", "jobs")
REHEARSAL = "This is a rehearsal on the CPU, with tiny sizes. Its numbers mean nothing."


class Step(NamedTuple):
    title: str
    arguments: list[str]
    """The arguments for Python."""
    cores: list[int] | None = None
    """The cores to run on, or None for all of them."""


def steps_of(part: str, options: argparse.Namespace) -> list[Step]:
    if part == "tests":
        tests = HERE.parent / "tests"
        chosen = [str(tests), "-k", "triton or gpu"]
        if options.rehearse:
            chosen = [str(tests / "kernels" / "test_gpu_choice.py"), "-k", "triton and rehearsal"]
        return [Step(part, ["-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen])]
    script = [str(HERE / f"gpu_{part}.py"), *(["--rehearse"] if options.rehearse else [])]
    if part != "jobs":
        return [Step(part, script)]
    script += ["--size", str(options.size)]
    if not hasattr(os, "sched_setaffinity"):
        return [Step("jobs on all cores, as this system cannot limit them", script)]
    cores = sorted(os.sched_getaffinity(0))
    counts = sorted({min(count, len(cores)) for count in (2, 16)})
    return [Step(f"jobs on {count} cores", script, cores[:count]) for count in counts]


@contextmanager
def limited_to(cores: list[int] | None) -> Iterator[None]:
    """A process that starts in this block inherits the limit, and so do its BLAS threads."""
    if cores is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def run(step: Step, options: argparse.Namespace) -> str | None:
    """Run a step in a temporary folder, and return why it failed, if it did."""
    print(f"\n## {step.title}\n", flush=True)
    environment = os.environ | {"TRITON_INTERPRET": "1" if options.rehearse else "0"}
    if options.rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    command = [sys.executable, "-u", *step.arguments]
    with tempfile.TemporaryDirectory() as folder, limited_to(step.cores):
        try:
            done = subprocess.run(command, cwd=folder, env=environment, timeout=options.timeout)
        except subprocess.TimeoutExpired:
            return f"it was stopped after {options.timeout:g} seconds"
    return f"its exit status was {done.returncode}" if done.returncode else None


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--rehearse", action="store_true", help="run tiny sizes on the CPU")
    parser.add_argument("--size", type=float, default=2, help="of the jobs' BF16 file, in GB")
    parser.add_argument("--timeout", type=float, default=1800, help="for each part, in seconds")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part named {unknown[0]}")
    if options.rehearse:
        print(REHEARSAL)
    elif not has_gpu():
        parser.error("torch sees no GPU; --rehearse tries the parts without one")
    steps = [step for part in options.parts or PARTS for step in steps_of(part, options)]
    failures = {step.title: run(step, options) for step in steps}
    print("\n## Summary\n")
    for title, failure in failures.items():
        print(f"- {title}: {f'FAILED, {failure}' if failure else 'done'}")
    if options.rehearse:
        print(f"\n{REHEARSAL}")
    return int(any(failures.values()))


if __name__ == "__main__":
    sys.exit(main())
