"""Matching a calibration to a checkpoint's layers, and rejecting one made for another model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from ..base.errors import Message, WeightpressError
from ..base.text import counted, some
from ..calibration.matching import OtherModelError, check_weights, compared_layers, match_layers
from ..calibration.statistics import Calibration, LayerStatistics, as_array
from ..formats.base import Matmul
from ..hardware.matmul import input_rounding
from ..weights.plan import Plan
from .choices import Choice

HEADROOM = 2.0
"""The factor by which a measured input amax is raised.

Other prompts give larger inputs than the measured ones, and the margin costs a floating-point
format almost no precision.
"""
_CAUTIOUS_HEADROOM = 4.0
"""After a single prompt, the largest input is less certain."""


def match_calibration(
    plan: Plan, calibration: Calibration, backend: str
) -> dict[str, LayerStatistics]:
    """The statistics by weight name. Raises an error if they are from another model."""
    recorded = {f"{name}.weight": layer for name, layer in calibration.layers.items()}
    try:
        names = match_layers(plan, {name: layer.shape for name, layer in recorded.items()})
        fingerprints = {
            planned: as_array(recorded[name].fingerprint)
            for name, planned in compared_layers(names).items()
        }
        check_weights(plan, fingerprints, backend)
    except OtherModelError as error:
        cause = f"the statistics are of another model: {error}."
        remedy = "Give the statistics of this model in {calibration}."
        raise WeightpressError(cause, remedy, calibration.file) from None
    return {planned: recorded[name] for name, planned in names.items()}


def with_statistics(
    choices: Mapping[str, Choice], layers: Mapping[str, LayerStatistics], pinned: Collection[str]
) -> tuple[dict[str, Choice], list[Message]]:
    """Add each layer's statistics to its choice, and warn about the layers that have none.

    With an input scale, a layer gets the native matmul, unless a recipe has ``pinned`` its choice.
    """
    result = dict(choices)
    idle = []
    for name, choice in choices.items():
        if choice.format and name in layers:
            is_one_prompt = layers[name].input.is_of_one_prompt
            amax = layers[name].input_amax * (_CAUTIOUS_HEADROOM if is_one_prompt else HEADROOM)
            is_exact = choice.full_precision and name in pinned
            result[name] = replace(
                choice, input_amax=amax, full_precision=is_exact, statistics=layers[name]
            )
        elif choice.format:
            idle.append(name)
    cause = f"{counted(len(idle), 'layer')} never ran in the calibration: {some(idle)}."
    remedy = "Such layers are quantized without it."
    return result, [Message(cause, remedy)] if idle else []


def fp8_matmul_notes(plan: Plan, layers: Mapping[str, LayerStatistics]) -> list[Message]:
    """A note that the calibration has switched FP8 layers to the matmul that rounds inputs."""
    formats = [plan.weights[name].format for name in layers if input_rounding(plan.weights[name])]
    count = sum(bool(f.support and f.support.matmul is Matmul.FP8) for f in formats)
    cause = (
        f"The calibration turns on FP8 matmul for {counted(count, 'layer')}. On GPUs that have it, "
        "that is faster, but it rounds the inputs too, which can add more error than calibrating "
        "removes."
    )
    remedy = "For the least error, set {exact_inputs} to 1."
    return [Message(cause, remedy, is_note=True)] if count else []
