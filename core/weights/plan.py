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
from ..disk.tensors import Tensor
from ..formats import FORMATS, is_gguf
from ..formats.base import Format
from ..formats.mixes import base_format
from .computed import Decoded
from .weights import Weight


class RequestedFormat(NamedTuple):
    """What the user asked for in the last step that changes formats."""

    format: str | None = None
    """The id of a format or the name of a dtype. None if the user named no format."""
    has_budget: bool = False
    size: int | None = None
    """The maximum size of the output, in bytes."""
    gguf: bool | None = None
    """Whether the formats need a GGUF file or a safetensors file. None if either will do."""


class MergedLora(NamedTuple):
    strength: float
    files: Sequence[Tensor]
    """The bytes of the LoRA's files and of its config."""


class MeasuredOutput(NamedTuple):
    """The relative error of a model's prediction, as it was measured on sample calls."""

    error: float
    calls: int
    run_on: str
    """Where it was run, or which GPU's rounding was imitated."""
    finished_error: float | None = None
    """The relative error of the finished result, if whole runs were measured too."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Every tensor of a model in its output format. It holds no tensor data and no open file.

    The plan of a newly opened file leaves every tensor as it is stored.
    """

    container: Container
    weights: Mapping[str, Weight]
    metadata: Mapping[str, str]
    reasons: Mapping[str, str] = field(default_factory=dict)
    """For each weight that did not get the requested format, the reason."""
    notes: tuple[Message, ...] = ()
    unscaled: Mapping[str, Message] = field(default_factory=dict)
    """The weights whose scale is missing, each with the error to raise if it is used."""
    old_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each tensor that was renamed or fused, the names that it had in the file."""
    is_for_comfyui: bool = False
    """Whether it came from diffusers or transformers, and now has all that ComfyUI needs."""
    loras: tuple[MergedLora, ...] = ()
    target: str = "comfy"
    goal: RequestedFormat | None = None
    output_error: MeasuredOutput | None = None

    def with_notes(self, notes: Iterable[Message]) -> Plan:
        return replace(self, notes=(*self.notes, *notes))

    def check_scales(self) -> None:
        """Raise an error if any weight's scale is missing."""
        if self.unscaled:
            raise WeightpressError.of(next(iter(self.unscaled.values())))

    @property
    def formats(self) -> set[Format]:
        return {weight.format for weight in self.weights.values()}

    @property
    def label(self) -> str:
        """A word that describes the output, such as ``fp8_scaled``, for its default file name."""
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
        # The file is named after the requested format, even if most layers had to use a fallback.
        main = self.goal.format
        if main is None or base_format(main) not in held:
            main = max(held, key=held.__getitem__, default=None)
        if main and is_gguf(main):
            return main.upper()
        if main is None or main not in (*FORMATS, *COMPUTE):
            return "converted"
        word = main.replace("-", "_")
        return f"{word}_scaled" if main.startswith("fp8") else word
