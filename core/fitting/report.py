"""The plan or the result of a fit: as JSON data, as text, and as files to share."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..base.errors import Audience, Message
from ..base.sizes import format_size
from ..base.text import counted, printable
from ..reports.html import document_bytes
from ..reports.report import VERSION
from .fitting import Fitting
from .models import Model
from .proving import Proof

MARKDOWN_MARK = "<!-- This is a weightpress report. -->"
_SIDES = {"before": "Original", "after": "Converted"}


@dataclass(frozen=True, repr=False)
class FitReport:
    """The result of ``fit``. ``str(report)`` is a summary, and ``to_dict()`` has every figure."""

    fitting: Fitting
    output: Path | None = None
    """The switched workflow's file, if one was written or is planned."""

    def to_dict(self, audience: Audience = "cli") -> dict[str, Any]:
        """It names files as the workflow does, and has no path of this PC."""
        fitting, plan = self.fitting, self.fitting.plan
        disks, machine = fitting.disks(), plan.setting.machine
        return {
            "version": VERSION,
            "kind": "fit",
            "input": plan.workflow.path and plan.workflow.path.name,
            "output": self.output and self.output.name,
            "finished": fitting.new_workflow is not None,
            "machine": machine.in_words(),
            "bytes_before": sum(model.bytes_before or 0 for model in plan.models),
            "bytes_after": sum(model.bytes_after or 0 for model in plan.models),
            "memory_bytes": machine.ram_room,
            "smaller_bytes": plan.smaller_bytes,
            "disks": [{"needed": needed, "free": free} for _, needed, free in disks],
            "models": [_row(model, audience) for model in plan.models],
            "deletable": self._deletable(),
            "proof": fitting.proof,
            "notes": [note.to_dict(audience) for note in plan.notes],
        }

    def _deletable(self) -> list[str]:
        """The files that the new workflow no longer names. Other workflows may need them."""
        models = self.fitting.plan.models
        elsewhere = {model.use.key[1] for model in models if model.use.kind is None}
        unused = (
            m.use for m in models if (m.job or m.is_dropped) and m.use.key[1] not in elsewhere
        )
        return [use.name for use in unused] if self.fitting.new_workflow is not None else []

    def text(self, audience: Audience = "python") -> str:
        data, models = self.to_dict(audience), self.fitting.plan.models
        lines = [f"For {data['machine']}:", ""]
        for row, model in zip(data["models"], models, strict=True):
            lines += [_headline(row), f"    {row['reason']}"]
            lines += [f"    {_labelled(note, audience)}" for note in _notes_of(model)]
        before, after = (format_size(data[key]) for key in ("bytes_before", "bytes_after"))
        room = format_size(data["memory_bytes"])
        lines += ["", f"In all: {before} -> {after}. Main memory has {room} for models."]
        for disk in data["disks"]:
            lines.append(
                f"Disk: {format_size(disk['needed'])} needed, {format_size(disk['free'])} free."
            )
        lines += [_labelled(note, audience) for note in self.fitting.plan.notes]
        if smaller := data["smaller_bytes"]:
            size = f"{smaller / 1e9:.2f}GB"
            option = f"--size {size}" if audience == "cli" else f'size="{size}"'
            lines.append(f"Note: For a smaller set with more error, use {option}.")
        if data["proof"]:
            lines += ["", *_proof_lines(data["proof"])]
        if not self.fitting.plan.converted:
            lines += ["", "There is nothing to convert."]
        if data["finished"] and self.output:
            lines += ["", f"Open {self.output} in ComfyUI."]
        if data["deletable"]:
            lines.append("It no longer needs these files, though other workflows may:")
            lines += [f"    {name}" for name in data["deletable"]]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def files(self, path: Path, audience: Audience = "cli") -> dict[Path, bytes]:
        """The report as HTML, JSON or Markdown, by the suffix. Markdown has picture files too."""
        data = self.to_dict(audience)
        if path.suffix.lower() != ".md":
            return {path: document_bytes(data, path, data["input"] or "Fit to this PC")}
        sides = {side: (data["proof"] or {}).get(side) or {} for side in _SIDES}
        pictures = {side: picture_path(path, side) for side in sides if sides[side].get("picture")}
        files = {
            file: base64.b64decode(sides[side]["picture"].partition(",")[2])
            for side, file in pictures.items()
        }
        return files | {path: _markdown(data, pictures).encode()}


