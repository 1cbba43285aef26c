"""The one path of every output: ``prepare`` decides all about it, and ``run`` writes it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from .base.errors import Message, PathLike, WeightpressError
from .base.options import keywords_from
from .checkpoint import Checkpoint
from .diagnosis import Diagnosis, diagnose_opened
from .disk.job_files import JobFiles
from .disk.reader import absolute
from .disk.staging import write_file
from .loaders.comfyui import ComfyUI
from .loaders.options import HostOptions
from .output.files import Output, place
from .output.layout import Layout, lay_out
from .output.loading import check_loading
from .output.replacing import check_output
from .planning.recipes import recipe_text
from .reports.assembling import report_of
from .reports.extras import Extra
from .reports.report import Report
from .saving.destinations import choose_destination
from .saving.existing import has_same_content, has_same_options, measure_existing
from .saving.options import SaveOptions
from .saving.stats import EncodingStats
from .saving.writing import commit, stage, staging_for
from .weights.encoded import benefits_from_gpu
from .weights.plan import Plan
from .weights.workers import Pool, with_sound_backend

MENDED = "Mended. This was wrong in the old file:"
_SAVED_AS: WeakKeyDictionary[Checkpoint, Plan] = WeakKeyDictionary()
"""The plan with which ``save`` last saved each checkpoint, for ``save_recipe``."""


@dataclass(eq=False)
class Job:
    """One output, with everything decided but its values."""

    checkpoint: Checkpoint
    layout: Layout
    options: SaveOptions
    path: PathLike | None = None
    """The file or folder to write. With None, it lies beside the source under its default name."""
    diagnosis: Diagnosis | None = None
    """What is wrong with the source, if the job only converts it."""
    extras: list[Extra] = field(default_factory=list)
    report: Report | None = field(default=None, init=False)
    """``run`` sets this as soon as the model has its name, even if something fails after that."""

    @property
    def plan(self) -> Plan:
        return self.layout.plan

    @cached_property
    def output(self) -> Output:
        return place(self.layout, self.path, self.checkpoint.reads)

    @property
    def paths(self) -> list[Path]:
        """All the files that the job writes."""
        model = () if self.keeps_source else self.output.paths
        return [*model, *(extra.path for extra in self.extras)]

    @property
    def keeps_source(self) -> bool:
        """Whether the source is the recommended file, and no copy of it was asked for."""
        if not (self.checkpoint.is_kept and self.path is None and self.layout.is_in_form_of_source):
            return False
        findings = self.diagnosis.findings if self.diagnosis else ()
        to_mend = (found for found in findings if found.blocks_loading and found.message.command)
        return all(found.kind == "container" for found in to_mend)

    @property
    def benefits_from_gpu(self) -> bool:
        return benefits_from_gpu(self.plan.weights.values())

    @property
    def is_mere_copy(self) -> bool:
        """Whether the job mends nothing, and gives the same kind of file with the same tensors."""
        if not self.diagnosis or self.diagnosis.findings or not self.layout.is_in_form_of_source:
            return False
        return self.plan.weights == self.checkpoint.opened.weights

    def at(self, path: PathLike) -> Job:
        """The same job with another name for its output."""
        return replace(self, path=path, extras=[])

    def report_with(self, stats: EncodingStats | None = None) -> Report:
        """The job's report. With no ``stats``, it has the plan and its exact size."""
        report = report_of(self.output, stats)
        if self.keeps_source:
            source = self.plan.container
            path, size = source.path, source.size
            return replace(report, output=path, files=[path], output_bytes=size, kept=True)
        has_warnings = not all(note.is_note for note in report.notes)
        if not (self.diagnosis and self.diagnosis.is_clean) or has_warnings:
            return report
        where = "with the input" if stats else "in the input's header"
        note = Message(f"Nothing was found wrong {where}, so this is a copy.", is_note=True)
        return replace(report, notes=[*report.notes, note])


