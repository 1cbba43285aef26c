"""Saving: the step that reads, computes and writes."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from . import resuming
from .checkpoint import Checkpoint
from .computed import Decoded, rounded
from .containers.safetensors import verify
from .containers.shards import set_name
from .conventions import WRITERS
from .messages import Message, PathLike, WeightpressError, check_choice, counted, explained
from .output import Output, plan_output
from .replacing import check_destination
from .report import Report
from .reporting import report_of
from .sizes import parse_size
from .staging import Staging, staging
from .stream import Measured, stream
from .weights import mostly_searching
from .workers import Pool, Progress


def save(
    checkpoint: Checkpoint,
    path: PathLike | None = None,
    *,
    convention: str = "comfy",
    shard_size: str | int | None = None,
    overwrite: bool = False,
    backend: str = "auto",
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Stream a checkpoint to a ``.safetensors`` file or to a folder, by default beside its source.

    The output gets its name only when it is complete. ``dry_run`` gives the plan and the exact
    size, and reads no weights.
    """
    started = time.perf_counter()
    checkpoint, output = prepare(checkpoint, path, convention, shard_size)
    source = checkpoint.container
    # A dry run does not mind an existing output, even one that is the example for this plan.
    checked = replace(checkpoint, other_inputs=()) if dry_run and not overwrite else checkpoint
    check_destination(output, checked, overwrite, allow_existing=True)
    if (excess := output.size - (checkpoint.size_limit or output.size)) > 0:
        cause = f"the headers of several files put it {excess:,} bytes over the size."
        raise WeightpressError(cause, "Save one file, or fit it by bits.", output.path)
    if dry_run:
        return report_of(checkpoint, output, {})
    source.check_unchanged()
    with staging(output.paths, set_name(output.files[0].path.name)) as area:
        check_destination(output, checkpoint, overwrite)
        pool = pool_for(checkpoint, output, backend, progress)
        measured = _write_weights(output, area, pool)
        for final, content in output.documents.items():
            with area.create(final) as sink:
                sink.write(0, content if isinstance(content, bytes) else _read(content))
        pool.tick()
        pool.check_unchanged()
        source.check_unchanged()
        area.commit(check_destination(output, checkpoint, overwrite))
    return finished_report(checkpoint, output, measured, pool, started)


def prepare(
    checkpoint: Checkpoint,
    path: PathLike | None = None,
    convention: str = "comfy",
    shard_size: str | int | None = None,
) -> tuple[Checkpoint, Output]:
    """The checkpoint as the convention holds it, and the files that it would make."""
    check_choice("convention", convention, WRITERS)
    checkpoint.check_scales()
    weights = {name: rounded(weight) for name, weight in checkpoint.weights.items()}
    writer = WRITERS[convention](replace(checkpoint, weights=weights))
    writer.weights = {name: rounded(weight) for name, weight in writer.weights.items()}
    limit = None if shard_size is None else parse_size(shard_size)
    output = plan_output(checkpoint, path, writer, limit)
    notes = [*checkpoint.notes, *_widened(checkpoint), *writer.notes()]
    if len(output.files) > 1 and writer.for_comfyui:
        cause = "ComfyUI's stock loaders cannot open shards: they need one file."
        notes.append(Message(cause, advice=True))
    if limit and limit < 1000:
        cause = f"A shard size of {limit} means {limit} bytes, so each layer gets its own file."
        notes.append(Message(cause, "Give {shard_size} a unit, as in 5GB."))
    reasons = {**checkpoint.reasons, **writer.reasons}
    return replace(checkpoint, weights=weights, reasons=reasons, notes=tuple(notes)), output


def pool_for(
    checkpoint: Checkpoint, output: Output, backend: str, progress: Progress | None
) -> Pool:
    total = sum(entry.nbytes for file in output.all_files for entry in file.entries)
    return Pool(backend, total, progress, mostly_searching(checkpoint.weights.values()))


def finished_report(
    checkpoint: Checkpoint,
    output: Output,
    measured: Mapping[str, Measured],
    pool: Pool,
    started: float,
) -> Report:
    checkpoint = replace(checkpoint, notes=(*checkpoint.notes, *pool.notes))
    report = report_of(checkpoint, output, measured)
    return replace(report, seconds=time.perf_counter() - started, backend=pool.backend.label)


def _write_weights(output: Output, area: Staging, pool: Pool) -> dict[str, Measured]:
    keys = resuming.keys_of(output.all_files if len(output.files) > 1 else (), pool.backend.name)
    finished, measured = area.resume(keys), dict[str, Measured]()
    area.make_room(sum(f.header.file_size for f in output.all_files if f.path not in finished))
    for file in output.all_files:
        if file.path in finished:
            measured |= resuming.restored(finished[file.path])
            pool.skip(sum(entry.nbytes for entry in file.entries))
            continue
        with area.create(file.path) as sink:
            figures = stream(file, sink, pool)
        verify(area.path_of(file.path), file.path, file.header)
        if file.path in keys:
            area.finish(file.path, keys[file.path], resuming.recorded(figures))
        measured |= figures
    if finished:
        cause = f"It resumed from {counted(len(finished), 'shard')} of a run that was killed."
        pool.notes.append(Message(cause, advice=True))
    return measured


def _widened(checkpoint: Checkpoint) -> list[Message]:
    formats = [weight.format for weight in checkpoint.weights.values()]
    count = sum(isinstance(format, Decoded) for format in formats)
    if not count or checkpoint.label != Checkpoint.label:
        return []
    cause = f"{counted(count, 'quantized layer')} had to be decoded, and will be in BF16."
    return [Message(cause, "For a small file, put it through {quantize}.")]


def _read(path: Path) -> bytes:
    with explained("read", path):
        return path.read_bytes()
