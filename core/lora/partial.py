"""Saying what a partial merge leaves out of a LoRA, and how much of the change that is."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ..base.errors import Message
from ..base.text import counted, some
from ..weights.workers import Pool, Worker
from .changes import Change

_LISTED = 30
_BLOCK_NUMBER = re.compile(r"(?<=[._])\d+(?=[._])")


def left_out_note(
    merged: Sequence[Change], left: Sequence[Change], unknown: Sequence[str], lora: Path
) -> Message:
    """Describe what a partial merge leaves out. This reads the whole LoRA.

    ``unknown`` are the names of the tensors of no known kind.
    """
    names = list(dict.fromkeys([*(change.module for change in left), *unknown]))
    total = len({change.module for change in merged}.union(names))
    by_kind = defaultdict(list)
    for name in names:
        by_kind[_BLOCK_NUMBER.sub("*", name, count=1)].append(name)
    listed = (f"{kind} ({len(own)})" if own[1:] else own[0] for kind, own in by_kind.items())
    share = "Their share of the change is unknown"
    if sized := [change for change in left if change.matrix and not change.replaces]:
        left_energy, merged_energy = _energy(sized), _energy(merged)
        who = "They" if len(sized) == len(left) and not unknown else "Those that can be sized"
        share = f"{who} make {left_energy / (left_energy + merged_energy or 1):.1%} of its change"
    cause = (
        f"{len(names)} of its {counted(total, 'layer')} do not fit the model, and are left out: "
        f"{some(listed, _LISTED)}. {share}."
    )
    return Message(cause, file=lora)


def _energy(changes: Sequence[Change]) -> float:
    """The squared norm of the changes, without the terms that depend on the weights."""
    with closing(Worker(Pool("auto"))) as worker:
        added = ((c.factor, c.matrix) for c in changes if c.matrix and not c.replaces)
        return sum(factor**2 * matrix.square_sum(worker) for factor, matrix in added)
