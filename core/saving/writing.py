"""Writing the files of outputs in their work folders, and then giving them their names."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from ..base.errors import Message, explained
from ..base.text import counted
from ..containers.shards import unsharded_name
from ..disk.staging import Staging, staging
from ..output.files import Output, WeightFile
from ..output.origin import content_of, options_digest, origin_span
from ..output.replacing import check_output
from ..weights.workers import Pool
from . import resume
from .stats import EncodingStats
from .stream import sink_divisor, stream


def staging_for(output: Output) -> AbstractContextManager[Staging]:
    output.layout.plan.container.check_unchanged()
    return staging(output.paths, unsharded_name(output.files[0].path.name))


def stage(outputs: Sequence[Output], areas: Sequence[Staging], pool: Pool) -> list[EncodingStats]:
    """Write and verify every file of these outputs, which are all made from one input.

    If each output is a single file, they are written side by side, so the input is read only once.
    """
    pairs = list(zip(outputs, areas, strict=True))
    if all(len(output.all_files) == 1 for output in outputs):
        for output, area in pairs:
            area.make_room(output.size)
        stats = _write([(output, area, output.files[0]) for output, area in pairs], pool)
    else:
        stats = [_write_resuming(output, area, pool) for output, area in pairs]
    for output, area in pairs:
        for final, content in output.documents.items():
            with area.create(final) as sink:
                sink.write(0, content if isinstance(content, bytes) else _read(content))
        output.layout.plan.container.check_unchanged()
    pool.tick()
    pool.check_unchanged()
    return stats


def commit(output: Output, area: Staging, overwrite: bool) -> None:
    area.commit(check_output(output, overwrite))


def _write_resuming(output: Output, area: Staging, pool: Pool) -> EncodingStats:
    """Write an output's files one after another, except the shards that a killed run finished."""
    resumable = output.all_files if len(output.files) > 1 else []
    keys = resume.fingerprints(resumable, output.layout.plan, pool.backend.name)
    finished = area.resume(keys)
    area.make_room(sum(f.header.file_size for f in output.all_files if f.path not in finished))
    total = EncodingStats()
    for file in output.all_files:
        if file.path in finished:
            total.update(resume.restored(finished[file.path]))
            pool.skip(sum(entry.nbytes for entry in file.entries))
            continue
        (stats,) = _write([(output, area, file)], pool)
        if file.path in keys:
            area.finish(file.path, keys[file.path], resume.recorded(stats))
        total.update(stats)
    if finished:
        cause = f"It resumed from {counted(len(finished), 'shard')} of a run that was killed."
        pool.notes.append(Message(cause, is_note=True))
    return total


def _write(
    targets: Sequence[tuple[Output, Staging, WeightFile]], pool: Pool
) -> list[EncodingStats]:
    """Write these files side by side, each with its origin, and have a library open them."""
    for output, _, file in targets:
        pool.digests.track(content_of(file, output.layout.plan))
    with ExitStack() as stack:
        divisor = sink_divisor(files := [file for _, _, file in targets])
        sinks = [stack.enter_context(area.create(file.path, divisor)) for _, area, file in targets]
        stats = stream(files, sinks, pool)
        for (output, _, file), sink in zip(targets, sinks, strict=True):
            plan = output.layout.plan
            origin = f"{options_digest(file, plan)}:{pool.digest_of(content_of(file, plan))}"
            sink.write(origin_span(file.header).start, origin.encode())
    for output, area, file in targets:
        output.layout.destination.kind.verify(area.path_of(file.path), file.path, file.header)
    return stats


def _read(path: Path) -> bytes:
    with explained("read", path):
        return path.read_bytes()
