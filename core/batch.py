"""Writing many outputs in one run, in which a failure of one does not stop the others."""

from __future__ import annotations

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Literal

from .base.errors import Message, WeightpressError, explained
from .base.sizes import format_size
from .disk.job_files import JobFiles
from .disk.reader import identity
from .disk.staging import clear_dead_work
from .job import Job, check, run
from .output.files import Output
from .output.origin import options_digest
from .reports.report import Report
from .saving.existing import has_same_options
from .saving.options import SaveOptions


@dataclass(eq=False)
class BatchItem:
    """One input in one format. It has a job unless its planning failed."""

    model: str
    """The name of the input, with its part."""
    format: str
    source: Path
    may_be_own_output: bool = False
    """Whether only a wildcard named the input, and weightpress wrote it."""
    job: Job | None = None
    failure: Message | None = None

    @property
    def label(self) -> str:
        return f"{self.model} to {self.format}" if self.format else self.model

    @property
    def report(self) -> Report | None:
        return self.job.report if self.job else None

    @property
    def status(self) -> Literal["planned", "written", "skipped", "kept", "failed"]:
        """That of the model. It is ``written`` even if its HTML report then failed."""
        if self.report and self.report.kept:
            return "kept"
        if self.report and self.report.backend:
            return "skipped" if self.report.skipped else "written"
        return "failed" if self.failure else "planned"


def with_distinct_names(items: Sequence[BatchItem]) -> list[BatchItem]:
    """Settle the clashes among the default names of one input's formats.

    A mix for a size gets its format in its name. Any other output that two formats both lead to,
    as when one of them is ``recommended``, is written once.
    """
    by_name = defaultdict(list)
    for item in items:
        if item.job:
            by_name[item.job.output.path].append((item, item.job))
    repeated = set()
    for path, ((first_item, first), *others) in by_name.items():
        is_mix = first.plan.goal and first.plan.goal.has_budget
        if not is_mix and all(_options_of(job) == _options_of(first) for _, job in others):
            repeated |= {item for item, _ in others}
        elif others:
            suffix = "" if first.layout.destination.folder else path.suffix
            for item, job in [(first_item, first), *others]:
                word = item.format.replace("-", "_")
                item.job = job.at(
                    path.with_name(f"{path.name.removesuffix(suffix)}_{word}{suffix}")
                )
    return [item for item in items if item not in repeated]


def _options_of(job: Job) -> list[str]:
    return [options_digest(file, job.plan) for file in job.output.all_files]


def without_own_outputs(items: Sequence[BatchItem]) -> list[BatchItem]:
    """On a second run, a wildcard also matches the first run's outputs. Those are no inputs."""
    made = {
        identity(path): item.source
        for item in items
        if item.job
        for path in (item.job.output.path, *item.job.output.paths)
    }
    return [
        item
        for item in items
        if not item.may_be_own_output or made.get(identity(item.source), item.source) == item.source
    ]


def check_batch(items: Sequence[BatchItem], options: SaveOptions, page: Path | None) -> None:
    """Mark the items that cannot run. Raise an error if the whole batch cannot."""
    jobs = [job for _, job in _pending(items)]
    paths = [*(path for job in jobs for path in job.paths), *([page] if page else [])]
    counts = Counter(os.path.normcase(path) for path in paths)
    if twice := next((path for path in paths if counts[os.path.normcase(path)] > 1), None):
        remedy = "Rename one of the inputs, or convert them in separate runs."
        raise WeightpressError("two outputs of the batch would have this name.", remedy, twice)
    reads = [*(item.source for item in items), *(path for job in jobs for path in job.output.reads)]
    JobFiles(reads, paths).check_not_read(paths)
    needing_room = []
    for item, job in _pending(items):
        try:
            check(job)
            if options.dry_run or job.keeps_source:
                continue
            if options.skip_existing and has_same_options(job.output):
                continue
            if not options.skip_existing:
                JobFiles((), job.output.paths).check(options.overwrite)
            needing_room.append(job.output)
        except WeightpressError as error:
            item.failure = error.message
    _check_room(needing_room)


def run_batch(items: Sequence[BatchItem], options: SaveOptions) -> None:
    """Run the items that have not failed. Each then has a report, a failure, or both."""
    pending = list(_pending(items))
    total, done = sum(job.output.tensor_bytes for _, job in pending), 0
    for _, of_one_input in groupby(pending, lambda pair: (pair[0].source, pair[0].model)):
        group = list(of_one_input)
        if len(group) > 1:
            # If this fails, the jobs run one by one, which shows whose failure it was.
            with suppress(WeightpressError):
                run([_continuing(job, done, total, options) for _, job in group])
                done += sum(job.output.tensor_bytes for _, job in group)
                continue
        for item, job in group:
            try:
                run([_continuing(job, done, total, options)])
            except WeightpressError as error:
                item.failure = error.message
            done += job.output.tensor_bytes


def _pending(items: Sequence[BatchItem]) -> Iterator[tuple[BatchItem, Job]]:
    return ((item, item.job) for item in items if item.job and not item.failure)


def _continuing(job: Job, before: int, total: int, options: SaveOptions) -> Job:
    """Make the job report its progress as that of the whole batch."""
    show = options.progress
    progress = (lambda done, _: show(before + done, total)) if show else None
    job.options = replace(options, progress=progress)
    return job


def _check_room(outputs: Sequence[Output]) -> None:
    for folder, size, free in disk_needs(outputs):
        if size > free:
            cause = f"the batch needs {format_size(size)}, but {format_size(free)} is free."
            remedy = "Free some space, or choose another disk with {output}."
            raise WeightpressError(cause, remedy, folder)


def disk_needs(outputs: Sequence[Output]) -> list[tuple[Path, int, int]]:
    """For each disk that gets an output: a folder on it, the bytes needed and those free."""
    by_folder = Counter[Path]()
    for output in outputs:
        by_folder[output.folder] += output.size
    needed, folders = Counter[int](), {}
    for wanted, size in by_folder.items():
        folder = next(filter(os.path.exists, (wanted, *wanted.parents)), wanted)
        with explained("written", folder):
            disk = folder.stat().st_dev
        needed[disk] += size - clear_dead_work(wanted)
        folders[disk] = folder
    needs = []
    for disk, size in needed.items():
        with explained("written", folders[disk]):
            needs.append((folders[disk], size, shutil.disk_usage(folders[disk]).free))
    return needs
