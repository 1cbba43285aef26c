"""The result of measuring checkpoints against their reference model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..base.errors import Audience, Message
from ..base.sizes import format_size
from ..base.text import counted, printable
from ..checkpoint import Checkpoint

VERSION = 1
_SAME_SIZE = 1.02
"""A file that is larger by no more than this counts as being of the same size."""


@dataclass(frozen=True)
class CandidateResult:
    name: str
    bytes: int
    error: float | None
    """The relative L2 error of one step's prediction, or None if that holds NaN or infinity."""
    seconds_per_step: float | None
    """None unless the candidate ran with its own kernels."""
    calibrated_runs: int | None
    checkpoint: Checkpoint
    """The checkpoint again. The report of saving this one shows the error."""
    number: int
    """Its place among the candidates, from 1. In the graph, that is the number of its input."""
    finished_error: float | None = None
    """The relative L2 error of the finished results, or None if there are none or they hold NaN."""
    finished: Sequence[Tensor] = field(default=(), repr=False, compare=False)
    """The result of each run that counted."""
    psnr: float | None = None
    """That of the decoded pictures, in dB. None if there are none, or they are the reference's."""
    picture: str | None = field(default=None, repr=False)
    """A thumbnail of one of those pictures, as a data URL."""


@dataclass(frozen=True, repr=False)
class Measurement:
    """``str()`` gives a table, and ``to_dict()`` has every figure."""

    candidates: Sequence[CandidateResult]
    calls: int
    """The number of calls that the errors were measured on."""
    run_on: str
    reference_seconds_per_step: float | None
    notes: Sequence[Message]
    reference_finished: Sequence[Tensor] = field(default=(), compare=False)
    """The reference's result for each run that counted."""
    reference_picture: str | None = None

    def is_best(self, candidate: CandidateResult) -> bool:
        """Whether no other candidate is better in size or error, and as good in the other."""
        if (error := self._ranked_error(candidate)) is None:
            return False
        others = ((one.bytes, self._ranked_error(one)) for one in self.candidates)
        return not any(
            (other < error and size <= candidate.bytes * _SAME_SIZE)
            or (other == error and size < candidate.bytes)
            for size, other in others
            if other is not None
        )

    def _ranked_error(self, candidate: CandidateResult) -> float | None:
        return candidate.finished_error if self.reference_finished else candidate.error

    def to_dict(self, audience: Audience = "python") -> dict[str, Any]:
        candidates = [
            {
                key: value
                for key, value in vars(one).items()
                if key not in ("checkpoint", "finished")
            }
            | {"best": self.is_best(one)}
            for one in self.candidates
        ]
        return {
            "version": VERSION,
            "kind": "measurement",
            "calls": self.calls,
            "runs": len(self.reference_finished),
            "reference_picture": self.reference_picture,
            "run_on": self.run_on,
            "reference_seconds_per_step": self.reference_seconds_per_step,
            "candidates": candidates,
            "notes": [note.to_dict(audience) for note in self.notes],
        }

    def text(self, audience: Audience) -> str:
        title = f"One step's error, a quick estimate, on {counted(self.calls, 'call')}"
        if runs := len(self.reference_finished):
            title = f"Error of the finished result on {counted(runs, 'run')}"
        lines = [f"{title}, {self.run_on}:"]
        for one in self.candidates:
            error = _percent(self._ranked_error(one))
            details = [one.name]
            if one.psnr is not None:
                details.append(f"PSNR {one.psnr:.1f} dB")
            if runs:
                details.append(f"{_percent(one.error)} in one step")
            if one.seconds_per_step is not None:
                details.append(f"{one.seconds_per_step:.3g} s a step")
            if one.calibrated_runs is not None:
                details.append(f"calibrated on {counted(one.calibrated_runs, 'run')}")
            mark = "*" if self.is_best(one) else " "
            figures = f"{error:>7} {format_size(one.bytes):>10}"
            lines.append(f"{one.number:2} {mark} {figures}  {', '.join(details)}")
        lines.append("* No candidate of about this size, or smaller, has less error.")
        if self.reference_seconds_per_step is not None:
            lines.append(f"The reference takes {self.reference_seconds_per_step:.3g} s a step.")
        lines += [f"{'Note' if n.is_note else 'Warning'}: {n.text(audience)}" for n in self.notes]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.text("python")


def _percent(error: float | None) -> str:
    return "NaN" if error is None else f"{error:.2%}"
