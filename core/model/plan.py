"""A plan: every tensor of a model, in the format that it will be written in."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..base.dtypes import COMPUTE
from ..base.errors import Message, WeightpressError
from ..containers.base import Container
from ..formats import FORMATS
from ..formats.base import Format
from .computed import Decoded
from .weights import Weight


class Goal(NamedTuple):
    """What the last step that changes formats was asked for."""

    format: str | None = None
    """The id of a format, or the name of a dtype. None leaves it to a recipe or another file."""
    has_budget: bool = False
    size: int | None = None
    """The most bytes that the output may take."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """It holds no values and no open file. The plan of a file that was just opened copies it."""

    container: Container
    weights: Mapping[str, Weight]
    metadata: Mapping[str, str]
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why a weight was kept, or was given another format than the one asked for."""
    notes: tuple[Message, ...] = ()
    unscaled: Mapping[str, Message] = field(default_factory=dict)
    """The weights whose scale is missing, each with the error to raise if it is used."""
    old_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each tensor that was renamed or fused, the names that it had in the file."""
    target: str = "comfy"
    goal: Goal | None = None

    def with_notes(self, notes: Iterable[Message]) -> Plan:
        return replace(self, notes=(*self.notes, *notes))

    def check_scales(self) -> None:
        if self.unscaled:
            raise WeightpressError.of(next(iter(self.unscaled.values())))

    @property
    def formats(self) -> set[Format]:
        return {weight.format for weight in self.weights.values()}

    @property
    def label(self) -> str:
        """What the output holds, as a word for its default name."""
        if self.goal is None:
            return "converted"
        quantized, plain = Counter[str](), Counter[str]()
        for weight in self.weights.values():
            counts = quantized if weight.format.quantized else plain
            counts[weight.format.id] += math.prod(weight.shape)
        decoded = any(isinstance(weight.format, Decoded) for weight in self.weights.values())
        if quantized and (self.goal.has_budget or decoded):
            return "mixed"
        held = quantized or plain
        # The format that was asked for names the file even if most layers had to fall back.
        main = (
            self.goal.format
            if self.goal.format in held
            else max(held, key=held.__getitem__, default="")
        )
        if main not in (*FORMATS, *COMPUTE) or not main:
            return "converted"
        word = main.replace("-", "_")
        return f"{word}_scaled" if main.startswith("fp8") else word
