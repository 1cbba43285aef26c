"""Choosing, for the models of a workflow, the forms with the least error that run well on a PC.

A model that is not quantized starts at 8 bits. It steps down only as far as its memory requires,
and unasked never below ``w4a8`` or ``q4_k_m``. A quantized model is kept, unless converting it has
a gain that can be named.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import Message
from ..base.sizes import format_size
from ..formats import FORMATS
from ..formats.mixes import base_format
from ..formats.typical import OUTPUT_ERRORS
from ..hardware.gpus import CPU, is_fast_on
from ..hardware.machine import Machine
from .quantize import MOST_GROWTH
from .variants import Variant, Variants

STOCK_LADDER = ("int8-convrot", "w6a8", "w5a8", "w4a8")
"""Each has less error than the other stock formats of its size, and runs on as many GPUs."""
GGUF_LADDER = ("q8_0", "q6_k", "q5_k_m", "q4_k_m")
_ONLY_IF_ASKED = {False: ("w3a8", "w4a4"), True: ("q2_k", "q3_k")}
"""The formats that only a size can lead to, narrowest first, by whether they are GGUF's."""
_WORTH_ROUNDING = 0.9
"""To save memory, a quantized file is rounded again only if it shrinks to this share."""
_WORTH_MIXING = 1.03
"""A mix must have this many times the size of its narrowest format, or it gains too little."""


class Recommendation(NamedTuple):
    model: Variants
    variant: Variant
    reason: str
    """Whole sentences, which begin with the form or with the words that it is kept."""
    warnings: Sequence[Message] = ()

    @property
    def keeps(self) -> bool:
        return self.variant is self.model.present


class Advice(NamedTuple):
    """What to do with each model of a workflow."""

    best: list[Recommendation]
    smaller: list[Recommendation] | None = None
    """If ``best`` exceeds main memory as a whole, a smaller set as the second choice."""
    note: str | None = None


def recommend(
    stages: Sequence[Sequence[Variants]], machine: Machine, size: int | None = None, others: int = 0
) -> Advice:
    """Each stage lists the models that run at one time. ``size`` bounds all models together.

    ``others`` are the bytes of the workflow's other files, which count in its totals. A model
    that is in several stages has one recommendation, in the order of first appearance.
    """
    chosen: dict[Variants, Recommendation] = {}
    beside: dict[Variants, int] = {}
    for stage in stages:
        # The small models are settled first, so the largest one adapts to what they leave.
        taken = 0
        for model in sorted(stage, key=lambda model: model.checkpoint.opened.container.size):
            if model not in chosen or taken > beside[model]:
                chosen[model], beside[model] = _Chooser(model, machine, taken).choose(), taken
            taken += chosen[model].variant.resident
    best = [chosen[model] for model in dict.fromkeys(m for stage in stages for m in stage)]
    if size:
        return Advice(_within(best, size - others, machine, beside, is_asked=True))
    total, room = _total(best) + others, machine.ram_room
    if len(stages) < 2 or total <= room:
        return Advice(best)
    note = (
        f"Together these models take {format_size(total)}, and main memory has "
        f"{format_size(room)} for them. So some will be read from the disk again between stages."
    )
    smaller = _within(best, room - others, machine, beside, is_asked=False)
    return Advice(
        best, smaller if _total(smaller) + others <= _WORTH_ROUNDING * total else None, note
    )


def recommend_one(model: Variants, machine: Machine, size: int | None = None) -> Recommendation:
    """``size`` takes the place of the machine's memory, so it may allow more than that does."""
    return _Chooser(model, machine, size=size).choose()


def _total(recommendations: Sequence[Recommendation]) -> int:
    return sum(one.variant.bytes for one in recommendations)


def _within(
    best: Sequence[Recommendation],
    size: int,
    machine: Machine,
    beside: dict[Variants, int],
    is_asked: bool,
) -> list[Recommendation]:
    """Shrink the models by equal shares until their total is ``size``, as far as they can be.

    They go below the usual floor only if the user asked for a size that nothing else meets.
    """
    result = list(best)
    for below_floor in (False, True) if is_asked else (False,):
        order = sorted(range(len(result)), key=lambda index: result[index].variant.bytes)
        for position, index in enumerate(order):
            if (excess := _total(result) - size) <= 0:
                return result
            model, variant = result[index].model, result[index].variant
            # What the smaller models could not give up falls to the larger ones.
            share = variant.bytes / sum(result[i].variant.bytes for i in order[position:])
            limit = max(variant.bytes - math.ceil(excess * share), 1)
            chooser = _Chooser(model, machine, beside[model], limit, below_floor, is_share=True)
            if (found := chooser.choose()).variant.bytes < variant.bytes:
                result[index] = found
    return result


