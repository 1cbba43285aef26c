"""Detecting an unfinished download by its runs of zero bytes.

Download tools reserve a file's whole size first, so missing parts read as zeros. Real models also
have zeros, in zero-initialized layers and in padding, but those fill whole rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ..base.errors import Finding, Message
from ..base.sizes import format_size
from ..disk.reader import InputFile, Reader
from ..disk.tensors import FileTensor
from .base import ContainerFile

_PROBES = 64
"""How many evenly spaced places are read in a checkpoint. One is at the end of each file."""
_PROBE_BYTES = 4096
_CHANCE_ZEROS = 64
"""A real row may begin or end with up to this many zero bytes by chance."""


class _Span(NamedTuple):
    """The range of bytes that one tensor takes in its file."""

    start: int
    stop: int
    name: str
    row_bytes: int
    """Zero for a tensor of fewer than two dimensions."""


def with_zero_runs(members: Sequence[ContainerFile]) -> tuple[ContainerFile, ...]:
    """Return the files, with a finding added to each one that looks like an unfinished download."""
    checked = []
    with closing(Reader()) as reader:
        for member in members:
            finding = _find_gap(member, max(_PROBES // len(members), 1), reader)
            checked.append(
                member._replace(findings=(*member.findings, finding)) if finding else member
            )
    return tuple(checked)


def _find_gap(member: ContainerFile, probes: int, reader: Reader) -> Finding | None:
    spans = sorted(
        _Span(t.offset, t.offset + size, name, t.row_bytes)
        for name, t in member.tensors.items()
        if isinstance(t, FileTensor) and t.file is member.file and (size := t.nbytes)
    )
    if not spans:
        return None
    data = range(spans[0].start, min(spans[-1].stop, member.file.size))
    run = range(0)
    for number in range(probes, 0, -1):
        offset = data.start + len(data) * number // probes - _PROBE_BYTES
        if offset < data.start or offset in run or not _is_zero(member.file, offset, reader):
            continue
        run = range(
            _edge(member.file, offset, -1, offset - data.start, reader),
            _edge(member.file, offset, 1, data.stop - _PROBE_BYTES - offset, reader),
        )
        affected = [span for span in spans if span.start < run.stop and run.start < span.stop]
        if affected and (2 * len(run) > len(data) or _is_unnatural(run, affected)):
            cause = (
                f"from here on, about {format_size(len(run))} of the file are zero bytes, as in a "
                "download that was not finished."
            )
            message = Message(cause, "Download it again.", member.file.path, affected[0].name)
            return Finding("zero_filled", message)
    return None


def _is_unnatural(run: range, affected: Sequence[_Span]) -> bool:
    """Whether the zeros begin or end inside a row, or cover both a norm's weight and a matrix."""
    for span in affected:
        zeros = min(run.stop, span.stop) - max(run.start, span.start)
        if span.row_bytes and zeros > span.row_bytes + _CHANCE_ZEROS:
            before = max(run.start - span.start, 0)
            after = max(span.stop - run.stop, 0)
            if max(-before % span.row_bytes, -after % span.row_bytes) > _CHANCE_ZEROS:
                return True
    whole = [span for span in affected if run.start <= span.start and span.stop <= run.stop]
    return any(span.row_bytes for span in whole) and any(
        not span.row_bytes and "norm" in span.name and not span.name.endswith("bias")
        for span in whole
    )


def _is_zero(file: InputFile, offset: int, reader: Reader) -> bool:
    with reader.borrowing():
        return not reader.read(file, offset, _PROBE_BYTES).any()


def _edge(file: InputFile, origin: int, step: int, limit: int, reader: Reader) -> int:
    """Find where the zeros around ``origin`` begin (``step`` is -1) or end (``step`` is 1).

    It probes at doubling distances, up to ``limit`` bytes away, and then bisects.
    """
    inside, outside = 0, min(_PROBE_BYTES, limit)
    while _is_zero(file, origin + step * outside, reader):
        if outside == limit:
            return origin + limit + _PROBE_BYTES if step > 0 else origin - limit
        inside, outside = outside, min(2 * outside, limit)
    while outside - inside > _PROBE_BYTES:
        middle = (inside + outside) // 2
        if _is_zero(file, origin + step * middle, reader):
            inside = middle
        else:
            outside = middle
    with reader.borrowing():
        nonzero = np.flatnonzero(reader.read(file, origin + step * outside, _PROBE_BYTES))
    return origin + step * outside + int(nonzero[0] if step > 0 else nonzero[-1] + 1)
