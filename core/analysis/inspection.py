"""Describing a checkpoint from its header and the declarations of its quantized layers."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..architectures.families import family_of, is_text_encoder
from ..base.errors import Audience, Finding, Message, PathLike, WeightpressError
from ..base.sizes import format_size
from ..base.text import command_line, counted, some, table
from ..calibration.mark import calibrated_runs
from ..checkpoint import Checkpoint
from ..containers.gguf import is_mmproj
from ..conventions.claims import TensorClaims
from ..conventions.comfy import HEADER_KEY
from ..diagnosis import diagnose
from ..disk.reader import InputFile
from ..hardware.gpus import native_gpus
from ..hardware.machine import Machine
from ..loaders.comfyui import ComfyUI
from ..loaders.releases import oldest_release, releases_from
from ..loaders.verdict import Verdict
from ..lora.keys import is_lora
from ..opening import LoadOptions, part_sizes
from ..renaming.schemes import scheme_of
from ..weights.not_finite import find_not_finite, not_finite_warning
from ..weights.plan import Plan
from ..weights.weights import Weight
from ..weights.workers import Progress
from .format_table import table_lines, table_or_none
from .savings import Saving, saving_by_quantizing, savings_of

_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Inspection:
    """The result of ``inspect``. ``str()`` gives a summary, and ``to_dict()`` every figure."""

    path: Path
    facts: Mapping[str, Any]
    problems: Sequence[Finding]
    notes: Sequence[Message]
    weights: Mapping[str, Weight]
    loader: Verdict
    is_clean: bool
    formats: Mapping[str, Any] | None
    """The table of formats, if the model can be saved at all."""
    savings: Sequence[Saving]
    files: Sequence[InputFile]
    has_read_values: bool = False

    @property
    def messages(self) -> list[Message]:
        return [*(problem.message for problem in self.problems), *self.notes]

    @property
    def what(self) -> str:
        """A few words on the model and its main format."""
        identity, model = self.loader.identity, self.facts["architecture"]
        if is_lora(self.weights):
            model = "LoRA"
        elif is_mmproj(self.facts["metadata"]):
            model = "vision tower"
        elif identity and is_text_encoder(self.weights):
            model = f"text encoder {identity.model}"
        elif not model:
            model = f"for {identity.title}" if identity else "unknown model"
        return ", ".join([model, *list(self.facts["formats"])[:1]])

    @property
    def without_problems(self) -> str:
        """What to say if the list of problems is empty."""
        if not self.is_clean:
            return "none for certain, but see the loader's verdict and the notes"
        if self.has_read_values:
            return "none found"
        return "none found in the header; the values were not read"

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "path": str(self.path),
            **self.facts,
            "loader": self.loader.to_dict("cli"),
            "problems": [problem_as_dict(problem) for problem in self.problems],
            "savings": [saving.to_dict() for saving in self.savings],
        }

    def view(self, audience: Audience) -> dict[str, Any]:
        """The JSON data for the node's panel. It lists every layer, and names no folders."""
        layers = [
            {"name": name, "shape": w.shape, "format": w.format.name, "bytes": w.nbytes}
            for name, w in self.weights.items()
        ]
        return {
            "version": 1,
            "kind": "inspection",
            "path": self.path.name,
            **self.facts,
            "loader": self.loader.to_dict(audience),
            "problems": [_problem_in_brief(problem) for problem in self.problems],
            "notes": [message.to_dict(audience) for message in _once_each(self.messages)],
            "without_problems": self.without_problems,
            "savings": self._savings_in_words(audience),
            "layers": layers,
        }

    def text(self, audience: Audience) -> str:
        facts = self.facts
        files = counted(len(facts["files"]), f"{facts['container']} file")
        rows = [
            ("Path", str(self.path)),
            ("Size", f"{format_size(facts['bytes'])} in {files}"),
            ("Holds", f"{facts['parameters']:,} weights in {counted(facts['tensors'], 'tensor')}"),
            ("Architecture", facts["architecture"] or "unknown"),
            ("Convention", ", ".join(facts["conventions"]) or "none: no layer has a scale"),
        ]
        for name, share in facts["formats"].items():
            count = counted(share["tensors"], "tensor")
            rows.append(("Formats", f"{share['share']:6.1%}  {name} ({count})"))
        for part in facts["parts"]:
            rows.append(("Parts", f"{part['name']}, {format_size(part['bytes'])}"))
        rows.append(self.loader.row(audience))
        if oldest := facts["oldest_comfyui"]:
            rows.append(("Needs", _releases(oldest)))
        if facts["native_gpus"]:
            rows.append(("Native on", facts["native_gpus"]))
        if facts["calibrated_runs"] is not None:
            rows.append(("Calibrated", f"on {counted(facts['calibrated_runs'], 'run')}"))
        rows.append(("Metadata", some(facts["metadata"], _SHOWN) or "none"))
        rows += [("Choices", line) for line in (table_lines(self.formats) if self.formats else ())]
        if chosen := facts["recommendation"]:
            rows += [
                ("Recommended", line) for line in (chosen["reason"], *chosen["doubts"][audience])
            ]
        rows += [("Could save", line) for line in self._savings_in_words(audience)]
        rows += [("Notes", note.without_folder().text(audience)) for note in self.notes]
        messages = [problem.message for problem in self.problems]
        for message in messages[:_SHOWN]:
            # On the command line, a complete repair command is shown once, below the problems.
            has_repair = audience == "cli" and message.command and "LAYOUT" not in message.command
            remedy = "" if has_repair else message.remedy
            shown = replace(message, file=None, command=(), remedy=remedy)
            rows.append(("Problems", shown.text(audience)))
        if len(self.problems) > _SHOWN:
            rows.append(("Problems", f"and {len(self.problems) - _SHOWN} more"))
        if audience == "cli":
            commands = dict.fromkeys(message.command for message in messages if message.command)
            rows += [("Repair", command_line(command)) for command in commands]
        if not messages:
            rows.append(("Problems", self.without_problems))
        return table(rows)

    def _savings_in_words(self, audience: Audience) -> list[str]:
        if audience == "cli":
            return [f"{saving}: {command_line(saving.command)}" for saving in self.savings]
        return [str(saving) for saving in self.savings]

    def __str__(self) -> str:
        return self.text("python")


