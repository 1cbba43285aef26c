"""Finding the parts of a download that never arrived.

Download tools reserve a file's whole size first, so what is missing reads as zeros. Real models
have zeros too, in layers that start at zero and in padding, but those fill whole rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ..base.errors import Message
from ..base.sizes import format_size
from ..disk.reader import InputFile, Reader
from ..disk.tensors import FileTensor
from .base import ContainerFile, Flaw

_PROBES = 64
"""How many places of a checkpoint are looked at, besides the end of each file."""
_PROBE_BYTES = 4096
_CHANCE_ZEROS = 64
"""The most zero bytes that are expected to lie by chance at either end of a real row."""


class _Span(NamedTuple):
    start: int
    stop: int
    name: str
    row_bytes: int
    """Zero for a tensor of fewer than two dimensions."""


def with_zero_runs(members: Sequence[ContainerFile]) -> tuple[ContainerFile, ...]:
    """The members, with a flaw on each one that seems to be incomplete."""
    checked = []
    with closing(Reader()) as reader:
        for member in members:
            flaw = _find_flaw(member, max(_PROBES // len(members), 1), reader)
            checked.append(member._replace(flaws=(*member.flaws, flaw)) if flaw else member)
    return tuple(checked)


def _find_flaw(member: ContainerFile, probes: int, reader: Reader) -> Flaw | None:
    spans = sorted(
        _Span(t.offset, t.offset + t.nbytes, name, t.row_bytes)
        for name, t in member.tensors.items()
        if isinstance(t, FileTensor) and t.nbytes
    )
    if not spans:
        return None
    data = range(spans[0].start, min(spans[-1].stop, member.file.size))
    run = range(0)
    for number in range(probes, 0, -1):
        at = data.start + len(data) * number // probes - _PROBE_BYTES
        if at < data.start or at in run or not _is_zero(member.file, at, reader):
            continue
        run = range(
            _edge(member.file, at, -1, at - data.start, reader),
            _edge(member.file, at, 1, data.stop - _PROBE_BYTES - at, reader),
        )
        hit = [span for span in spans if span.start < run.stop and run.start < span.stop]
        if hit and (2 * len(run) > len(data) or _is_unnatural(run, hit)):
            cause = (
                f"from here on, about {format_size(len(run))} of the file are zero bytes, as in a "
                "download that was not finished."
            )
            message = Message(cause, "Download it again.", member.file.path, hit[0].name)
            return Flaw("zero_filled", message)
    return None


def _is_unnatural(run: range, hit: Sequence[_Span]) -> bool:
    """Whether the zeros begin or end inside a row, or wipe out a norm's gains and a matrix."""
    for span in hit:
        zeros = min(run.stop, span.stop) - max(run.start, span.start)
        if span.row_bytes and zeros > span.row_bytes + _CHANCE_ZEROS:
            before = max(run.start - span.start, 0)
            after = max(span.stop - run.stop, 0)
            if max(-before % span.row_bytes, -after % span.row_bytes) > _CHANCE_ZEROS:
                return True
    whole = [span for span in hit if run.start <= span.start and span.stop <= run.stop]
    return any(span.row_bytes for span in whole) and any(
        not span.row_bytes and "norm" in span.name and not span.name.endswith("bias")
        for span in whole
    )


def _is_zero(file: InputFile, at: int, reader: Reader) -> bool:
    with reader.borrowing():
        return not reader.read(file, at, _PROBE_BYTES).any()


def _edge(file: InputFile, zero: int, step: int, most: int, reader: Reader) -> int:
    """Where the zeros around the probe at ``zero`` begin (``step`` -1) or end (``step`` 1).

    Probes go at most ``most`` bytes that way, at doubling distances, and then close in on the edge.
    """
    inside, outside = 0, min(_PROBE_BYTES, most)
    while _is_zero(file, zero + step * outside, reader):
        if outside == most:
            return zero + most + _PROBE_BYTES if step > 0 else zero - most
        inside, outside = outside, min(2 * outside, most)
    while outside - inside > _PROBE_BYTES:
        middle = (inside + outside) // 2
        if _is_zero(file, zero + step * middle, reader):
            inside = middle
        else:
            outside = middle
    with reader.borrowing():
        others = np.flatnonzero(reader.read(file, zero + step * outside, _PROBE_BYTES))
    return zero + step * outside + int(others[0] if step > 0 else others[-1] + 1)
