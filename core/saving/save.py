"""Saving a checkpoint. This is where the weights are read, converted and written."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...kernels import BACKENDS
from ..base.errors import Message, PathLike, WeightpressError, explained
from ..base.options import Kind, keywords_from, option
from ..base.text import counted
from ..checkpoint import Checkpoint
from ..comfyui.host_options import HostOptions
from ..comfyui.loader import StockLoader
from ..containers.kinds import GGUF
from ..containers.shards import unsharded_name
from ..conventions import CONVENTIONS
from ..disk.job_files import JobFiles
from ..disk.reader import absolute
from ..disk.staging import Staging, staging, write_file
from ..model.encoded import benefits_from_gpu
from ..model.plan import Goal
from ..model.workers import Pool, Progress, with_sound_backend
from ..output.destination import Destination, output_kind_of
from ..output.files import Output, place
from ..output.layout import lay_out
from ..output.replacing import check_output
from . import resume
from .findings import finished_report, report_of
from .report import Report
from .stats import EncodingStats
from .stream import stream_with_origin

Extra = tuple[Path, Callable[[Report], bytes]]
"""An extra file to write: its path, and a function that makes its bytes from the job's report."""


@dataclass(frozen=True, kw_only=True)
class SaveOptions(HostOptions):
    convention: str = option(
        "comfy",
        Kind.CHOICE,
        "comfy is for today's ComfyUI, and legacy also for releases before 0.3.68. deepseek and "
        "sidecar are for other tools, and are saved as a folder.",
        choices=CONVENTIONS,
    )
    shard_size: str | int | None = option(
        None,
        Kind.SIZE,
        "Split the output into files of this size, such as 5GB. Stock loaders cannot open those.",
    )
    overwrite: bool = option(False, Kind.SWITCH, "Replace an output that exists already.")
    backend: str = option(
        "auto",
        Kind.CHOICE,
        "What computes. auto takes the GPU only where it is expected to win.",
        choices=("auto", *BACKENDS),
    )
    dry_run: bool = option(
        False, Kind.SWITCH, "Show the plan and its exact size, and write no model."
    )
    gguf_architecture: str | None = option(
        None,
        Kind.TEXT,
        "The label in a GGUF file, such as flux, for a family that ComfyUI-GGUF does not list.",
    )
    progress: Progress | None = None

    def destination(
        self, checkpoint: Checkpoint, path: PathLike | None, loader: StockLoader
    ) -> Destination:
        """The destination that the output's extension selects or, with no path, its formats."""
        is_plain = self.convention == "comfy" and self.shard_size is None
        if not _is_gguf_output(checkpoint, path, is_plain):
            if self.gguf_architecture:
                raise WeightpressError("The output is not GGUF.", "Leave {gguf_architecture} out.")
            return Destination.of(path, self.convention, self.shard_size, loader)
        if not is_plain:
            cause = "A GGUF output is one file, and has a convention of its own."
            raise WeightpressError(cause, "Leave {convention} and {shard_size} at their defaults.")
        return Destination.for_gguf(loader, self.gguf_architecture)


def _is_gguf_output(checkpoint: Checkpoint, given: PathLike | None, can_be_gguf: bool) -> bool:
    """Raises an error if the path is for one kind of file and the formats are for the other."""
    goal = checkpoint.goal or Goal()
    if given is None:
        return goal.gguf or (goal.prefers_gguf and can_be_gguf)
    path = Path(given)
    is_gguf = output_kind_of(absolute(path)) is GGUF
    if goal.gguf in (None, is_gguf):
        return is_gguf
    asked = goal.format or "the format of these layers"
    source = str(checkpoint.opened.container.path)
    if is_gguf:
        cause = f"a GGUF file cannot hold {asked}."
        remedy = "Choose a GGUF format such as q8_0 or q4_k_m, or end the name in .safetensors."
        command: tuple[str, ...] = "quantize", source, "--format", "q8_0", "-o", str(path)
    else:
        cause, remedy = f"only a GGUF file can hold {asked}.", "End the name in .gguf."
        right = path.with_suffix(".gguf") if output_kind_of(absolute(path)) else f"{path}.gguf"
        command = ("quantize", source, "--format", asked, "-o", str(right)) if goal.format else ()
    raise WeightpressError.of(Message(cause, remedy, path, command=command))