def prepare(
    checkpoint: Checkpoint, options: SaveOptions, comfyui: ComfyUI, path: PathLike | None = None
) -> Job:
    """Choose the destination, plan, lay out, and get the loader's verdict. Nothing is written."""
    checkpoint, destination = choose_destination(checkpoint, options, comfyui, path)
    plan, profile = checkpoint.plan_and_profile(destination, options.progress)
    layout = check_loading(lay_out(plan, destination, profile))
    diagnosis = None
    if checkpoint.is_conversion and destination.is_for_comfyui(plan):
        diagnosis = diagnose_opened(checkpoint.opened, comfyui)
    job = Job(checkpoint, layout, options, path, diagnosis)
    if diagnosis and not replace(job, path=None).keeps_source:
        job.layout = _as_repair(layout, diagnosis)
    return job


def _as_repair(layout: Layout, diagnosis: Diagnosis) -> Layout:
    """Add a note on each thing that is mended. Raise if the result would only copy a fault."""
    verdict, source = layout.verdict, layout.plan.container
    lasting = diagnosis.lost_data or (verdict and verdict.verdict == "wrong" and verdict.reason)
    if not lasting:
        notes = [Message(f"{MENDED} {cause}", is_note=True) for cause in diagnosis.mendable]
        return replace(layout, plan=layout.plan.with_notes(notes))
    if not layout.is_in_form_of_source:
        return layout  # The other container is a gain even so, and the report has the fault.
    cause = f"{lasting.cause} Converting cannot mend that, so no file was written."
    raise WeightpressError(cause, lasting.remedy, source.path, lasting.tensor)


@keywords_from(SaveOptions)
def save(checkpoint: Checkpoint, path: PathLike | None = None, **keywords: Any) -> Report:
    """Stream a checkpoint to a safetensors file, a GGUF file or a folder, by default beside it.

    The output gets its name only when it is complete. ``dry_run`` reports the plan and the exact
    size, and writes nothing. ``progress`` is called with the bytes done and the total bytes.
    """
    options = SaveOptions(**keywords)
    with options.opened() as comfyui:
        job = prepare(checkpoint, options, comfyui, path)
    (report,) = run([job])
    _SAVED_AS[checkpoint] = job.plan
    return report


@keywords_from(HostOptions)
def save_recipe(checkpoint: Checkpoint, path: PathLike, **keywords: Any) -> None:
    """Write a checkpoint's layer plan for ``quantize(recipe=)``. An existing file is replaced.

    The formats can depend on the output and on the ComfyUI that it is for. So this is the plan with
    which the checkpoint was last saved, unless the keywords name a ComfyUI.
    """
    final = absolute(path)
    JobFiles(checkpoint.reads, [final]).check(overwrite=True)
    if keywords or (plan := _SAVED_AS.get(checkpoint)) is None:
        with HostOptions(**keywords).opened() as comfyui:
            plan = checkpoint.plan(comfyui)
    text = recipe_text(plan, final).encode()
    with write_file(final) as sink:
        sink.write(0, text)


def run(jobs: Sequence[Job]) -> list[Report]:
    """Write jobs that have the same input and options. A dry run writes only their extra files.

    All of them are written and verified before any gets its name.
    """
    options = jobs[0].options
    for job in jobs:
        check(job)
    with ExitStack() as stack:
        # The extra files are opened first, so that a bad path fails before a long conversion.
        sinks = [[stack.enter_context(write_file(e.path)) for e in job.extras] for job in jobs]
        writing = [job for job in jobs if not job.keeps_source]
        if options.skip_existing:
            skip_finished(writing)
        pending = [job for job in writing if job.report is None]
        if pending and not options.dry_run:
            _write(pending, options)
        reports = []
        for job, its_sinks in zip(jobs, sinks, strict=True):
            reports.append(report := job.report or job.report_with())
            job.report = report
            for extra, sink in zip(job.extras, its_sinks, strict=True):
                sink.write(0, extra.make(report))
    return reports


