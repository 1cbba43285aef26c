"""The result of measuring checkpoints against their reference model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..base.errors import Audience, Message
from ..base.sizes import format_size
from ..base.text import counted, printable
from ..checkpoint import Checkpoint

VERSION = 1


@dataclass(frozen=True)
class CandidateResult:
    name: str
    bytes: int
    error: float | None
    """The relative L2 error of the prediction, or None if that holds NaN or infinity."""
    seconds_per_step: float | None
    """None unless the candidate ran with its own kernels."""
    calibrated_runs: int | None
    checkpoint: Checkpoint
    """The checkpoint again. The report of saving this one shows the error."""
    number: int
    """Its place among the candidates, from 1. In the graph, that is the number of its input."""


@dataclass(frozen=True, repr=False)
class Measurement:
    """``str()`` gives a table, and ``to_dict()`` has every figure."""

    candidates: Sequence[CandidateResult]
    calls: int
    """The number of calls that the errors were measured on."""
    run_on: str
    reference_seconds_per_step: float | None
    notes: Sequence[Message]

    def is_best(self, candidate: CandidateResult) -> bool:
        """Whether no other candidate is better in size or error, and as good in the other."""
        if candidate.error is None:
            return False
        ours = candidate.bytes, candidate.error
        others = ((one.bytes, one.error) for one in self.candidates if one.error is not None)
        return not any(o[0] <= ours[0] and o[1] <= ours[1] and o != ours for o in others)

    def to_dict(self, audience: Audience = "python") -> dict[str, Any]:
        candidates = [
            {key: value for key, value in vars(one).items() if key != "checkpoint"}
            | {"best": self.is_best(one)}
            for one in self.candidates
        ]
        return {
            "version": VERSION,
            "kind": "measurement",
            "calls": self.calls,
            "run_on": self.run_on,
            "reference_seconds_per_step": self.reference_seconds_per_step,
            "candidates": candidates,
            "notes": [note.to_dict(audience) for note in self.notes],
        }

    def text(self, audience: Audience) -> str:
        lines = [f"Output error on {counted(self.calls, 'call')}, {self.run_on}:"]
        for one in self.candidates:
            error = "NaN" if one.error is None else f"{one.error:.2%}"
            details = [one.name]
            if one.seconds_per_step is not None:
                details.append(f"{one.seconds_per_step:.3g} s a step")
            if one.calibrated_runs is not None:
                details.append(f"calibrated on {counted(one.calibrated_runs, 'run')}")
            mark = "*" if self.is_best(one) else " "
            figures = f"{error:>7} {format_size(one.bytes):>10}"
            lines.append(f"{one.number:2} {mark} {figures}  {', '.join(details)}")
        lines.append("* No smaller candidate has less error.")
        if self.reference_seconds_per_step is not None:
            lines.append(f"The reference takes {self.reference_seconds_per_step:.3g} s a step.")
        lines += [f"{'Note' if n.is_note else 'Warning'}: {n.text(audience)}" for n in self.notes]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.text("python")
