"""Saving: the step that reads, computes and writes."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..kernels.numbers import Loss
from . import resuming
from .checkpoint import Checkpoint
from .computed import Decoded, Survival, is_patched, rounded
from .containers.safetensors import verify
from .containers.shards import set_name
from .conventions import WRITERS
from .conventions.writer import Entry, Writer
from .families import family_of
from .messages import Message, PathLike, WeightpressError, check_choice, counted, explained
from .output import Output, check_destination, plan_output
from .report import LoraReport, Report, TensorReport
from .sizes import parse_size
from .staging import Staging, staging
from .stream import Measured, stream
from .support import native_gpus
from .weights import Encoded, mostly_searching
from .workers import Pool, Progress

_AMAX_TOLERANCE = 1 + 2**-7
"""An amax measured before the model was rounded to BF16 may be one step too low."""
_MOSTLY = 0.8
"""With less of a LoRA left than this, the report warns."""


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
    checkpoint, writer = prepare(checkpoint, convention)
    source = checkpoint.container
    limit = None if shard_size is None else parse_size(shard_size)
    output = plan_output(checkpoint, path, writer, limit)
    check_destination(output, source, overwrite=True)
    if (excess := output.size - (checkpoint.size_limit or output.size)) > 0:
        cause = f"the headers of several files put it {excess:,} bytes over the size."
        raise WeightpressError(cause, "Save one file, or fit it by bits.", output.path)
    notes = [*checkpoint.notes, *writer.notes()]
    if len(output.files) > 1 and writer.for_comfyui:
        notes.append(
            Message("ComfyUI's stock loaders cannot open shards: they need one file.", advice=True)
        )
    if dry_run:
        return report_of(checkpoint, output, {}, notes)
    source.check_unchanged()
    with staging(output.paths, set_name(output.files[0].path.name)) as area:
        check_destination(output, source, overwrite)
        total = sum(entry.nbytes for file in output.all_files for entry in file.entries)
        pool = Pool(backend, total, progress, mostly_searching(checkpoint.weights.values()))
        measured = _write_weights(output, area, pool)
        for final, content in output.documents.items():
            with area.create(final) as sink:
                sink.write(0, content if isinstance(content, bytes) else _read(content))
        pool.tick()
        pool.check_unchanged()
        source.check_unchanged()
        area.commit(check_destination(output, source, overwrite))
    report = report_of(checkpoint, output, measured, notes + pool.notes)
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


def plan_report(checkpoint: Checkpoint) -> Report:
    """A dry run for one file, wherever that may go."""
    checkpoint, writer = prepare(checkpoint, "comfy")
    output = plan_output(checkpoint, None, writer, None)
    return report_of(checkpoint, output, {}, [*checkpoint.notes, *writer.notes()])


def prepare(checkpoint: Checkpoint, convention: str) -> tuple[Checkpoint, Writer]:
    check_choice("convention", convention, WRITERS)
    checkpoint.check_scales()
    weights = {name: rounded(weight) for name, weight in checkpoint.weights.items()}
    notes = (*checkpoint.notes, *_widened(checkpoint))
    writer = WRITERS[convention](replace(checkpoint, weights=weights))
    writer.weights = {name: rounded(weight) for name, weight in writer.weights.items()}
    reasons = {**checkpoint.reasons, **writer.reasons}
    return replace(checkpoint, weights=weights, reasons=reasons, notes=notes), writer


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


def report_of(
    checkpoint: Checkpoint, output: Output, measured: Mapping[str, Measured], notes: list[Message]
) -> Report:
    entries = [entry for file in output.files for entry in file.entries]
    total = sum((result.loss for result in measured.values()), Loss())
    lora = _lora_report(entries, measured)
    return Report(
        input=checkpoint.container.path,
        output=output.path,
        files=output.paths,
        input_bytes=checkpoint.container.size,
        output_bytes=output.size,
        tensors=[_tensor_report(checkpoint, entry, measured) for entry in entries],
        notes=notes + _clipped(entries, measured) + _faded(lora),
        architecture=family.name if (family := family_of(checkpoint.weights)) else None,
        error=total.relative if measured else None,
        lora=lora,
        oldest_comfyui=output.oldest_comfyui,
        native_gpus=native_gpus({entry.weight.format for entry in entries}),
    )


def _lora_report(entries: list[Entry], measured: Mapping[str, Measured]) -> LoraReport | None:
    names = [entry.name for entry in entries if is_patched(entry.weight)]
    total = sum((measured[name].survival for name in names if name in measured), Survival())
    return LoraReport(len(names), total.share, total.noise) if names else None


def _faded(lora: LoraReport | None) -> list[Message]:
    if lora is None or lora.survives is None or lora.survives >= _MOSTLY:
        return []
    return [
        Message(
            f"Only {max(lora.survives, 0):.0%} of the LoRA survives: weights round back to "
            "the values that they had.",
            "Start from the unquantized model, choose a format with more bits, or load the LoRA "
            "beside the model.",
        )
    ]


def _tensor_report(
    checkpoint: Checkpoint, entry: Entry, measured: Mapping[str, Measured]
) -> TensorReport:
    name, weight = entry.name, entry.weight
    source = weight.original.format
    return TensorReport(
        name=name,
        shape=weight.shape,
        source_format=source.was if isinstance(source, Decoded) else source.name,
        format=weight.format.name,
        bytes=entry.nbytes,
        converted=isinstance(weight, Encoded),
        error=measured[name].loss.relative if name in measured else None,
        reason=checkpoint.reasons.get(name, ""),
        lora_survives=measured[name].survival.share if name in measured else None,
    )


def _clipped(entries: list[Entry], measured: Mapping[str, Measured]) -> list[Message]:
    excess = {
        name: measured[name].amax / entry.weight.amax
        for entry in entries
        if isinstance(entry.weight, Encoded) and entry.weight.amax
        if (name := entry.name) in measured
    }
    clipped = [name for name, ratio in excess.items() if ratio > _AMAX_TOLERANCE]
    if not clipped:
        return []
    worst = max(clipped, key=excess.__getitem__)
    cause = (
        f"The weights of {counted(len(clipped), 'layer')} exceed the artefact's amax and were "
        f"clipped; in {worst} they reach {excess[worst]:.3g} times that."
    )
    return [Message(cause, "Check that the artefact was made from this checkpoint.")]
