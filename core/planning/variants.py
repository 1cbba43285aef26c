"""The forms that one model could be saved in, each with its exact size and its speed on a GPU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ..architectures.families import is_text_encoder
from ..architectures.layers import BUNDLED_ENCODER, other_part
from ..architectures.parts import parts_in
from ..base.errors import WeightpressError
from ..checkpoint import Checkpoint, Step, StepContext
from ..formats import FORMATS, is_gguf
from ..formats.ggml import Ggml
from ..formats.typical import OUTPUT_ERRORS, typical_weight_error
from ..hardware.gpus import Gpu
from ..hardware.matmul import speed_of
from ..loaders.comfyui import ComfyUI
from ..output.destination import Destination
from ..output.layout import Layout, lay_out
from ..weights.plan import Plan
from ..weights.weights import Weight
from .convert import (
    bytes_saved_in_16_bits,
    cast_step,
    conversion_step,
    dequantize_step,
    holds_codes,
)
from .like import format_name
from .quantize import Quantize

Destinations = Mapping[bool, Destination]
"""The destinations that an output may have, by whether each is GGUF."""
Shares = Sequence[tuple[Weight, float]]


@dataclass(frozen=True, eq=False)
class Variant:
    """One form of a model."""

    format: str | None
    """The value of the option ``format`` that gives it, if one does."""
    label: str
    step: Step[Any]
    bytes: int
    resident: int
    """The bytes that run at one time. An all-in-one file's text encoder runs before the rest."""
    is_gguf: bool
    formats: frozenset[str]
    """The ids of its quantized formats. FP8 with no scale counts too."""
    speed: float | None
    """How many times as fast as 16 bits its layers were measured to be, if they were."""
    is_fast: bool
    """Whether most of its weights are multiplied faster than in 16 bits."""
    weight_error: float
    """The typical error of its weights, with that of a quantized source."""
    own_weight_error: float
    """The same if it were made from the 16-bit model."""
    typical_error: float | None
    """The typical error of a model's output, with that of the source. None if it is unknown."""


class _Start(NamedTuple):
    plan: Plan
    context: StepContext


