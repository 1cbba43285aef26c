"""The public ``quantize``, and the step that stands for the format ``recommended``."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..base.errors import Message
from ..base.options import keywords_from
from ..checkpoint import Checkpoint, Step, StepContext
from ..formats import FORMATS
from ..formats.spellings import format_named
from ..hardware.gpus import is_fast_on
from ..hardware.machine import Machine
from ..loaders.comfyui import ComfyUI
from ..lora.apply import refuse_lora
from ..output.destination import any_one_file
from ..weights.plan import Plan
from .choices import without_old_marks
from .drop_unused import without_unused
from .options import RECOMMENDED, QuantizeOptions
from .quantize import Quantize
from .recommend import STOCK_LADDER, Recommendation, recommend_one
from .variants import Destinations, Variants


@keywords_from(QuantizeOptions)
def quantize(checkpoint: Checkpoint, format: str | None = None, **keywords: Any) -> Checkpoint:
    """Quantize the large linear layers of the model's repeated blocks, by default to FP8.

    One of ``preset``, ``like`` and ``recipe`` may choose the layers instead. ``keep`` leaves out
    the layers whose names contain a pattern. ``effort`` is ``fast``, ``best``, or ``auto``, which
    is ``best`` below 8 bits. ``base_dtype`` casts the other floating-point tensors. ``fp8_matmul``
    lets ComfyUI use FP8 matmul on layers with no input scale, which clips large inputs.
    ``target="any"`` allows models that ComfyUI would misread, and renames nothing. ``tables``
    adds the embedding tables and ``lm_head``, and ``bundled_encoder`` the text encoder of an
    all-in-one file.

    A GGUF format such as ``q4_k``, or a mix such as ``Q4_K_M``, is saved as a GGUF file.
    ``recommended`` chooses a format for ``gpu`` and ``ram``, or keeps the model as it is, unless
    ``like`` or ``recipe`` gives the formats.

    ``calibration`` gives input scales, and the Hessians for GPTQ rounding. ``size`` or ``bits``
    sets a budget, and each layer's format is then chosen to fit it. The candidates are ``format``
    and its wider fallback or, with no ``format``, the formats that ``gpu`` runs natively. For a
    budget, ``backend`` reads a sample of every layer, and ``progress`` is called as it does.
    ``exact_inputs`` is the share of the multiply-adds whose inputs the GPU must not round.

    The formats are decided when the checkpoint is saved, because they depend on the destination.
    """
    if format and isinstance(format, str):
        format = format_named(format, QuantizeOptions.declared()["format"].choices)
    options = QuantizeOptions(format=format, **keywords)
    if format == RECOMMENDED and (options.like or options.recipe):
        options = replace(options, format=None)
    refuse_lora(checkpoint.opened)
    checkpoint = without_unused(checkpoint, options.drop_unused)
    if options.format == RECOMMENDED:
        return checkpoint.then(Recommended(options))
    return without_old_marks(checkpoint).then(Quantize(options))


def variants_of(
    checkpoint: Checkpoint,
    options: QuantizeOptions,
    machine: Machine,
    comfyui: ComfyUI,
    kinds: Collection[bool] = (False, True),
) -> Variants:
    """The forms of a model as one file, with every option but the format.

    ``kinds`` has True if the file may be GGUF, and False if it may be safetensors.
    """
    refuse_lora(checkpoint.opened)
    destinations = {gguf: one for gguf, one in any_one_file(comfyui).items() if gguf in kinds}
    step = Quantize(replace(options, format=None, gpu=machine.gpu))
    checkpoint = without_unused(checkpoint, options.drop_unused).settled(destinations)
    checkpoint.then(step)  # This raises an error if a pattern matches nothing.
    return Variants(checkpoint, step, destinations, machine.gpu)


def with_recommendation(recommendation: Recommendation) -> Checkpoint:
    """The model's checkpoint with the recommended step, and with the reason as a note."""
    model, variant, reason, warnings = recommendation
    checkpoint = model.checkpoint if recommendation.keeps else without_old_marks(model.checkpoint)
    notes = [Message(f"Recommended: {reason}", is_note=True), *warnings]
    checkpoint = replace(checkpoint, opened=checkpoint.opened.with_notes(notes))
    is_kept = recommendation.keeps and not checkpoint.steps
    return replace(checkpoint, steps=(*checkpoint.steps, variant.step), is_kept=is_kept)


class Recommended(Step[None]):
    """This step is never applied. ``settled`` replaces it with the step that it stands for."""

    def __init__(self, options: QuantizeOptions) -> None:
        self._machine = Machine.of(options.gpu, options.ram)
        self._plain = Quantize(replace(options, format=None, gpu=self._machine.gpu))
        self._has_bits = options.bits is not None
        self.goal, self.target, self.reads = self._plain.goal, options.target, self._plain.reads

    def match(self, plan: Plan) -> None:
        self._plain.matched(plan)

    def settled(self, before: Checkpoint, destinations: Destinations) -> Checkpoint:
        variants = Variants(before, self._plain, destinations, self._machine.gpu)
        if not self._has_bits:
            assert self.goal
            return with_recommendation(recommend_one(variants, self._machine, self.goal.size))
        gpu = self._machine.gpu
        has_kernels = gpu and is_fast_on(FORMATS[STOCK_LADDER[0]], gpu)
        is_gguf = variants.may_be_gguf and not (False in destinations and has_kernels)
        step = self._plain.for_container(
            is_gguf and (len(destinations) == 1 or not variants.is_encoder)
        )
        return replace(without_old_marks(before), steps=(*before.steps, step))

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        raise AssertionError("A checkpoint is settled before it is planned.")
