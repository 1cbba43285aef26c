"""The report of a conversion: the size, the error and the reason for every tensor's format."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from ..base.errors import Audience, Message
from ..base.sizes import format_size
from ..base.text import counted, printable, table
from ..loaders.releases import releases_from
from ..loaders.verdict import Verdict
from ..weights.plan import MeasuredOutput

VERSION = 1
_BLOCK = re.compile(r"(?<=\.)([0-9]{1,9})(?=\.)")


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    source_format: str
    format: str
    bytes: int
    converted: bool
    error: float | None
    """Relative L2 error against the source plus its LoRAs; None where nothing was measured."""
    reason: str
    lora_survives: float | None = None


@dataclass(frozen=True)
class LoraReport:
    """How much of the LoRAs and merges survives rounding. After a dry run the figures are None."""

    tensors: int
    survives: float | None
    """The result minus the unpatched source, projected on the change. 1 means all survives."""
    noise: float | None
    """The norm of those tensors' rounding error, divided by the norm of the change."""

    def __str__(self) -> str:
        changes = f"changes {counted(self.tensors, 'tensor')}"
        if self.survives is None or self.noise is None:
            return changes
        noise = f"the rounding error is {self.noise:.3g} times its size"
        return f"{changes}; {self.survives:.1%} of it survives, and {noise}"


