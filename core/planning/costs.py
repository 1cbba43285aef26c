"""Estimating the error that each format would give a layer, from a sample of its rows."""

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
"""The cost of a sensitive layer is multiplied by this, unless its effect was measured."""
_RUNS, _RUN_ROWS = 4, 32
"""The sample of a layer is ``_RUNS`` runs of ``_RUN_ROWS`` consecutive rows."""


class LayerOption(NamedTuple):
    """One possible choice for a layer, and the weight that would result from it."""

    choice: Choice
    weight: Weight


def measure_costs(
    options: Mapping[str, Sequence[LayerOption]],
    sensitive: Mapping[str, str],
    backend: str,
    progress: Progress | None,
) -> dict[str, list[float]]:
    """For each layer, the cost of each of its options: an estimate of the squared relative error.

    This is the error of the model's output if a calibration measured the layer's effect on it.
    Otherwise it is estimated from the error of the layer's own output.
    """
    costs: dict[str, list[float]] = {}
    unmeasured = []
    ratios = []

    def measure(name: str, worker: Worker) -> None:
        layer_errors, model_errors = _costs(options[name], worker)
        if model_errors is None:
            unmeasured.append(name)
            factor = _SENSITIVE if name in sensitive else 1
            costs[name] = [error * factor for error in layer_errors]
        else:
            costs[name] = model_errors
            if layer_errors[0]:
                ratios.append(model_errors[0] / layer_errors[0])

    sizes = {name: options[name][-1].weight.nbytes for name in options}
    pool = Pool(backend, sum(sizes.values()), progress)
    pool.run(Task(size, partial(measure, name)) for name, size in sizes.items())
    # A layer with no measured effect is assumed to affect the output as the median layer does.
    median_ratio = float(np.median(ratios)) if ratios else 1.0
    for name in unmeasured:
        costs[name] = [cost * median_ratio for cost in costs[name]]
    return costs


def _costs(
    options: Sequence[LayerOption], worker: Worker
) -> tuple[list[float], list[float] | None]:
    """Each option's squared relative error in the layer's output, and in the model's output.

    The second list is None unless a calibration measured the layer's effect on the model.
    """
    smallest = options[0].weight
    if not isinstance(smallest, Encoded):
        return [0.0], None
    statistics = options[0].choice.statistics
    source = smallest.source
    values, rows = _sample(source, worker)
    hessian = statistics.input.hessian() if statistics else Hessian.identity(source.matrix[1])
    errors = []
    with np.errstate(all="ignore"):  # A NaN is reported later, when the tensor is saved.
        for option in options:
            error = np.zeros(len(rows))
            layer = option.weight
            if isinstance(layer, Encoded) and option.choice.format:
                settings = LayerSettings(layer.best, float(np.abs(values).max()), gptq=layer.gptq)
                error = hessian.energies(
                    layer.format.rounded(values, settings, worker.backend) - values
                )
                if layer.format.input_bits < 8:
                    error *= 2  # Rounding the inputs is assumed to add the same error again.
            errors.append(np.nan_to_num(error))
        signal = float(np.nan_to_num(hessian.energies(values)).sum()) or 1.0
    layer_errors = [float(error.sum()) / signal for error in errors]
    if not (statistics and statistics.effect):
        return layer_errors, None
    weights = as_array(statistics.effect)[rows] * (
        source.matrix[0] / len(rows) / hessian.diagonal.sum()
    )
    return layer_errors, [float(error @ weights) for error in errors]


def _sample(weight: Weight, worker: Worker) -> tuple[Array, Array]:
    """Return a sample of the weight's rows in float32, and the indexes of those rows.

    The sample is spread over the layer, because the parts of a fused layer (q, k and v) may differ.
    """
    chunks = weight.chunks(1, _RUN_ROWS)
    places = sorted({(2 * run + 1) * len(chunks) // (2 * _RUNS) for run in range(_RUNS)})
    runs = [weight.float32(chunks[index], worker)[:_RUN_ROWS] for index in places]
    return np.concatenate(runs), np.concatenate([chunks[index][:_RUN_ROWS] for index in places])
