"""What a file is, from its header and its declarations."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..base.errors import Audience, Message, PathLike
from ..base.sizes import format_size
from ..base.text import command_line, counted, some, table
from ..checkpoint import LoadOptions
from ..comfyui.families import family_of, is_text_encoder
from ..comfyui.gpus import Gpu, installed_gpu, named_gpu, native_gpus
from ..comfyui.releases import oldest_release
from ..conventions.claims import TensorClaims
from ..conventions.comfy import HEADER_KEY
from ..model.plan import Plan
from ..model.weights import Weight
from .diagnosis import Problem, diagnose
from .format_sizes import choice_lines, format_choices

_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Inspection:
    """``str(inspection)`` is the summary, and ``to_dict()`` has every figure."""

    path: Path
    facts: Mapping[str, Any]
    problems: Sequence[Problem]
    notes: Sequence[Message]
    weights: Mapping[str, Weight]

    def to_dict(self) -> dict[str, Any]:
        problems = [
            {
                "kind": kind,
                "message": message.text("cli"),
                "tensor": message.tensor,
                "command": command_line(message.command) if message.command else None,
            }
            for kind, message, _ in self.problems
        ]
        return {"version": 1, "path": str(self.path), **self.facts, "problems": problems}

    def view(self, audience: Audience) -> dict[str, Any]:
        """What the panel draws: every layer, and no folder."""
        layers = [
            {"name": name, "shape": w.shape, "format": w.format.name, "bytes": w.nbytes}
            for name, w in self.weights.items()
        ]
        messages = [*(problem.message for problem in self.problems), *self.notes]
        return {
            "version": 1,
            "kind": "inspection",
            "path": self.path.name,
            **self.facts,
            "problems": [{"kind": problem.kind} for problem in self.problems],
            "notes": [replace(message, file=None).to_dict(audience) for message in messages],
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
        rows.append(("ComfyUI", _releases(facts["oldest_comfyui"])))
        if facts["native_gpus"]:
            rows.append(("Native on", facts["native_gpus"]))
        rows.append(("Metadata", some(facts["metadata"], _SHOWN) or "none"))
        rows += [("Choices", line) for line in choice_lines(facts["choices"], facts["gpu"])]
        rows += [("Notes", note.without_folder().text(audience)) for note in self.notes]
        messages = [problem.message for problem in self.problems]
        for message in messages[:_SHOWN]:
            once = audience == "cli" and message.command and "LAYOUT" not in message.command
            shown = replace(message, file=None, command=(), remedy="" if once else message.remedy)
            rows.append(("Problems", shown.text(audience)))
        if len(self.problems) > _SHOWN:
            rows.append(("Problems", f"and {len(self.problems) - _SHOWN} more"))
        commands = dict.fromkeys(m.command for m in messages if m.command and audience == "cli")
        rows += [("Repair", command_line(command)) for command in commands]
        return table(rows if messages else [*rows, ("Problems", "none found")])

    def __str__(self) -> str:
        return self.text("python")


def inspect(
    path: PathLike,
    *,
    source_layout: str | None = None,
    gpu: Gpu | str | None = None,
    weights_key: str | None = None,
) -> Inspection:
    """Describe a checkpoint. Layers that cannot be decoded are listed, not raised.

    ``gpu`` names the card to judge the formats for, by default the one in this machine.
    """
    card = named_gpu(gpu) if gpu and isinstance(gpu, str) else gpu or installed_gpu()
    claims = LoadOptions(source_layout=source_layout, weights_key=weights_key).open(path)
    plan, container = claims.plan(), claims.container
    sizes, counts = Counter[str](), Counter[str]()
    for weight in plan.weights.values():
        sizes[weight.format.name] += weight.nbytes
        counts[weight.format.name] += 1
    problems, family = diagnose(claims, plan), family_of(claims.stored)
    facts = {
        "container": container.kind,
        "files": [file.path.name for file in container.files],
        "bytes": container.size,
        "tensors": len(plan.weights),
        "parameters": sum(math.prod(weight.shape) for weight in plan.weights.values()),
        "architecture": family and family.name,
        "conventions": sorted(set(claims.conventions.values())),
        "formats": {
            name: {"tensors": counts[name], "bytes": size, "share": size / (sizes.total() or 1)}
            for name, size in sizes.most_common()
        },
        "oldest_comfyui": _oldest(claims, plan) if all(p.loads for p in problems) else None,
        "native_gpus": native_gpus(
            {layer.format for layer in claims.layers.values()}, is_text_encoder(claims.stored)
        ),
        "gpu": card and card.name,
        "choices": [] if claims.problems else format_choices(plan, card),
        "metadata": dict(plan.metadata),
    }
    return Inspection(container.path, facts, problems, claims.notes, plan.weights)


def _oldest(claims: TensorClaims, plan: Plan) -> str:
    declared = "comfy" in claims.conventions.values()
    return oldest_release(plan.formats, HEADER_KEY in plan.metadata) if declared else "any"


def _releases(oldest: str | None) -> str:
    if oldest is None:
        return "no stock release loads it correctly as it is"
    if oldest == "any":
        return "any release that knows the architecture"
    releases = f"a release {oldest}" if oldest.startswith("after") else f"{oldest} or newer"
    return f"{releases}; before 0.3.68 it loads as garbage (the legacy convention serves those)"