class Variants:
    """Plans one model in any format. It detects the model once, and reads no weights."""

    def __init__(
        self, checkpoint: Checkpoint, step: Quantize, destinations: Destinations, gpu: Gpu | None
    ) -> None:
        """``checkpoint`` has the steps before ``step``, whose options apply in every format."""
        self.checkpoint, self.step, self.destinations = checkpoint, step, destinations
        self.gpu = gpu
        self.is_encoder = is_text_encoder(checkpoint.opened.weights)
        self.errors: list[WeightpressError] = []
        """Why each form that was asked for in vain cannot be had."""
        self._starts: dict[bool, _Start] = {}
        self._known: dict[object, Variant | None] = {}

    @property
    def may_be_gguf(self) -> bool:
        """Whether GGUF may be chosen unasked. It cannot hold an all-in-one file."""
        if len(self.destinations) == 1:
            return True in self.destinations
        has_pack = not self.destinations[True].comfyui.lacks_gguf_pack
        return has_pack and not parts_in(self.checkpoint.opened.weights)

    @property
    def failing(self) -> frozenset[str]:
        """The formats that are known to fail for this model."""
        if self.gpu is None or (self.is_encoder and self.gpu.encodes_on_cpu):
            return frozenset()
        return self.gpu.failing

    def for_comfyui(self, comfyui: ComfyUI) -> Variants:
        """The same model for a ComfyUI that differs only in its node packs."""
        other = copy(self)
        other.destinations = {k: replace(d, comfyui=comfyui) for k, d in self.destinations.items()}
        return other

    def loads(self, format: str) -> bool:
        """Whether the destination has this format, and its loader is known to take it."""
        if is_gguf(format):
            return self.may_be_gguf
        return False in self.destinations and format in self._start(False).context.profile.formats

    def in_format(self, format: str) -> Variant | None:
        return self._planned(format, format, is_gguf(format), self.step.in_format(format))

    def as_asked(self) -> Variant | None:
        """The form that the step's own like model or recipe gives."""
        return self._planned("asked", None, bool(self.step.goal and self.step.goal.gguf), self.step)

    def mixed(self, formats: Sequence[str], size: int) -> Variant | None:
        """The mix of these formats, narrowest first, that has the least error within a size."""
        step = self.step.mixed(formats, size)
        mix = self._planned((*formats, size), None, is_gguf(formats[0]), step)
        if mix and len(mix.formats) == 1:  # The format itself gives some layers more bits by rule.
            return replace(mix, label=f"{mix.label} throughout")
        return mix

    @cached_property
    def present(self) -> Variant | None:
        """The model with its values unchanged, or None if no destination can hold it so."""
        gguf = self.checkpoint.is_gguf if len(self.destinations) > 1 else True in self.destinations
        present = self._unquantized(conversion_step(self.step.target), gguf)
        source = self.checkpoint.opened.container
        if present is None or source.part or self.checkpoint.steps:
            return present
        others = present.bytes - present.resident
        return replace(present, bytes=source.size, resident=source.size - others)

    @cached_property
    def decoded(self) -> Variant | None:
        """The model in 16 bits."""
        return self._unquantized(dequantize_step(), False not in self.destinations)

    @cached_property
    def cast(self) -> Variant | None:
        """The model in FP16, if most of it has more bits than that."""
        weights = self.checkpoint.opened.weights.values()
        is_wide = 4 * bytes_saved_in_16_bits(weights) > sum(weight.nbytes for weight in weights)
        if not is_wide or False not in self.destinations:
            return None
        return self._unquantized(cast_step(self.step.target), gguf=False)

    def _unquantized(self, step: Step[None], gguf: bool) -> Variant | None:
        destination = self.destinations[gguf]
        try:
            plan, profile = self.checkpoint.then(step).plan_and_profile(destination)
            return self._variant(None, step, lay_out(plan, destination, profile))
        except WeightpressError as error:
            self.errors.append(error)
            return None

    def _planned(
        self, key: object, format: str | None, gguf: bool, step: Quantize
    ) -> Variant | None:
        if key not in self._known:
            try:
                plan, context = self._start(gguf)
                step.share_matches(self.step, plan)
                planned = step.apply(step.with_goal(plan), context)
                layout = lay_out(planned, context.destination, context.profile)
                self._known[key] = self._variant(format, step, layout)
            except WeightpressError as error:
                self.errors.append(error)
                self._known[key] = None
        return self._known[key]

    def _start(self, gguf: bool) -> _Start:
        if gguf not in self._starts:
            destination = self.destinations[gguf]
            plan = self.step.with_goal(self.checkpoint.plan_for(destination))
            plan = self.step.renamed(plan, destination)
            self._starts[gguf] = _Start(plan, StepContext(destination, destination.profile(plan)))
        return self._starts[gguf]

    def _variant(self, format: str | None, step: Step[Any], layout: Layout) -> Variant:
        weights = layout.weights
        shares = _shares(weights.values())
        names = list(dict.fromkeys(_name_of(weight) for weight, _ in shares))
        is_first_rounding = all(len(_roundings(weight)) == 1 for weight, _ in shares)
        own_figure = OUTPUT_ERRORS.get(format or "") if is_first_rounding else None
        speeds = [(speed_of(w, self.gpu), share) for w, share in shares if not self.is_encoder]
        is_measured = speeds and all(speed.ratio for speed, _ in speeds)
        has_encoder = bool(parts_in(weights))
        bundled = (
            w for n, w in weights.items() if has_encoder and other_part(n) == BUNDLED_ENCODER
        )
        return Variant(
            format=format,
            label=format or " + ".join(names[:3]) or _plain_label(weights),
            step=step,
            bytes=layout.max_bytes,
            resident=layout.max_bytes - sum(weight.nbytes for weight in bundled),
            is_gguf=layout.destination.is_gguf,
            formats=frozenset(names),
            speed=1 / sum(share / s.ratio for s, share in speeds if s.ratio)
            if is_measured
            else None,
            is_fast=sum(share for speed, share in speeds if speed.is_fast) > 0.5,
            weight_error=_combined(shares, _roundings, _weight_error) or 0.0,
            own_weight_error=_combined(shares, lambda weight: [weight], _weight_error) or 0.0,
            typical_error=own_figure or _combined(shares, _roundings, _output_error),
        )


def _shares(weights: Iterable[Weight]) -> Shares:
    """One example of each kind of quantized weight, with its share of their values."""
    counts, examples = Counter[object](), dict[object, Weight]()
    for weight in filter(holds_codes, weights):
        inputs = weight.inputs.native_matmul, bool(weight.inputs.scale)
        kind = weight.format, weight.original.format, weight is weight.original, inputs
        counts[kind] += math.prod(weight.shape)
        examples[kind] = weight
    return [
        (examples[kind], count / counts.total()) for kind, count in counts.most_common() if count
    ]


def _roundings(weight: Weight) -> list[Weight]:
    """The weight, and its source if that was rounded already."""
    source = weight.original
    return [weight, source] if source is not weight and holds_codes(source) else [weight]


def _name_of(weight: Weight) -> str:
    return weight.format.id if isinstance(weight.format, Ggml) else format_name(weight) or "fp8"


def _plain_label(weights: Mapping[str, Weight]) -> str:
    sizes = Counter[str]()
    for weight in weights.values():
        sizes[weight.format.id] += weight.nbytes
    return max(sizes, key=sizes.__getitem__, default="empty")


def _weight_error(weight: Weight) -> float | None:
    return typical_weight_error(FORMATS.get(_name_of(weight), weight.format))


def _output_error(weight: Weight) -> float | None:
    """A GGUF type that has no figure of its own takes that of its medium mix."""
    return OUTPUT_ERRORS.get(_name_of(weight)) or OUTPUT_ERRORS.get(f"{_name_of(weight)}_m")


def _combined(
    shares: Shares,
    roundings: Callable[[Weight], Sequence[Weight]],
    error_of: Callable[[Weight], float | None],
) -> float | None:
    """Independent errors add as their squares. The result is None if any is unknown."""
    errors = [(error_of(one), share) for weight, share in shares for one in roundings(weight)]
    if any(error is None for error, _ in errors):
        return None
    return math.sqrt(sum((error or 0) ** 2 * share for error, share in errors))
