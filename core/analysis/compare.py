"""The error of one checkpoint against another, layer by layer, whatever their formats."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...kernels.numbers import Loss
from ..architectures.prefixes import align
from ..base.errors import Message, WeightpressError
from ..base.text import counted, some, table
from ..checkpoint import Checkpoint
from ..renaming.rename import to_comfy_names
from ..weights.encoded import distance
from ..weights.not_finite import not_finite_value, not_finite_warning
from ..weights.plan import Plan
from ..weights.weights import Stored, Weight
from ..weights.workers import Pool, Progress, Task, Worker

_SHOWN = 20
_BYTES = 1 << 20


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of ``compare``. ``str()`` gives a summary, and ``to_dict()`` every figure."""

    losses: Mapping[str, Loss]
    pairs: Mapping[str, tuple[Weight, Weight]]
    plans: tuple[Plan, Plan]
    only_in_a: Sequence[str]
    only_in_b: Sequence[str]
    mismatched: Sequence[str]
    """Tensors that cannot be compared: shapes or integers differ, or one has NaN or infinity."""
    notes: Sequence[Message]
    """For each side that holds NaN or infinity, a warning that names the tensors."""

    @property
    def error(self) -> float:
        """Relative L2 error over the tensors that differ."""
        return sum((loss for loss in self.losses.values() if loss.error), Loss()).relative

    def to_dict(self) -> dict[str, Any]:
        a, b = self.plans
        return {
            "version": 1,
            "kind": "comparison",
            "a": _title(a),
            "b": _title(b),
            "bytes_a": sum(weight.nbytes for weight in a.weights.values()),
            "bytes_b": sum(weight.nbytes for weight in b.weights.values()),
            "error": self.error,
            "tensors": [self._tensor(name) for name in self.losses],
            "only_in_a": list(self.only_in_a),
            "only_in_b": list(self.only_in_b),
            "mismatched": list(self.mismatched),
            "notes": [note.to_dict("cli") for note in self.notes],
        }

    def _tensor(self, name: str) -> dict[str, Any]:
        a, b = self.pairs[name]
        return {
            "name": name,
            "format_a": a.format.name,
            "format_b": b.format.name,
            "error": self.losses[name].relative,
            "shape": list(b.shape),
            "bytes": b.nbytes,
            "converted": b is not b.original,
        }

    def __str__(self) -> str:
        differing = [name for name, loss in self.losses.items() if loss.error]
        differing.sort(key=lambda name: -self.losses[name].relative)
        rows = [("Equal", counted(len(self.losses) - len(differing), "tensor"))]
        if differing:
            rows.append(("Error", f"{self.error:.2%} over {counted(len(differing), 'tensor')}"))
        for name in differing[:_SHOWN]:
            change = " -> ".join(weight.format.name for weight in self.pairs[name])
            rows.append(("Worst", f"{self.losses[name].relative:.2%}  {name}  ({change})"))
        if len(differing) > _SHOWN:
            rows.append(("Worst", f"and {len(differing) - _SHOWN} more with less error"))
        lists = {
            "Only in A": self.only_in_a,
            "Only in B": self.only_in_b,
            "Mismatched": self.mismatched,
        }
        rows += [(label, some(names)) for label, names in lists.items() if names]
        return table(rows + [("Warning", note.without_folder().text()) for note in self.notes])


def compare(
    a: Checkpoint, b: Checkpoint, *, backend: str = "auto", progress: Progress | None = None
) -> Comparison:
    """Decode both checkpoints, and measure the error of ``b`` against ``a``.

    Their tensor names may have different prefixes, and either one may have diffusers names.
    """
    return compare_plans(a.plan(progress=progress), b.plan(progress=progress), backend, progress)


def compare_plans(a: Plan, b: Plan, backend: str, progress: Progress | None) -> Comparison:
    a.check_scales()
    b.check_scales()
    renamed_a, renamed_b = to_comfy_names(a.weights), to_comfy_names(b.weights)
    if renamed_a and not renamed_b:
        a = replace(a, weights=renamed_a.weights)
    elif renamed_b and not renamed_a:
        b = replace(b, weights=renamed_b.weights)
    names = align(a.weights, b.weights)
    if not names:
        cause = f"it shares no tensor name with {a.container.path.name}."
        raise WeightpressError(cause, "Compare two forms of one model.", b.container.path)
    pairs = {n: (a.weights[n], b.weights[names[n]]) for n in a.weights if n in names}
    sums = _Sums({name: pair for name, pair in pairs.items() if _comparable(*pair)})
    pool = Pool(backend, sum(first.nbytes for first, _ in sums.pairs.values()), progress)
    pool.run(sums.tasks(pool.backend.chunk_elements))
    a.container.check_unchanged()
    b.container.check_unchanged()
    losses = {name: loss for name, loss in sums.losses.items() if loss.finite}
    matched = set(names.values())
    return Comparison(
        losses,
        pairs,
        (a, b),
        [name for name in a.weights if name not in names],
        [name for name in b.weights if name not in matched],
        [name for name in pairs if name not in losses],
        [
            not_finite_warning(found, plan.container.path)
            for found, plan in zip(sums.not_finite, (a, b), strict=True)
            if found
        ],
    )


def _title(plan: Plan) -> str:
    name = plan.container.path.name
    return f"{name} as {plan.label}" if plan.goal else name


def _comparable(a: Weight, b: Weight) -> bool:
    return a.shape == b.shape and ((a.floating and b.floating) or a.format == b.format)


class _Sums:
    """The loss of each pair of tensors, which the threads add up chunk by chunk."""

    def __init__(self, pairs: Mapping[str, tuple[Weight, Weight]]) -> None:
        self.pairs = pairs
        self.losses = dict.fromkeys(pairs, Loss())
        self.not_finite: tuple[dict[str, str], dict[str, str]] = {}, {}
        self._lock = threading.Lock()

    def tasks(self, elements: int) -> Iterator[Task]:
        for name, (a, b) in self.pairs.items():
            if a.floating:
                for rows in a.chunks(elements, b.row_multiple):
                    size = a.nbytes * len(rows) // a.matrix[0]
                    yield Task(size, partial(self._add_values, name, rows))
            else:
                for start in range(0, a.nbytes, _BYTES):
                    stop = min(start + _BYTES, a.nbytes)
                    yield Task(stop - start, partial(self._add_bytes, name, start, stop))

    def _add_values(self, name: str, rows: range, worker: Worker) -> None:
        a, b = (weight.float32(rows, worker) for weight in self.pairs[name])
        loss = distance(a, b, worker)
        if not loss.finite:
            for side, weight, values in zip(self.not_finite, self.pairs[name], (a, b), strict=True):
                if found := not_finite_value(weight, rows, values):
                    side.setdefault(name, found)
            masked = np.isinf(a) & (a == b)  # An attention mask is still equal to its copy.
            a[masked] = b[masked] = 0
            loss = distance(a, b, worker)
        self._add(name, loss)

    def _add_bytes(self, name: str, start: int, stop: int, worker: Worker) -> None:
        a, b = (
            weight.tensors["weight"].read(start, stop, worker).tobytes()
            for weight in self.pairs[name]
            if isinstance(weight, Stored)
        )
        self._add(name, Loss(0 if a == b else math.inf))

    def _add(self, name: str, loss: Loss) -> None:
        with self._lock:
            self.losses[name] += loss