def _problem_in_brief(problem: Finding) -> dict[str, Any]:
    command = problem.message.command
    is_mendable = command[:1] == ("convert",) and "LAYOUT" not in command
    return {"kind": problem.kind, "blocks_loading": problem.blocks_loading, "mendable": is_mendable}


def _once_each(messages: Sequence[Message]) -> list[Message]:
    """One message for all that differ only in their tensor, with their count."""
    groups = defaultdict(list)
    for message in messages:
        groups[message.cause, message.remedy].append(replace(message, file=None))
    return [
        replace(first, cause=f"{first.cause} The same holds for {len(rest)} more.")
        if rest
        else first
        for first, *rest in groups.values()
    ]


def problem_as_dict(problem: Finding) -> dict[str, Any]:
    message = problem.message
    return {
        "kind": problem.kind,
        "message": message.text("cli"),
        "tensor": message.tensor,
        "command": command_line(message.command) if message.command else None,
    }


def with_values_checked(inspection: Inspection, progress: Progress | None) -> Inspection:
    """Read every value, and add a problem if any is NaN or infinity."""
    problems = list(inspection.problems)
    if found := find_not_finite(inspection.weights, "auto", progress):
        problems.append(Finding("not_finite", not_finite_warning(found, inspection.path)))
    return replace(inspection, problems=problems, has_read_values=True)


def inspect_with(
    comfyui: ComfyUI, path: PathLike, options: LoadOptions, machine: Machine | None
) -> Inspection:
    """With no ``machine``, the result has no table of formats, which saves most of the time."""
    claims = options.with_first_model(path).open(path)
    plan = claims.plan()
    if options.part and not claims.container.part:
        cause = "it is one file, which is inspected as a whole."
        raise WeightpressError(cause, "Leave {part} out.", claims.container.path)
    container = claims.container
    sizes, counts = Counter[str](), Counter[str]()
    for weight in plan.weights.values():
        sizes[weight.format.name] += weight.nbytes
        counts[weight.format.name] += 1
    profile = comfyui.profile(plan)
    diagnosis = diagnose(claims, plan, profile)
    problems = diagnosis.findings
    loads = not any(problem.blocks_loading for problem in problems)
    family = scheme_of(claims.stored) or family_of(claims.stored)
    formats = None
    if machine and not claims.problems:
        formats = table_or_none(Checkpoint(plan), {"gpu": machine.gpu, "ram": machine.ram}, comfyui)
    facts = {
        "container": container.kind,
        "files": [file.path.name for file in container.files],
        "bytes": container.size,
        "tensors": len(plan.weights),
        "parameters": sum(math.prod(weight.shape) for weight in plan.weights.values()),
        "architecture": family.name if family else None,
        "conventions": sorted(set(claims.conventions.values())),
        "formats": {
            name: {"tensors": counts[name], "bytes": size, "share": size / (sizes.total() or 1)}
            for name, size in sizes.most_common()
        },
        "oldest_comfyui": _oldest(claims, plan) if loads else None,
        "native_gpus": native_gpus(
            {layer.format for layer in claims.layers.values()}, is_text_encoder(claims.stored)
        ),
        "calibrated_runs": calibrated_runs(plan),
        "gpu": machine.gpu.name if machine and machine.gpu else None,
        "choices": [row for row in formats["rows"] if row["format"]] if formats else [],
        "recommendation": formats and formats["recommendation"],
        "metadata": dict(plan.metadata),
        "parts": [{"name": name, "bytes": size} for name, size in part_sizes(plan).items()],
    }
    notes, verdict = [*diagnosis.notes], diagnosis.verdict
    said = [*notes, *(problem.message for problem in problems)]
    lacking = comfyui.notes_on(plan.formats, container.kind == "gguf")
    notes += [note for note in lacking if note not in said]
    savings = [] if claims.problems or claims.unscaled else savings_of(plan)
    if not machine and verdict.verdict == "loads":  # The table of formats would say it better.
        savings = sorted([*savings, *saving_by_quantizing(plan, profile)], key=lambda s: -s.bytes)
    return Inspection(
        container.path,
        facts,
        problems,
        notes,
        plan.weights,
        verdict,
        diagnosis.is_clean,
        formats,
        savings,
        container.files,
    )


def _oldest(claims: TensorClaims, plan: Plan) -> str | None:
    if claims.container.kind == "gguf":
        return None
    declared = "comfy" in claims.conventions.values()
    return oldest_release(claims.layers, HEADER_KEY in plan.metadata) if declared else "any"


def _releases(oldest: str) -> str:
    if oldest == "any":
        return releases_from(oldest)
    older = "before 0.3.68 it loads as garbage (the legacy convention serves those)"
    return f"{releases_from(oldest)}; {older}"
