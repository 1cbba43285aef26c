"""The disk space that a file's header shows could be saved, each time with the command."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..architectures.layers import other_part
from ..architectures.unused import unused_tensors
from ..base.sizes import format_size
from ..base.text import command_line
from ..loaders.profile import LoaderProfile
from ..planning.convert import bytes_saved_in_16_bits
from ..weights.plan import Plan

_LEAST_SHARE = 0.05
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
    convert = _command("convert", plan)
    cast, drop = ("--dtype", "fp16"), ("--drop-unused",)
    single = [
        Saving("cast", by_casting, "in FP16", (*convert, *cast)),
        Saving("drop_unused", by_dropping, "without its unused tensors", (*convert, *drop)),
    ]
    savings = [saving for saving in single if saving.bytes > _LEAST_SHARE * source.size]
    if len(savings) == len(single):
        both = by_casting + by_dropping - bytes_saved_in_16_bits(unused)
        how = "in FP16 and without its unused tensors"
        savings.append(Saving("cast_and_drop_unused", both, how, (*convert, *cast, *drop)))
    return sorted(savings, key=lambda saving: -saving.bytes)


def saving_by_quantizing(plan: Plan, profile: LoaderProfile) -> list[Saving]:
    """An estimate for a known model that is not quantized. Planning many takes too long."""
    if profile.survey is None or any(format.quantized for format in plan.formats):
        return []
    family, roles = profile.family, profile.survey.roles
    layers = (
        plan.weights[name]
        for name, role in roles.items()
        if role in ("linear", "experts") and not other_part(name)
        if not (family and family.keeps(name, "int8"))
    )
    saved = sum(layer.nbytes - math.prod(layer.shape) for layer in layers)
    command = *_command("quantize", plan), "--format", "recommended"
    is_worth_it = saved > _LEAST_SHARE * plan.container.size
    return [Saving("quantize", saved, "or so in 8 bits", command)] if is_worth_it else []


def _command(name: str, plan: Plan) -> tuple[str, ...]:
    source = plan.container
    return name, str(source.whole), *(("--part", source.part) if source.part else ())