def check(job: Job) -> None:
    """Raise an error if the job would harm another file, or would not keep to its size."""
    options, output, goal = job.options, job.output, job.plan.goal
    for extra in job.extras:
        check_extra(extra.path, extra.is_earlier_copy, output.reads, options)
    if job.keeps_source:
        return
    if options.dry_run and not options.overwrite:
        # A dry run replaces nothing, so its output path may even be that of the ``like`` file.
        output = replace(output, reads=job.plan.container.paths)
    # Whether the output exists is checked later, after cleaning up after any killed run.
    check_output(output, overwrite=True, extras=[extra.path for extra in job.extras])
    if goal and goal.size and output.size > goal.size:
        cause = f"a later step puts it {output.size - goal.size:,} bytes over the size."
        raise WeightpressError(cause, "Put it through {quantize} last.", output.path)


def check_extra(
    path: Path, is_earlier_copy: Callable[[Path], bool], reads: Sequence[Path], options: SaveOptions
) -> None:
    may_replace = options.overwrite or (options.skip_existing and is_earlier_copy(path))
    JobFiles(reads, [path]).check(may_replace)


def skip_finished(jobs: Sequence[Job]) -> None:
    """Give each job whose output is there already its report.

    Raises an error if a job's name is taken by another file that it may not replace.
    """
    if not (jobs := [job for job in jobs if job.report is None]):
        return
    options, started = jobs[0].options, time.perf_counter()

    def measure(pool: Pool) -> list[Message]:
        results = measure_existing([job.output for job in jobs], pool)
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, EncodingStats):
                job.report = replace(finished_report(job, result, pool, started), skipped=True)
        return [result for result in results if isinstance(result, Message)]

    stale = with_sound_backend(measure, options.backend, _size(jobs), options.progress, False)
    if stale and not (options.overwrite or options.dry_run):
        raise WeightpressError.of(stale[0])


def first_finished(jobs: Iterable[Job]) -> Job | None:
    """Of one job under several names, the first whose output is there already, with its report."""
    if not (candidates := [job for job in jobs if has_same_options(job.output)]):
        return None
    options, started = candidates[0].options, time.perf_counter()

    def search(pool: Pool) -> Job | None:
        for job in candidates:
            # Measuring the first hashes the source too. After that, the hash alone rules out most.
            if job is candidates[0] or has_same_content(job.output, pool):
                (result,) = measure_existing([job.output], pool)
                if isinstance(result, EncodingStats):
                    job.report = replace(finished_report(job, result, pool, started), skipped=True)
                    return job
        return None

    size = _size(candidates[:1])
    return with_sound_backend(search, options.backend, size, options.progress, searching=False)


def _write(jobs: Sequence[Job], options: SaveOptions) -> None:
    started, outputs = time.perf_counter(), [job.output for job in jobs]
    with ExitStack() as stack:
        areas = [stack.enter_context(staging_for(output)) for output in outputs]
        for output in outputs:
            check_output(output, options.overwrite)
        stats, pool = with_sound_backend(
            lambda pool: (stage(outputs, areas, pool), pool),
            options.backend,
            _size(jobs),
            options.progress,
            searching=all(job.benefits_from_gpu for job in jobs),
        )
        for job, area, its_stats in zip(jobs, areas, stats, strict=True):
            commit(job.output, area, options.overwrite)
            job.report = finished_report(job, its_stats, pool, started)


def finished_report(job: Job, stats: EncodingStats, pool: Pool, started: float) -> Report:
    """``started`` is ``time.perf_counter()`` at the start of the work."""
    report = job.report_with(stats)
    return replace(
        report,
        notes=[*report.notes, *pool.notes],
        seconds=time.perf_counter() - started,
        backend=pool.backend.label,
    )


def _size(jobs: Sequence[Job]) -> int:
    return sum(job.output.tensor_bytes for job in jobs)
