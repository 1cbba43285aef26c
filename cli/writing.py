"""Running a command that writes: for one output, or for a batch of them."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..core.base.errors import Message, WeightpressError
from ..core.base.text import counted, some
from ..core.batch import BatchItem, check_batch, run_batch, with_distinct_names, without_own_outputs
from ..core.checkpoint import Checkpoint
from ..core.disk.reader import absolute
from ..core.disk.staging import write_file
from ..core.job import Job, check_extra, prepare, run
from ..core.loaders.comfyui import ComfyUI
from ..core.output.destination import output_kind_of
from ..core.output.files import default_path
from ..core.output.layout import ORIGIN_KEY
from ..core.reports.extras import Extra, recipe_extra, report_extra
from ..core.reports.html import document_bytes, is_report
from ..core.saving.options import SaveOptions
from .batch_report import batch_document, batch_table
from .inputs import Input, inputs_of, is_wildcard
from .terminal import answer, progress_bar, say, show_note, show_report

Steps = Mapping[str, Callable[[Checkpoint], Checkpoint]]
"""What to do with each input, by the name of the format. A single step's name may be empty."""


def write(flags: Namespace, steps: Steps, options: SaveOptions, surrounding: Path | None) -> None:
    inputs = inputs_of(flags)
    is_batch = len(inputs) * len(steps) > 1 or len(flags.input) > 1 or is_wildcard(flags.input[0])
    names_a_file = flags.output and output_kind_of(absolute(flags.output))
    if len(inputs) * len(steps) == 1 and (names_a_file or not is_batch):
        _write_one(flags, inputs[0], steps, options, surrounding)
        return
    if names_a_file:
        cause = f"this run makes {len(inputs) * len(steps)} outputs, so they cannot have one name."
        remedy = "Give a folder in {output}, or one input, format and {part}."
        raise WeightpressError(cause, remedy, flags.output)
    if flags.save_recipe:
        raise WeightpressError("A recipe is for one output.", "Leave --save-recipe out.")
    with options.opened(surrounding) as comfyui, progress_bar(flags.quiet) as progress:
        planning = replace(options, progress=progress)
        items = [item for one in inputs for item in _planned(flags, one, steps, planning, comfyui)]
    _write_batch(flags, without_own_outputs(items), options)


def _write_one(
    flags: Namespace, given: Input, steps: Steps, options: SaveOptions, surrounding: Path | None
) -> None:
    (step,) = steps.values()
    checkpoint = step(given.opened(flags))
    with options.opened(surrounding) as comfyui, progress_bar(flags.quiet) as progress:
        job = prepare(checkpoint, replace(options, progress=progress), comfyui, flags.output)
    job.extras += _own_report(flags, job)
    if flags.report:
        job.extras.append(report_extra(flags.report))
    if flags.save_recipe:
        job.extras.append(recipe_extra(flags.save_recipe, job.plan))
    shown = _show_warnings([job])
    with progress_bar(flags.quiet or options.dry_run) as progress:
        job.options = replace(options, progress=progress)
        (report,) = run([job])
    unsaid = [note for note in report.notes if note not in shown]
    if options.dry_run and not report.kept:
        answer(f"{report.grouped_listing()}\n")
    show_report(replace(report, notes=unsaid), flags.quiet)
    if getattr(flags, "debug", False):
        say(f"\n{report.listing()}", sys.stdout)


def _show_warnings(jobs: Sequence[Job]) -> list[Message]:
    """Show the warnings that the user may want to stop the work for, and return them."""
    notes = dict.fromkeys(note for job in jobs for note in job.plan.notes if note.is_urgent)
    for note in notes:
        show_note(note, quiet=False)
    return list(notes)


def _own_report(flags: Namespace, job: Job) -> list[Extra]:
    path = job.output.path
    name = path.name if job.layout.destination.folder else path.stem
    return [report_extra(path.with_name(f"{name}.html"))] if flags.report_each else []


def _planned(
    flags: Namespace, given: Input, steps: Steps, options: SaveOptions, comfyui: ComfyUI
) -> list[BatchItem]:
    items, opened = [], None
    for format, step in steps.items():
        items.append(item := BatchItem(given.label, format, given.path))
        try:
            opened = opened or given.opened(flags)
            item.may_be_own_output = not given.is_named and ORIGIN_KEY in opened.metadata
            job = prepare(step(opened), options, comfyui)
            if flags.output:
                job = job.at(Path(flags.output) / default_path(job.layout).name)
            _ = job.output  # Placing the files can fail too.
            item.job = job
        except WeightpressError as error:
            item.failure = error.message
    items = with_distinct_names(items)
    for item in items:
        if item.job:
            item.job.extras += _own_report(flags, item.job)
    return items


def _write_batch(flags: Namespace, items: Sequence[BatchItem], options: SaveOptions) -> None:
    if flags.report:
        check_extra(flags.report, is_report, (), options)
    check_batch(items, options, flags.report)
    early = {item for item in items if item.failure}
    _show_failures([item for item in items if item in early])
    shown = _show_warnings([item.job for item in items if item.job and not item.failure])
    with progress_bar(flags.quiet or options.dry_run) as progress:
        run_batch(items, replace(options, progress=progress))
    _show_failures([item for item in items if item not in early])
    _show_notes(items, shown, flags.quiet)
    if not flags.quiet:
        say(batch_table(items), sys.stdout)
    if flags.report:
        with write_file(flags.report) as sink:
            sink.write(0, document_bytes(batch_document(items), flags.report, flags.report.stem))
    if failed := sum(bool(item.failure) for item in items):
        remedy = "After mending the cause, run it again with --skip-existing."
        raise WeightpressError(f"{failed} of {counted(len(items), 'output')} failed.", remedy)


def _show_failures(items: Sequence[BatchItem]) -> None:
    for text in dict.fromkeys(item.failure.text("cli") for item in items if item.failure):
        say(f"Failed: {text}", sys.stderr)


def _show_notes(items: Sequence[BatchItem], shown: Sequence[Message], quiet: bool) -> None:
    """A note that several outputs share is shown once."""
    reports = [item.report for item in items if item.report]
    owners = defaultdict(list)
    for report in reports:
        for note in dict.fromkeys(note for note in report.notes if note not in shown):
            owners[note].append(report.output.name)
    for note, names in owners.items():
        show_note(
            note, quiet, "" if len(names) == len(reports) or note.file else f"{some(names)}: "
        )
