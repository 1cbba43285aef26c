"""The disk space that a file's header shows could be saved, each time with the command."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..architectures.unused import unused_tensors
from ..base.sizes import format_size
from ..base.text import command_line
from ..planning.convert import bytes_saved_in_16_bits
from ..weights.plan import Plan

LEAST_SHARE = 0.05
"""A saving of less than this share of the file is not worth a new file."""


class Saving(NamedTuple):
    kind: str
    bytes: int
    how: str
    """Words that follow the size, as in ``2 GB in FP16``."""
    command: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{format_size(self.bytes)} {self.how}"

    def to_dict(self) -> dict[str, Any]:
        command = command_line(self.command) if self.command else None
        return {"kind": self.kind, "bytes": self.bytes, "text": str(self), "command": command}


def savings_of(plan: Plan) -> list[Saving]:
    """What casting, leaving out unused tensors, and both together would save, largest first."""
    source = plan.container
    if source.kind == "gguf":  # ComfyUI-GGUF needs the tensors that it has in F32.
        return []
    unused = [plan.weights[name] for name in unused_tensors(plan.weights)]
    by_dropping = sum(weight.nbytes for weight in unused)
    by_casting = bytes_saved_in_16_bits(plan.weights.values())
    convert = "convert", str(source.whole), *(("--part", source.part) if source.part else ())
    cast, drop = ("--dtype", "fp16"), ("--drop-unused",)
    single = [
        Saving("cast", by_casting, "in FP16", (*convert, *cast)),
        Saving("drop_unused", by_dropping, "without its unused tensors", (*convert, *drop)),
    ]
    savings = [saving for saving in single if saving.bytes > LEAST_SHARE * source.size]
    if len(savings) == len(single):
        both = by_casting + by_dropping - bytes_saved_in_16_bits(unused)
        how = "in FP16 and without its unused tensors"
        savings.append(Saving("cast_and_drop_unused", both, how, (*convert, *cast, *drop)))
    return sorted(savings, key=lambda saving: -saving.bytes)
