"""Estimating, from a sample of its rows, how much error each format would give a layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array
from ..calibration.statistics import as_array
from ..formats.base import LayerSettings
from ..formats.hessian import Hessian
from ..model.encoded import Encoded
from ..model.weights import Weight
from ..model.workers import Pool, Progress, Task, Worker
from .choices import Choice

_SENSITIVE = 4.0
_RUNS, _RUN_ROWS = 4, 32
"""A layer is measured on so many runs of so many rows."""


class LayerOption(NamedTuple):
    """One thing that a layer could become."""

    choice: Choice
    weight: Weight


def measure_costs(
    options: Mapping[str, Sequence[LayerOption]],
    sensitive: Mapping[str, str],
    backend: str,
    progress: Progress | None,
) -> dict[str, list[float]]:
    costs: dict[str, list[float]] = {}
    guessed, scales = [], []

    def measure(name: str, worker: Worker) -> None:
        own, effects = _costs(options[name], worker)
        if effects is not None and own[0]:
            scales.append(effects[0] / own[0])
        if effects is None:
            guessed.append(name)
        costs[name] = effects or [cost * (_SENSITIVE if name in sensitive else 1) for cost in own]

    sizes = {name: some[-1].weight.nbytes for name, some in options.items()}
    pool = Pool(backend, sum(sizes.values()), progress)
    pool.run(Task(size, partial(measure, name)) for name, size in sizes.items())
    usual = float(np.median(scales)) if scales else 1.0
    for name in guessed:  # Taken to be as telling as most.
        costs[name] = [cost * usual for cost in costs[name]]
    return costs


def _costs(
    options: Sequence[LayerOption], worker: Worker
) -> tuple[list[float], list[float] | None]:
    """Each option's squared relative error: of the layer, and if known, of the model."""
    if not isinstance(smallest := options[0].weight, Encoded):
        return [0.0], None
    statistics, source = options[0].choice.statistics, smallest.source
    values, rows = _sample(source, worker)
    hessian = statistics.input.hessian() if statistics else Hessian.white(source.matrix[1])
    errors = []
    with np.errstate(all="ignore"):  # Saving names the tensor that holds a NaN.
        for option in options:
            error = np.zeros(len(rows))
            if isinstance(layer := option.weight, Encoded) and option.choice.format:
                settings = LayerSettings(layer.best, float(np.abs(values).max()), gptq=layer.gptq)
                error = hessian.energies(
                    layer.format.rounded(values, settings, worker.backend) - values
                )
                error *= 2 if layer.format.input_bits < 8 else 1  # Its inputs lose as much.
            errors.append(np.nan_to_num(error))
        signal = float(np.nan_to_num(hessian.energies(values)).sum()) or 1.0
    own = [float(error.sum()) / signal for error in errors]
    if not (statistics and statistics.effect):
        return own, None
    weights = as_array(statistics.effect)[rows] * (
        source.matrix[0] / len(rows) / hessian.diagonal.sum()
    )
    return own, [float(error @ weights) for error in errors]


def _sample(weight: Weight, worker: Worker) -> tuple[Array, Array]:
    """Runs of rows from all over the layer, whose parts may differ as q, k and v do."""
    chunks = weight.chunks(1, _RUN_ROWS)
    places = sorted({(2 * run + 1) * len(chunks) // (2 * _RUNS) for run in range(_RUNS)})
    runs = [weight.float32(chunks[at], worker)[:_RUN_ROWS] for at in places]
    return np.concatenate(runs), np.concatenate([chunks[at][:_RUN_ROWS] for at in places])
