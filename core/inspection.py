"""What a file is, from its header and its declarations."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import architectures
from .checkpoint import assemble
from .containers import open_container
from .conventions import read_layers
from .messages import Audience, Message, PathLike, counted, some
from .report import table
from .sizes import format_size

_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Inspection:
    """``str(inspection)`` is the summary, and ``to_dict()`` has every figure."""

    path: Path
    facts: Mapping[str, Any]
    problems: Sequence[Message]

    def to_dict(self) -> dict[str, Any]:
        problems = [{"message": p.text("cli"), "tensor": p.tensor} for p in self.problems]
        return {"version": 1, "path": str(self.path), **self.facts, "problems": problems}

    def text(self, audience: Audience) -> str:
        facts = self.facts
        files = counted(len(facts["files"]), f"{facts['container']} file")
        rows = [
            ("Path", str(self.path)),
            ("Size", f"{format_size(facts['bytes'])} in {files}"),
            ("Holds", f"{facts['parameters']:,} weights in {counted(facts['tensors'], 'tensor')}"),
            ("Convention", ", ".join(facts["conventions"]) or "none: no layer has a scale"),
        ]
        for name, share in facts["formats"].items():
            count = counted(share["tensors"], "tensor")
            rows.append(("Formats", f"{share['share']:6.1%}  {name} ({count})"))
        rows.append(("Metadata", some(facts["metadata"], _SHOWN) or "none"))
        rows += [("Problems", p.without_folder().text(audience)) for p in self.problems[:_SHOWN]]
        if len(self.problems) > _SHOWN:
            rows.append(("Problems", f"and {len(self.problems) - _SHOWN} more"))
        return table(rows)

    def __str__(self) -> str:
        return self.text("python")


def inspect(path: PathLike) -> Inspection:
    """Describe a checkpoint. Layers that cannot be decoded are listed, not raised."""
    found = read_layers(open_container(path))
    checkpoint, container = assemble(found), found.container
    sizes, counts = Counter[str](), Counter[str]()
    for weight in checkpoint.weights.values():
        sizes[weight.format.name] += weight.nbytes
        counts[weight.format.name] += 1
    problems = [*found.problems, *found.unscaled.values()]
    if misread := architectures.misread_layers(checkpoint.weights):
        problems.append(Message(f"{misread[0]}.", "Use {dequantize}.", path, misread[1][0]))
    facts = {
        "container": container.kind,
        "files": [member.file.path.name for member in container.members],
        "bytes": container.size,
        "tensors": len(checkpoint.weights),
        "parameters": sum(math.prod(weight.shape) for weight in checkpoint.weights.values()),
        "conventions": sorted(set(found.conventions.values())),
        "formats": {
            name: {"tensors": counts[name], "bytes": size, "share": size / (sizes.total() or 1)}
            for name, size in sizes.most_common()
        },
        "metadata": dict(checkpoint.metadata),
    }
    return Inspection(container.path, facts, problems)
