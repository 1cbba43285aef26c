"""Finding each of a checkpoint's layers in a calibration, and refusing another model's."""

from __future__ import annotations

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
"""Other prompts reach further than those measured, and a float loses nothing by the margin."""
_COMPARED = 8
_LEAST_LIKENESS = 0.5
_REMEDY = "Give the statistics of this model in {calibration}."


def match_calibration(
    plan: Plan, calibration: Calibration, backend: str
) -> dict[str, LayerStatistics]:
    """The statistics of each weight that has any."""
    layers = _match(plan, calibration)
    _check_weights(plan, layers, calibration, backend)
    return layers


def with_statistics(
    choices: Mapping[str, Choice], layers: Mapping[str, LayerStatistics]
) -> tuple[dict[str, Choice], list[Message]]:
    """The choices with their statistics, and a warning about the layers that have none."""
    result, idle = dict(choices), []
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
    theirs = {f"{name}.weight": layer for name, layer in calibration.layers.items()}
    names, model = align(theirs, plan.weights), plan.container.path.name
    if 2 * len(names) <= len(theirs):
        missing = some(name for name in theirs if name not in names)
        cause = f"the statistics are of another model: {model} lacks {missing}."
        raise WeightpressError(cause, _REMEDY, calibration.file)
    for name, ours in names.items():
        if (shape := plan.weights[ours].shape) != theirs[name].shape:
            sizes = f"it is {list(theirs[name].shape)} there, but {list(shape)} in {model}"
            cause = f"the statistics are of another model: {sizes}."
            raise WeightpressError(cause, _REMEDY, calibration.file, ours)
    return {ours: theirs[name] for name, ours in names.items()}


def _check_weights(
    plan: Plan,
    layers: Mapping[str, LayerStatistics],
    calibration: Calibration,
    backend: str,
) -> None:
    """A fine-tune, a LoRA or quantizing leaves weights much as they were; other training not."""
    likeness = []
    with closing(Worker(Pool(backend))) as worker:
        for name in list(layers)[:: -(-len(layers) // _COMPARED)]:
            weight, theirs = plan.weights[name], as_array(layers[name].fingerprint)
            with worker.borrowing():
                ours = weight.float32(weight.chunks(1)[0], worker)[0, : len(theirs)].astype("f8")
            if 0 < (norms := np.linalg.norm(ours) * np.linalg.norm(theirs)) < np.inf:
                likeness.append(ours @ theirs / norms)
    if likeness and np.median(likeness) < _LEAST_LIKENESS:
        model = plan.container.path.name
        cause = (
            f"the statistics are of another model: it has the layers of {model}, but other weights."
        )
        raise WeightpressError(cause, _REMEDY, calibration.file)
