"""Deciding which modulation layers may have fewer than 8 bits.

An error in a modulation layer reaches every token, so it normally needs 8 bits. But its input has
few directions, and once those are known, GPTQ can cancel most of its error.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import replace

from ..architectures.layers import MODULATION_NEEDS_8_BITS, is_modulation, outer_blocks
from ..architectures.timesteps import timestep_embedder
from ..base.errors import Message
from ..base.text import counted
from ..calibration.timesteps import TimestepInput
from ..formats import is_gguf
from ..weights.encoded import Encoded
from ..weights.plan import Plan
from .budget import BudgetInput
from .choices import Choice, chosen_weight, with_fallback
from .sensitivity import Sensitivities

_OUTER = "the first and last blocks need 8 bits"
_USUAL_SHARE_LEFT_BY_GPTQ = 0.25
"""The estimates for other layers ignore GPTQ, which leaves about this share of their cost."""


def timestep_inputs(plan: Plan) -> dict[str, TimestepInput]:
    """The input of each layer that only the timestep drives. No values are read yet."""
    embedder = timestep_embedder(plan.weights)
    return dict.fromkeys(embedder.driven, TimestepInput(embedder)) if embedder else {}


def with_timesteps(
    choices: Mapping[str, Choice], inputs: Mapping[str, TimestepInput], takes_exact_inputs: bool
) -> dict[str, Choice]:
    """Have these layers rounded against the timestep's curve, with inputs of at least 8 bits."""
    return dict(choices) | {
        name: replace(choices[name], timestep=curve, needs_8_bit_inputs=takes_exact_inputs)
        for name, curve in inputs.items()
        if choices[name].format
    }


def may_be_narrow(choices: Mapping[str, Choice], trusts_recording: bool) -> set[str]:
    """The modulation layers of the inner blocks whose input is known, also for a new prompt."""
    layers = [name for name, choice in choices.items() if choice.format]
    known = {name for name in layers if choices[name].timestep}
    if trusts_recording:
        recorded = ((name, choices[name].statistics) for name in filter(is_modulation, layers))
        known |= {name for name, layer in recorded if layer and layer.input.held_out}
    return known - outer_blocks(layers) if known else known


def narrowed(request: BudgetInput, format: str, sensitivities: Sensitivities) -> dict[str, Choice]:
    """New choices for the modulation layers that the rule for any model has given ``format``.

    Of those in ``request.narrow_modulation``, a timestep-driven layer always gets the format. Any
    other gets it if it then costs no more for its size than the model's median layer does.
    """
    choices, narrow = request.choices, request.narrow_modulation
    free = [name for name in request.free if is_modulation(name)]
    driven = [name for name in free if choices[name].timestep]
    if is_gguf(format):  # A GGUF type is the same in every layer, unless a mix says otherwise.
        outer = {name: _changed(choices[name], "q8_0", _OUTER) for name in driven}
        return outer | {name: _changed(choices[name], format) for name in driven if name in narrow}
    held_back = [n for n in free if n in narrow and choices[n].reason == MODULATION_NEEDS_8_BITS]
    result = {name: _changed(choices[name], format) for name in held_back}
    recorded = {name: choice for name, choice in result.items() if not choice.timestep}
    too_costly = _too_costly(recorded, request, format, sensitivities) if recorded else ()
    return {name: choice for name, choice in result.items() if name not in too_costly}


def _changed(choice: Choice, format: str, reason: str = "") -> Choice:
    return replace(choice, format=format, reason=reason, needs_8_bit_inputs=True)


def _too_costly(
    wanted: Mapping[str, Choice], request: BudgetInput, format: str, sensitivities: Sensitivities
) -> Collection[str]:
    choices, context = request.choices, request.context
    usual = [n for n in request.free if choices[n].format == format and choices[n].statistics]
    if not usual:
        return wanted
    sensitivities.read(request.plan.weights, [*usual, *wanted], context.progress)

    def cost_per_weight(name: str, choice: Choice) -> float:
        weight, convention = request.plan.weights[name], context.destination.convention
        choice = with_fallback(name, choice, context.profile)
        layer = chosen_weight(weight, choice, request.encoding, convention)
        return sensitivities.cost(name, layer, request.gpu) / math.prod(weight.shape)

    median = statistics.median(cost_per_weight(name, choices[name]) for name in usual)
    limit = _USUAL_SHARE_LEFT_BY_GPTQ * median
    return {name for name, choice in wanted.items() if cost_per_weight(name, choice) > limit}


def timestep_notes(plan: Plan, is_rounded_again_by_loras: bool) -> list[Message]:
    """A note that says which layers were calibrated with no recording."""
    layers = [
        weight
        for weight in plan.weights.values()
        if isinstance(weight, Encoded)
        and weight.gptq
        and isinstance(weight.gptq.input, TimestepInput)
    ]
    if not layers:
        return []
    cause = (
        f"The timestep alone drives {counted(len(layers), 'modulation layer')}, so they are "
        "calibrated from the model's own embedder. That raises the error of their weights, and "
        "lowers that of their output."
    )
    remedy = ""
    if narrow := sum(layer.format.packed for layer in layers):
        cause += f" It lets {narrow} of them have fewer than 8 bits."
        if is_rounded_again_by_loras:
            remedy = "A LoRA that changes them undoes this; {for_loras} keeps them at 8 bits."
    return [Message(cause, remedy, is_note=True)]
