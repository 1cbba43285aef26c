"""Matching a calibration to a checkpoint's layers, and rejecting one made for another model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from ..base.errors import Message, WeightpressError
from ..base.text import counted, some
from ..calibration.statistics import Calibration, LayerStatistics, as_array
from ..comfyui.prefixes import align
from ..model.plan import Plan
from ..model.workers import Pool, Worker
from .choices import Choice

HEADROOM = 2.0
"""The factor by which a measured input amax is raised.

Other prompts give larger inputs than the measured ones, and the margin costs a floating-point
format almost no precision.
"""
_COMPARED = 8
"""At most this many layers are compared to check that the weights are the same."""
_LEAST_SIMILARITY = 0.5
_REMEDY = "Give the statistics of this model in {calibration}."


def match_calibration(
    plan: Plan, calibration: Calibration, backend: str
) -> dict[str, LayerStatistics]:
    """The statistics by weight name. Raises an error if they are from another model."""
    layers = _match(plan, calibration)
    _check_weights(plan, layers, calibration, backend)
    return layers


def with_statistics(
    choices: Mapping[str, Choice], layers: Mapping[str, LayerStatistics]
) -> tuple[dict[str, Choice], list[Message]]:
    """Add each layer's statistics to its choice, and warn about the layers that have none."""
    result = dict(choices)
    idle = []
    for name, choice in choices.items():
        if choice.format and name in layers:
            amax = layers[name].input_amax * HEADROOM
            result[name] = replace(
                choice, input_amax=amax, full_precision=False, statistics=layers[name]
            )
        elif choice.format:
            idle.append(name)
    cause = f"{counted(len(idle), 'layer')} never ran in the calibration: {some(idle)}."
    remedy = "Such layers are quantized without it. ComfyUI hides some layers of an INT8 model."
    return result, [Message(cause, remedy)] if idle else []


def _match(plan: Plan, calibration: Calibration) -> dict[str, LayerStatistics]:
    recorded = {f"{name}.weight": layer for name, layer in calibration.layers.items()}
    names = align(recorded, plan.weights)
    model = plan.container.path.name
    if 2 * len(names) <= len(recorded):
        missing = some(name for name in recorded if name not in names)
        cause = f"the statistics are of another model: {model} lacks {missing}."
        raise WeightpressError(cause, _REMEDY, calibration.file)
    for name, weight_name in names.items():
        if (shape := plan.weights[weight_name].shape) != recorded[name].shape:
            sizes = f"it is {list(recorded[name].shape)} there, but {list(shape)} in {model}"
            cause = f"the statistics are of another model: {sizes}."
            raise WeightpressError(cause, _REMEDY, calibration.file, weight_name)
    return {weight_name: recorded[name] for name, weight_name in names.items()}


def _check_weights(
    plan: Plan,
    layers: Mapping[str, LayerStatistics],
    calibration: Calibration,
    backend: str,
) -> None:
    """Raise an error if the weights differ too much from those that were calibrated.

    It takes the cosine similarity of the first values of a few layers. That stays high after
    fine-tuning, a LoRA or quantizing, but is low for a model that was trained separately.
    """
    similarities = []
    stride = math.ceil(len(layers) / _COMPARED)
    with closing(Worker(Pool(backend))) as worker:
        for name in list(layers)[::stride]:
            weight = plan.weights[name]
            recorded = as_array(layers[name].fingerprint)
            with worker.borrowing():
                first_row = weight.float32(weight.chunks(1)[0], worker)[0]
                actual = first_row[: len(recorded)].astype("f8")
            norms = np.linalg.norm(actual) * np.linalg.norm(recorded)
            if 0 < norms < np.inf:
                similarities.append(actual @ recorded / norms)
    if similarities and np.median(similarities) < _LEAST_SIMILARITY:
        model = plan.container.path.name
        cause = (
            f"the statistics are of another model: it has the layers of {model}, but other weights."
        )
        raise WeightpressError(cause, _REMEDY, calibration.file)