@dataclass(frozen=True, repr=False)
class Report:
    """The result of saving. ``str(report)`` is a summary, and ``to_dict()`` has every figure."""

    input: Path
    output: Path
    files: Sequence[Path]
    input_bytes: int
    output_bytes: int
    tensors: Sequence[TensorReport]
    notes: Sequence[Message]
    architecture: str | None
    seconds: float = 0.0
    backend: str | None = None
    """The backend that ran, or None after a dry run."""
    error: float | None = None
    """Relative L2 error over all converted tensors."""
    lora: LoraReport | None = None
    oldest_comfyui: str | None = None
    native_gpus: str | None = None
    loader: Verdict | None = None
    calibrated_runs: int | None = None
    """The number of runs that the model was calibrated on, or None if it was not calibrated."""
    output_error: MeasuredOutput | None = None
    """The error of the model's prediction, if it was measured."""
    typical_errors: Mapping[str, float] = field(default_factory=dict)
    """For each format in the output, the error that its weights usually have."""
    kept: bool = False
    """Whether the source is the recommended file already, so that it stands as the output."""
    skipped: bool = False
    """Whether the output was there already, so that it was only measured."""

    @property
    def worst(self) -> TensorReport | None:
        """The tensor with the largest error, or None if no error was measured."""
        measured = (tensor for tensor in self.tensors if tensor.error is not None)
        return max(measured, key=lambda tensor: tensor.error or 0, default=None)

    def to_dict(self, audience: Audience = "cli") -> dict[str, Any]:
        """The report as JSON data. It has file names but no folders, so it is safe to share."""
        worst = self.worst
        return {
            "version": VERSION,
            "kind": "conversion",
            "input": self.input.name,
            "output": self.output.name,
            "files": [file.name for file in self.files],
            "architecture": self.architecture,
            "input_bytes": self.input_bytes,
            "output_bytes": self.output_bytes,
            "seconds": self.seconds,
            "backend": self.backend,
            "skipped": self.skipped,
            "kept": self.kept,
            "error": self.error,
            "typical_errors": dict(self.typical_errors),
            "worst": {"name": worst.name, "error": worst.error} if worst else None,
            "lora": asdict(self.lora) if self.lora else None,
            "warnings": [note.without_folder().text(audience) for note in self.notes],
            "notes": [note.to_dict(audience) for note in self.notes],
            "loader": self.loader and self.loader.to_dict(audience),
            "calibrated_runs": self.calibrated_runs,
            "output_error": self.output_error and self.output_error._asdict(),
            "oldest_comfyui": self.oldest_comfyui,
            "native_gpus": self.native_gpus,
            "tensors": [vars(tensor) | {"shape": list(tensor.shape)} for tensor in self.tensors],
        }

    def summary(self, audience: Audience = "python") -> str:
        """A table of the main figures, without the notes and warnings."""
        sizes = f"{format_size(self.input_bytes)} -> {format_size(self.output_bytes)}"
        if not self.backend:
            sizes += f", exactly {self.output_bytes:,} bytes"
        several = f" ({len(self.files)} files)" if len(self.files) > 1 else ""
        done = "Already saved" if self.skipped else "Wrote"
        rows = [
            (done if self.backend else "Would write", f"{self.output}{several}"),
            ("Size", f"{sizes} ({self.output_bytes / max(self.input_bytes, 1):.1%})"),
        ]
        if self.kept:
            rows = [("Keep", str(self.output)), ("Size", format_size(self.output_bytes))]
        if self.architecture:
            rows.append(("Model", self.architecture))
        if self.loader:
            rows.append(self.loader.row(audience))
        if self.oldest_comfyui and self.native_gpus:
            rows.append(("Needs", releases_from(self.oldest_comfyui)))
            rows.append(("Native on", self.native_gpus))
        if self.backend:
            rows.append(("Time", f"{self.seconds:.1f} s, backend {self.backend}"))
        if self.worst and self.error is not None:
            worst = f"worst {self.worst.error:.2%} in {self.worst.name}"
            rows.append(("Error", f"{self.error:.2%} overall, {worst}"))
        if self.output_error:
            error, calls, run_on, finished = self.output_error
            figures = f"{error:.2%} output error in one step, on {counted(calls, 'call')}, {run_on}"
            if finished is not None:
                figures = f"{finished:.2%} in the finished result; {figures}"
            rows.append(("As run", figures))
        if self.calibrated_runs is not None:
            rows.append(
                ("Calibrated", _calibrated_text(self.calibrated_runs, self.error, audience))
            )
        elif self.native_gpus:
            rows.append(("Calibrated", "no"))
        if self.lora:
            rows.append(("LoRA", str(self.lora)))
        rows += [("Converted", line) for line in self._groups(converted=True)]
        rows += [("Kept", line) for line in self._groups(converted=False) if not self.kept]
        return table(rows)

    def listing(self) -> str:
        """A line for each matrix, and for each other tensor that was converted."""
        lines = []
        for tensor in sorted(self.tensors, key=lambda tensor: _in_numeric_order(tensor.name)):
            error = "" if tensor.error is None else f"{tensor.error:.2%}"
            if tensor.converted or len(tensor.shape) == 2:
                line = f"{tensor.format:13}{error:7}{tensor.name} {list(tensor.shape)}"
                lines.append(printable(f"{line}  {tensor.reason}".rstrip()))
        return "\n".join(lines)

    def grouped_listing(self) -> str:
        """Like ``listing``, with one line for a layer in all the blocks that treat it alike."""
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for tensor in sorted(self.tensors, key=lambda tensor: _in_numeric_order(tensor.name)):
            if tensor.converted or len(tensor.shape) == 2:
                before, number, after = (*_BLOCK.split(tensor.name, maxsplit=1), "", "")[:3]
                details = f"{list(tensor.shape)}  {tensor.reason}"
                groups[tensor.format, before, after, details].append(number)
        return "\n".join(
            printable(f"{format:13}{before}{_ranges(numbers)}{after} {details}".rstrip())
            for (format, before, after, details), numbers in groups.items()
        )

    def text(self, audience: Audience) -> str:
        """The summary, followed by the notes and warnings as worded for ``audience``."""
        notes = (f"{'Note' if n.is_note else 'Warning'}: {n.text(audience)}" for n in self.notes)
        return "\n".join([self.summary(audience), *notes])

    def __str__(self) -> str:
        return self.text("python")

    def _groups(self, converted: bool) -> list[str]:
        """One line for each group of tensors that share a format and a reason, largest first."""
        groups: dict[tuple[str, str], list[TensorReport]] = defaultdict(list)
        for tensor in self.tensors:
            if tensor.converted == converted:
                change = f" to {tensor.format}" if converted else ""
                groups[change, tensor.reason].append(tensor)
        lines = []
        for (change, reason), tensors in groups.items():
            size = sum(tensor.bytes for tensor in tensors)
            example = max(tensors, key=lambda tensor: tensor.bytes).name
            if len(tensors) > 1:
                example += ", ..."
            why = f": {reason} ({example})" if reason else ""
            count = counted(len(tensors), "tensor")
            lines.append((size, f"{count}{change}, {format_size(size)}{why}"))
        return [line for _, line in sorted(lines, reverse=True)]


def _calibrated_text(runs: int, weight_error: float | None, audience: Audience) -> str:
    text = f"on {counted(runs, 'run')}"
    if weight_error is None:
        return text
    cause = f"{text}. That raises the weights' error, in order to lower the output's."
    return Message(cause, "To see that one, use {measure}.").text(audience)


def _in_numeric_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _ranges(numbers: Sequence[str]) -> str:
    """Join ascending numbers, as in ``{0-3,7}``. A single one stays as it is."""
    if len(numbers) == 1:
        return numbers[0]
    runs = groupby(enumerate(map(int, numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return "{" + ",".join(f"{s[0]}-{s[-1]}" if s[1:] else str(s[0]) for s in spans) + "}"