class _Chooser:
    """The choice for one model."""

    def __init__(
        self,
        model: Variants,
        machine: Machine,
        beside: int = 0,
        size: int | None = None,
        below_floor: bool = True,
        is_share: bool = False,
    ) -> None:
        """``beside`` are the bytes of other models that run with it, and ``size`` bounds its file.

        ``is_share`` says that the size is only this model's part of a bound on several.
        """
        self._model, self._machine, self._gpu = model, machine, machine.gpu
        self._beside, self._size = beside, size
        self._below_floor, self._is_share = below_floor, is_share

    def choose(self) -> Recommendation:
        model, present = self._model, self._model.present
        is_quantized = any(format.quantized for format in model.checkpoint.opened.formats)
        if model.checkpoint.steps or model.checkpoint.opened.container.loaded:
            return self._for_new_values()
        if present and not present.formats:
            return self._for_new_values()
        if present and (obstacle := self._obstacle(present)) is None:
            return self._for_quantized(present)
        if not (present or is_quantized):
            return self._for_new_values()
        return self._replacement(obstacle if present else "The output cannot hold it as it is.")

    def _for_new_values(self) -> Recommendation:
        if variant := self._best():
            if self._top() is variant:
                why = f"it has the least error of the formats that {self._what_runs(variant)}"
            else:
                why = "it has the least error that fits" if self._fits(variant) else ""
                why = why or "the smaller formats have too much error"
            return self._answer(variant, f"{variant.label}, because {why}.")
        cause = "No quantized format is known to work for it here."
        if self._model.errors:
            cause = f"It cannot be quantized: {self._model.errors[0].message.cause}"
        must_fit = self._size and not self._is_share
        if (cast := self._model.cast) and (not must_fit or self._fits(cast)):
            return self._answer(cast, f"fp16, because that halves it. {cause}")
        if (present := self._model.present) is None or must_fit:
            raise self._model.errors[0]
        return self._answer(present, f"Keep it as it is. {cause}")

    def _for_quantized(self, present: Variant) -> Recommendation:
        best = self._best(at_most=present.bytes * MOST_GROWTH)
        if best and not self._fits(present):
            place = self._machine.place_of(present.resident + self._beside, present.is_gguf)
            is_needed = self._size or (place == "disk" and self._fits(best))
            if best.bytes < present.bytes * (1 if is_needed else _WORTH_ROUNDING):
                gain = f"the present {format_size(present.bytes)} do not fit"
                return self._rounded_again(best, gain, present)
        is_faster = best and best.is_fast and not present.is_fast
        if best and is_faster and best.format == STOCK_LADDER[0] and self._gpu:
            gain = f"{self._gpu.short_name} multiplies it natively, unlike the present file"
            return self._rounded_again(best, gain, present)
        if self._fits(present):
            why = "Converting it would gain no speed that is worth rounding it twice."
        else:
            why = "Converting it would save too little to be worth rounding it twice."
        return self._answer(present, f"Keep it as it is, in {present.label}. {why}")

    def _replacement(self, obstacle: str | None) -> Recommendation:
        """For a quantized model that does not run as it is. More bits would restore nothing."""
        model = self._model
        size = sum(weight.nbytes for weight in model.checkpoint.opened.weights.values())
        variant = self._best(at_most=1.15 * size) or self._best() or model.decoded
        if variant is None:
            raise model.errors[0]
        reason = f"{variant.label}. {obstacle}"
        if variant.formats:
            reason += " It is rounded twice, so the 16-bit original would give a better result."
        return self._answer(variant, reason)

    def _rounded_again(self, variant: Variant, gain: str, present: Variant) -> Recommendation:
        cost = (
            f"Rounding again raises its weights' typical error from {present.weight_error:.1%} to "
            f"{variant.weight_error:.1%}. From the 16-bit original it would be "
            f"{variant.own_weight_error:.1%}, so start from that if you have it."
        )
        return self._answer(variant, f"{variant.label}, because {gain}. {cost}")

    def _obstacle(self, variant: Variant) -> str | None:
        """Why this form is known not to run here."""
        comfyui = self._model.destinations[variant.is_gguf].comfyui
        if variant.is_gguf and comfyui.lacks_gguf_pack:
            return "The present file needs the node pack ComfyUI-GGUF, which is missing."
        if self._gpu and (failing := sorted(variant.formats & self._model.failing)):
            return f"The present file has {failing[0]}, which fails on {self._gpu.short_name}."
        formats = [FORMATS[name] for name in sorted(variant.formats & FORMATS.keys())]
        lacking = comfyui.notes_on(formats)
        return lacking[0].cause if lacking else None

    def _ladder(self) -> list[str]:
        """The formats to try, in order."""
        model, gpu = self._model, self._gpu
        usable = [f for f in (*STOCK_LADDER, "fp8") if f not in model.failing and model.loads(f)]
        if STOCK_LADDER[0] in usable and not model.in_format(STOCK_LADDER[0]):
            usable.remove(STOCK_LADDER[0])  # The legacy convention, for one, holds only FP8.
        is_fast = STOCK_LADDER[0] in usable and gpu and is_fast_on(FORMATS[STOCK_LADDER[0]], gpu)
        # An encoder's weights are only decoded, so its format needs no kernel.
        if not (is_fast or model.is_encoder or gpu is None):
            usable = [f for f in usable if f == "fp8" or f in dict(gpu.speeds)]
        stock = [f for f in usable if f != "fp8" or STOCK_LADDER[0] not in usable]
        gguf = list(GGUF_LADDER) if model.may_be_gguf else []
        if gguf and gpu and gpu.failing.issuperset(stock):  # GGUF is safe on any device.
            return [*gguf, *stock]
        if stock and (is_fast or model.is_encoder):
            # ComfyUI-GGUF adds a LoRA without rounding again, which matters most below 8 bits.
            return [stock[0], *gguf[1:], *stock[1:]] if model.step.for_loras else stock
        return sorted([*gguf, *stock], key=OUTPUT_ERRORS.__getitem__)

    def _top(self) -> Variant | None:
        return next(filter(None, map(self._model.in_format, self._ladder())), None)

    def _best(self, at_most: float = math.inf) -> Variant | None:
        """The first form of the ladder that fits, or else the smallest, within ``at_most``."""
        tried = []
        for variant in filter(None, map(self._model.in_format, self._ladder())):
            tried.append(variant)
            if variant.bytes <= at_most and self._fits(variant):
                return self._filled(tried, at_most)
        smallest = min(tried, key=lambda variant: variant.bytes, default=None)
        if smallest and (squeezed := self._squeezed(smallest, tried)):
            smallest = squeezed
        return smallest if smallest and smallest.bytes <= at_most else None

    def _filled(self, tried: Sequence[Variant], at_most: float) -> Variant:
        """The last form that was tried, with wider formats in as many layers as have room."""
        variant = tried[-1]
        formats = [v.format for v in reversed(tried) if v.format in STOCK_LADDER]
        size = int(min(self._largest_file(variant), at_most))
        if variant.is_gguf or len(formats) < 2 or size < _WORTH_MIXING * variant.bytes:
            return variant
        return self._model.mixed([format for format in formats if format], size) or variant

    def _squeezed(self, smallest: Variant, tried: Sequence[Variant]) -> Variant | None:
        """A mix that fits although no format of the ladder does, or None.

        It can be smaller than its narrowest format, which gives many layers more bits by rule.
        """
        model, gguf, size = self._model, smallest.is_gguf, self._largest_file(smallest)
        usual = [base_format(v.format) for v in reversed(tried) if v.format and v.is_gguf == gguf]
        if size <= 0:
            return None
        if (variant := model.mixed(usual, size)) or not (self._size and self._below_floor):
            return variant
        narrow = [f for f in _ONLY_IF_ASKED[gguf] if model.loads(f) and f not in model.failing]
        if (gguf or "w4a8" in usual) and (variant := model.mixed([*narrow, *usual], size)):
            return variant
        if self._is_share:
            return None
        raise model.errors[-1]

    def _largest_file(self, variant: Variant) -> int:
        """The size up to which a file of this kind fits."""
        return self._limit(variant) + variant.bytes - self._counted(variant)

    def _limit(self, variant: Variant) -> int:
        return self._size or self._machine.room(variant.is_gguf) - self._beside

    def _counted(self, variant: Variant) -> int:
        return variant.bytes if self._size else variant.resident

    def _fits(self, variant: Variant) -> bool:
        return self._counted(variant) <= self._limit(variant)

    def _what_runs(self, variant: Variant) -> str:
        if variant.is_fast and self._gpu:
            return f"are faster than 16 bits on {self._gpu.short_name}"
        return "run here" if self._gpu else "run on any GPU" if variant.is_gguf else "load here"

    def _answer(self, variant: Variant, reason: str) -> Recommendation:
        sentences = [reason, self._fit_in_words(variant)]
        if variant.is_gguf and variant is not self._model.present:
            sentences.append("It is GGUF, for the node pack ComfyUI-GGUF.")
        return Recommendation(self._model, variant, " ".join(sentences), self._doubts(variant))

    def _fit_in_words(self, variant: Variant) -> str:
        machine, size = self._machine, format_size(self._counted(variant))
        if self._size:
            whose = "its share of the size" if self._is_share else "the size"
            verb = "fit" if self._fits(variant) else "still exceed"
            return f"Its {size} {verb} {whose}, {format_size(self._size)}."
        amount = f"Its {size}"
        if variant.resident < variant.bytes:
            amount += " without the text encoder"
        if self._beside:
            amount += f", with the {format_size(self._beside)} of the models that run beside it,"
        room = machine.room_in_words(variant.is_gguf)
        if self._fits(variant):
            return f"{amount} fit {room}."
        if machine.place_of(variant.resident + self._beside, variant.is_gguf) == "offloaded":
            return f"{amount} exceed {room}, so ComfyUI will offload a part, which is slower."
        return f"{amount} exceed {room}, so a part will be read from the disk as it runs."

    def _doubts(self, variant: Variant) -> list[Message]:
        gpu, machine = self._gpu, self._machine
        if gpu is None:
            return [
                Message("No GPU was found.", "For a better choice, name it in {gpu}.", is_note=True)
            ]
        if (
            machine.gpu_room
            or machine.streams(variant.is_gguf)
            or self._size
            or gpu.name == CPU.name
        ):
            return []
        cause = f"The name {gpu.short_name} does not tell its memory, so main memory was the limit."
        return [Message(cause, "Add the memory in {gpu}, as in 'RX 7900 XT 20GB'.")]
