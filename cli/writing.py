"""Running a command that writes: for one output, or for a batch of them."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..core.analysis.batch_report import batch_document, batch_table
from ..core.analysis.html_page import document_bytes, report_bytes
from ..core.base.errors import WeightpressError
from ..core.base.text import counted, some
from ..core.checkpoint import Checkpoint
from ..core.comfyui.loader import StockLoader
from ..core.disk.reader import absolute
from ..core.disk.staging import write_file
from ..core.model.workers import Progress
from ..core.output.destination import output_kind_of
from ..core.output.files import Output, default_path, place
from ..core.output.layout import lay_out
from ..core.planning.recipes import recipe_text
from ..core.saving.batch import Job, check_batch, is_finished, without_own_outputs, write_batch
from ..core.saving.save import Extra, SaveOptions, write_output
from .inputs import Input, inputs_of, is_wildcard
from .terminal import answer, progress_bar, say, show_note, show_report

Steps = Mapping[str, Callable[[Checkpoint], Checkpoint]]
"""What to do with each input, by the name of the format. A single step's name may be empty."""


def write(flags: Namespace, steps: Steps, options: SaveOptions, comfyui: Path | None) -> None:
    inputs = inputs_of(flags)
    is_batch = len(inputs) * len(steps) > 1 or len(flags.input) > 1 or is_wildcard(flags.input[0])
    names_a_file = flags.output and output_kind_of(absolute(flags.output))
    if len(inputs) * len(steps) == 1 and (names_a_file or not is_batch):
        _write_one(flags, inputs[0], steps, options, comfyui)
        return
    if names_a_file:
        cause = f"this run makes {len(inputs) * len(steps)} outputs, so they cannot have one name."
        remedy = "Give a folder in {output}, or one input, format and {part}."
        raise WeightpressError(cause, remedy, flags.output)
    if flags.save_recipe:
        raise WeightpressError("A recipe is for one output.", "Leave --save-recipe out.")
    with options.loader(comfyui) as loader, progress_bar(flags.quiet) as progress:
        jobs = [
            job for one in inputs for job in _planned(flags, one, steps, options, loader, progress)
        ]
    _write_jobs(flags, without_own_outputs(jobs), options)


def _write_one(
    flags: Namespace, given: Input, steps: Steps, options: SaveOptions, comfyui: Path | None
) -> None:
    (step,) = steps.values()
    checkpoint = step(given.opened(flags))
    with options.loader(comfyui) as loader, progress_bar(flags.quiet) as progress:
        destination = options.destination(checkpoint, flags.output, loader)
        plan = checkpoint.plan(destination, progress)
        output = place(lay_out(plan, destination), flags.output, checkpoint.reads)
    if flags.skip_existing and is_finished(output):
        say(f"{output.path} is finished already.", sys.stdout)
        return
    extras = _own_report(flags, output)
    if flags.report:
        extras.append((flags.report, partial(report_bytes, flags.report)))
    if flags.save_recipe:
        recipe = recipe_text(plan, flags.save_recipe).encode()
        extras.append((flags.save_recipe, lambda report: recipe))
    with progress_bar(flags.quiet or options.dry_run) as progress:
        report = write_output(output, replace(options, progress=progress), extras)
    show_report(report, flags.quiet)
    if options.dry_run:
        answer(f"\n{report.listing()}")
    elif getattr(flags, "debug", False):
        say(f"\n{report.listing()}", sys.stdout)


def _own_report(flags: Namespace, output: Output) -> list[Extra]:
    name = output.path.name if output.layout.destination.folder else output.path.stem
    path = output.path.with_name(f"{name}.html")
    return [(path, partial(report_bytes, path))] if flags.report_each else []


def _planned(
    flags: Namespace,
    given: Input,
    steps: Steps,
    options: SaveOptions,
    loader: StockLoader,
    progress: Progress | None,
) -> list[Job]:
    jobs, opened = [], None
    for format, step in steps.items():
        jobs.append(job := Job(given.label, format, given.path))
        try:
            checkpoint = step(opened := opened or given.opened(flags))
            destination = options.destination(checkpoint, None, loader)
            layout = lay_out(checkpoint.plan(destination, progress), destination)
            path = flags.output and Path(flags.output) / default_path(layout).name
            job.output = place(layout, path, checkpoint.reads)
            job.extras = _own_report(flags, job.output)
        except WeightpressError as error:
            job.fail(error)
    return jobs


def _write_jobs(flags: Namespace, jobs: Sequence[Job], options: SaveOptions) -> None:
    check_batch(jobs, options, flags.skip_existing, flags.report)
    early = [job for job in jobs if job.failure]
    _show_failures(early)
    with progress_bar(flags.quiet or options.dry_run) as progress:
        write_batch(jobs, replace(options, progress=progress))
    _show_failures([job for job in jobs if job not in early])
    _show_notes(jobs, flags.quiet)
    if not flags.quiet:
        say(batch_table(jobs), sys.stdout)
    if flags.report:
        with write_file(flags.report) as sink:
            sink.write(0, document_bytes(batch_document(jobs), flags.report, flags.report.stem))
    if failed := sum(job.status == "failed" for job in jobs):
        remedy = "After mending the cause, run it again with --skip-existing."
        raise WeightpressError(f"{failed} of {counted(len(jobs), 'output')} failed.", remedy)


def _show_failures(jobs: Sequence[Job]) -> None:
    for text in dict.fromkeys(job.failure.text("cli") for job in jobs if job.failure):
        say(f"Failed: {text}", sys.stderr)


def _show_notes(jobs: Sequence[Job], quiet: bool) -> None:
    """A note that several outputs share is shown once."""
    reports = [job.report for job in jobs if job.report]
    for note in dict.fromkeys(note for report in reports for note in report.notes):
        owners = [report.output.name for report in reports if note in report.notes]
        whose = "" if len(owners) == len(reports) or note.file else f"{some(owners)}: "
        show_note(note, quiet, whose)
