"""The public ``quantize``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..base.options import keywords_from
from ..checkpoint import Checkpoint, Step
from ..lora.apply import refuse_lora
from .choices import without_old_marks
from .options import QuantizeOptions
from .quantize_step import Quantize
from .recommendation import RECOMMENDED
from .recommended import Recommended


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
    ``recommended`` chooses a format for ``gpu``, unless ``like`` or ``recipe`` gives the formats.

    ``calibration`` gives input scales, and the Hessians for GPTQ rounding. ``size`` or ``bits``
    sets a budget, and each layer's format is then chosen to fit it. The candidates are ``format``
    and its wider fallback or, with no ``format``, the formats that ``gpu`` runs natively. For a
    budget, ``backend`` reads a sample of every layer, and ``progress`` is called as it does.
    ``exact_inputs`` is the share of the multiply-adds whose inputs the GPU must not round.

    The formats are decided when the checkpoint is saved, because they depend on the destination.
    """
    format = format.lower() if isinstance(format, str) else format
    options = QuantizeOptions(format=format, **keywords)
    if format == RECOMMENDED and (options.like or options.recipe):
        options = replace(options, format=None)
    is_recommended = options.format == RECOMMENDED
    step: Step[Any] = (
        Recommended(options, checkpoint.opened) if is_recommended else Quantize(options)
    )
    refuse_lora(checkpoint.opened)
    return without_old_marks(checkpoint).then(step)
