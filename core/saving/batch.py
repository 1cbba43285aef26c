"""Writing many outputs in one run, in which a failure of one does not stop the others."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Literal

from ..base.errors import Message, WeightpressError, explained
from ..base.sizes import format_size
from ..disk.job_files import JobFiles
from ..disk.reader import identity
from ..disk.staging import write_file
from ..output.files import Output
from .findings import report_of
from .report import Report
from .save import Extra, SaveOptions, check_job, write_output
from .together import write_together


@dataclass(eq=False)
class Job:
    """One output of a batch. Its fields are filled in as it is planned and written."""

    model: str
    """The name of the input, with its part."""
    format: str
    source: Path
    output: Output | None = None
    extras: Sequence[Extra] = ()
    status: Literal["planned", "written", "skipped", "failed"] = "planned"
    report: Report | None = None
    failure: Message | None = None

    def fail(self, error: WeightpressError) -> None:
        self.status, self.failure = "failed", error.message

    @property
    def label(self) -> str:
        return f"{self.model} to {self.format}" if self.format else self.model

    @property
    def paths(self) -> list[Path]:
        return [*self.output.paths, *(path for path, _ in self.extras)] if self.output else []


def without_own_outputs(jobs: Sequence[Job]) -> list[Job]:
    """On a second run, a wildcard also matches the first run's outputs. Those are no inputs."""
    made = {identity(job.output.path): job for job in jobs if job.output}
    return [job for job in jobs if made.get(identity(job.source), job) is job]


def check_batch(
    jobs: Sequence[Job], options: SaveOptions, skip_existing: bool, page: Path | None
) -> None:
    """Mark the jobs that are finished or cannot run. Raise an error if the whole batch cannot."""
    pages = [page] if page else []
    paths = [*(path for job in jobs for path in job.paths), *pages]
    counts = Counter(os.path.normcase(path) for path in paths)
    if twice := next((path for path in paths if counts[os.path.normcase(path)] > 1), None):
        remedy = "Rename one of the inputs, or convert them in separate runs."
        raise WeightpressError("two outputs of the batch would have this name.", remedy, twice)
    reads = [path for job in jobs if job.output for path in job.output.reads]
    JobFiles(reads, pages).check(options.overwrite or skip_existing)
    JobFiles(reads, paths).check_not_read(paths)
    for job in _pending(jobs):
        assert job.output
        try:
            if skip_existing and is_finished(job.output):
                job.status, job.report = "skipped", report_of(job.output)
            else:
                check_job(job.output, options, [path for path, _ in job.extras])
                if not options.dry_run:
                    JobFiles((), job.output.paths).check(options.overwrite)
        except WeightpressError as error:
            job.fail(error)
    if not options.dry_run:
        _check_room([job.output for job in _pending(jobs) if job.output])


def write_batch(jobs: Sequence[Job], options: SaveOptions) -> None:
    """Run the jobs that are still planned, and record the result in each."""
    pending = list(_pending(jobs))
    total, done = sum(job.output.tensor_bytes for job in pending if job.output), 0
    for _, of_one_input in groupby(pending, lambda job: (job.source, job.model)):
        group = list(of_one_input)
        outputs = [job.output for job in group if job.output]
        if len(group) > 1 and not options.dry_run and all(len(o.all_files) == 1 for o in outputs):
            # If this fails, the jobs run one by one, which shows whose failure it was.
            with suppress(WeightpressError):
                reports = write_together(outputs, _from(done, total, options))
                for job, report in zip(group, reports, strict=True):
                    job.report = report
        for job, output in zip(group, outputs, strict=True):
            try:
                _finish(job, output, _from(done, total, options))
            except WeightpressError as error:
                job.fail(error)
            done += output.tensor_bytes


def _finish(job: Job, output: Output, options: SaveOptions) -> None:
    if job.report is None:
        job.report = write_output(output, options, job.extras)
    else:
        for path, make in job.extras:
            with write_file(path) as sink:
                sink.write(0, make(job.report))
    job.status = "planned" if options.dry_run else "written"


def _pending(jobs: Sequence[Job]) -> Iterator[Job]:
    return (job for job in jobs if job.status == "planned")


def _from(before: int, total: int, options: SaveOptions) -> SaveOptions:
    """The options for a part of the batch, with its progress reported as that of the whole."""
    show = options.progress
    return replace(options, progress=(lambda done, _: show(before + done, total)) if show else None)


def is_finished(output: Output) -> bool:
    """Whether its files exist, with the size and the header that this run would give them."""
    if not all(path.is_file() for path in output.paths):
        return False
    for file in output.all_files:
        with explained("read", file.path), file.path.open("rb") as handle:
            is_same = handle.read(len(file.header.data)) == file.header.data
            if not is_same or file.path.stat().st_size != file.header.file_size:
                return False
    return True


def _check_room(outputs: Sequence[Output]) -> None:
    needed, folders = Counter[int](), {}
    for output in outputs:
        folder = next(
            filter(os.path.exists, (output.folder, *output.folder.parents)), output.folder
        )
        with explained("written", folder):
            disk = folder.stat().st_dev
        needed[disk] += output.size
        folders[disk] = folder
    for disk, size in needed.items():
        with explained("written", folders[disk]):
            free = shutil.disk_usage(folders[disk]).free
        if size > free:
            cause = f"the batch needs {format_size(size)}, but {format_size(free)} is free."
            remedy = "Free some space, or choose another disk with {output}."
            raise WeightpressError(cause, remedy, folders[disk])