def picture_path(report: Path, side: str) -> Path:
    return report.with_name(f"{report.stem}_{side}.jpg")


def _notes_of(model: Model) -> list[Message]:
    late = [note for note in model.report.notes if not note.is_note] if model.report else []
    notes = (replace(note.without_folder(), command=()) for note in (*model.notes, *late))
    return [note for note in dict.fromkeys(notes) if note.cause not in model.reason or note.remedy]


def _row(model: Model, audience: Audience) -> dict[str, Any]:
    report = model.report
    return {
        "file": model.use.name,
        "folder": model.use.kind,
        "action": model.action,
        "format": model.format,
        "bytes_before": model.bytes_before,
        "bytes_after": model.bytes_after,
        "output": model.output_name,
        "reason": model.reason,
        "baked_loras": list(model.baked),
        "skipped": report.skipped if report else model.seems_finished,
        "error": report and report.error,
        "calibrated_runs": report and report.calibrated_runs,
        "notes": [note.to_dict(audience) for note in _notes_of(model)],
    }


def _headline(row: dict[str, Any]) -> str:
    if row["bytes_before"] is None:
        return f"{row['file']}: {'missing' if row['action'] == 'missing' else 'left alone'}"
    start = f"{row['file']}: {format_size(row['bytes_before'])}"
    if row["action"] != "convert":
        return f"{start}, kept" if row["bytes_after"] else start
    there = ", which is there already" if row["skipped"] else ""
    return f"{start} -> {format_size(row['bytes_after'])} as {row['output']}{there}"


def _labelled(note: Message, audience: Audience) -> str:
    return f"{'Note' if note.is_note else 'Warning'}: {note.text(audience)}"


def _proof_lines(proof: Proof) -> list[str]:
    lines = [f"{title}: {_costs(proof[side])}" for side, title in _SIDES.items() if proof[side]]
    if proof["why_no_before"]:
        lines.append(f"The original does not run here: {proof['why_no_before']}")
    if proof["psnr"] is not None:
        lines.append(f"PSNR between their pictures: {proof['psnr']:.1f} dB.")
    return lines


def _costs(side: dict[str, Any]) -> str:
    vram = f" and {format_size(side['peak_vram'])} in the GPU" if side["peak_vram"] else ""
    return f"{side['seconds']:.1f} s, at most {format_size(side['peak_ram'])} of memory{vram}"


def _markdown(data: dict[str, Any], pictures: dict[str, Path]) -> str:
    lines = [
        MARKDOWN_MARK,
        "## Conversion",
        "",
        f"Made with weightpress, for {_plain(data['machine'])}.",
        "",
    ]
    lines += ["| file | made from | format | size | calibrated |", "|---|---|---|---|---|"]
    for row in (row for row in data["models"] if row["action"] == "convert"):
        output, *sources = (
            _plain(re.split(r"[/\\]", name)[-1])
            for name in (row["output"], row["file"], *row["baked_loras"])
        )
        size = f"{format_size(row['bytes_after'])}, from {format_size(row['bytes_before'])}"
        runs = f"on {counted(row['calibrated_runs'], 'run')}" if row["calibrated_runs"] else "no"
        lines.append(
            f"| {output} | {' + '.join(sources)} | {_plain(row['format'])} | {size} | {runs} |"
        )
    if proof := data["proof"]:
        sides = [side for side in _SIDES if proof[side]]
        shown = [
            f"![{_SIDES[s]}]({quote(pictures[s].name)})" if s in pictures else "" for s in sides
        ]
        lines += ["", "The same prompt and seed, with the time to load the models:", ""]
        for cells in (
            map(_SIDES.get, sides),
            ["---"] * len(sides),
            shown,
            (_costs(proof[s]) for s in sides),
        ):
            lines.append(f"| {' | '.join(map(str, cells))} |")
        if proof["psnr"] is not None:
            lines += ["", f"PSNR: {proof['psnr']:.1f} dB."]
        if proof["failure"]:
            lines += ["", "The converted model failed this check."]
    return "\n".join([*lines, ""])


def _plain(text: str) -> str:
    """The text with every character escaped that Markdown or HTML would act on."""
    return re.sub(r"([\\`*_{}\[\]()<>#!|~&$])", r"\\\1", printable(text))