@keywords_from(SaveOptions)
def save(checkpoint: Checkpoint, path: PathLike | None = None, **keywords: Any) -> Report:
    """Stream a checkpoint to a safetensors file, a GGUF file or a folder, by default beside it.

    The output gets its name only when it is complete. ``dry_run`` reports the plan and the exact
    size, and writes nothing. ``progress`` is called with the bytes done and the total bytes.
    """
    options = SaveOptions(**keywords)
    with options.loader() as loader:
        destination = options.destination(checkpoint, path, loader)
        layout = lay_out(checkpoint.plan(destination), destination)
    return write_output(place(layout, path, checkpoint.reads), options)


def write_output(output: Output, options: SaveOptions, extras: Sequence[Extra] = ()) -> Report:
    """Write the model and the extra files. A dry run writes only the extra files."""
    check_job(output, options, [path for path, _ in extras])
    with ExitStack() as stack:
        # The extra files are opened first, so that a bad path fails before a long conversion.
        sinks = [(stack.enter_context(write_file(path)), make) for path, make in extras]
        report = report_of(output) if options.dry_run else _write_model(output, options)
        for sink, make in sinks:
            sink.write(0, make(report))
    return report


def check_job(output: Output, options: SaveOptions, extras: Sequence[Path]) -> None:
    plan = output.layout.plan
    JobFiles(output.reads, extras).check(options.overwrite)
    if options.dry_run and not options.overwrite:
        # A dry run replaces nothing, so its output path may even be that of the ``like`` file.
        output = replace(output, reads=plan.container.paths)
    # _write_model checks whether the output exists, after cleaning up after any killed run.
    check_output(output, overwrite=True, extras=extras)
    if plan.goal and plan.goal.size and output.size > plan.goal.size:
        cause = f"a later step puts it {output.size - plan.goal.size:,} bytes over the size."
        raise WeightpressError(cause, "Put it through {quantize} last.", output.path)


def _write_model(output: Output, options: SaveOptions) -> Report:
    started = time.perf_counter()
    with staging_for(output) as area:
        check_output(output, options.overwrite)

        def attempt(pool: Pool) -> Report:
            stats = _write_weights(output, area, pool)
            commit(output, area, pool, options.overwrite)
            return finished_report(output, stats, pool, started)

        searching = benefits_from_gpu(output.layout.plan.weights.values())
        total = output.tensor_bytes
        return with_sound_backend(attempt, options.backend, total, options.progress, searching)


def staging_for(output: Output) -> AbstractContextManager[Staging]:
    output.layout.plan.container.check_unchanged()
    return staging(output.paths, unsharded_name(output.files[0].path.name))


def commit(output: Output, area: Staging, pool: Pool, overwrite: bool) -> None:
    """Add the small files to the written weights, and give all of them their names."""
    for final, content in output.documents.items():
        with area.create(final) as sink:
            sink.write(0, content if isinstance(content, bytes) else _read(content))
    pool.tick()
    pool.check_unchanged()
    output.layout.plan.container.check_unchanged()
    area.commit(check_output(output, overwrite))


def pool_for(output: Output, backend: str, progress: Progress | None) -> Pool:
    searching = benefits_from_gpu(output.layout.plan.weights.values())
    return Pool(backend, output.tensor_bytes, progress, searching)


def _write_weights(output: Output, area: Staging, pool: Pool) -> EncodingStats:
    """Write the files of weights and scales, skipping the shards that a killed run finished."""
    resumable = output.all_files if len(output.files) > 1 else []
    keys = resume.fingerprints(resumable, output.layout.plan, pool.backend.name)
    finished = area.resume(keys)
    measured = EncodingStats()
    area.make_room(sum(f.header.file_size for f in output.all_files if f.path not in finished))
    for file in output.all_files:
        if file.path in finished:
            measured.update(resume.restored(finished[file.path]))
            pool.skip(sum(entry.nbytes for entry in file.entries))
            continue
        with area.create(file.path) as sink:
            (figures,) = stream_with_origin([file], [output.layout.plan], [sink], pool)
        output.layout.destination.kind.verify(area.path_of(file.path), file.path, file.header)
        if file.path in keys:
            area.finish(file.path, keys[file.path], resume.recorded(figures))
        measured.update(figures)
    if finished:
        cause = f"It resumed from {counted(len(finished), 'shard')} of a run that was killed."
        pool.notes.append(Message(cause, advice=True))
    return measured


def _read(path: Path) -> bytes:
    with explained("read", path):
        return path.read_bytes()
