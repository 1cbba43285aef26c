"""A quick estimate of what each format costs a calibrated layer.

A layer is read once, and the estimate then needs no trial of the format. That matters because the
table of formats plans one model many times. ``costs.py`` is slower and more exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ...kernels.cpu_choice import cpu_backend
from ...kernels.numbers import Array
from ..architectures.layers import is_modulation
from ..calibration.statistics import LayerStatistics, as_array
from ..formats import FORMATS
from ..formats.base import LayerSettings
from ..formats.gptq import Gptq
from ..formats.input_rounding import InputRounding
from ..formats.typical import typical_weight_error
from ..hardware.gpus import Gpu
from ..hardware.matmul import input_rounding
from ..weights.weights import Weight
from ..weights.workers import Pool, Progress, Task, Worker
from .costs import LayerError, sample_rows


class _Layer(NamedTuple):
    per_weight_error: LayerError
    """The errors that the layer causes if the squared relative error of its weights is 1."""
    columns: Array
    """The squared relative error in the layer's output from an error of 1 in each input column."""


class Sensitivities:
    """What is known of each calibrated layer's effect. It remembers all that it has read."""

    def __init__(self, statistics: Mapping[str, LayerStatistics], backend: str) -> None:
        self._statistics, self._backend = statistics, backend
        self._layers: dict[str, _Layer] = {}
        self._input_errors: dict[tuple[str, InputRounding], LayerError] = {}
        self._usual_effect = 1.0

    def read(
        self, weights: Mapping[str, Weight], names: Iterable[str], progress: Progress | None
    ) -> None:
        """Read a sample of these layers, so that ``cost`` can be asked about them."""
        names = list(names)

        def measure(name: str, worker: Worker) -> None:
            with np.errstate(all="ignore"):  # A NaN is reported later, when the tensor is saved.
                self._layers[name] = _measured(name, weights[name], self._statistics[name], worker)

        sizes = {name: weights[name].nbytes for name in names if name not in self._layers}
        if sizes:
            pool = Pool(self._backend, sum(sizes.values()), progress)
            pool.run(Task(size, partial(measure, name)) for name, size in sizes.items())
        errors = (self._layers[name].per_weight_error for name in names)
        ratios = [one.in_model / one.in_layer for one in errors if one.in_model and one.in_layer]
        self._usual_effect = float(np.median(ratios)) if ratios else 1.0

    def cost(self, name: str, layer: Weight, gpu: Gpu | None) -> float:
        """The squared relative error that the layer in this form adds to the model's output.

        It is the geometric mean of the measured effect and the usual one. The measured effect alone
        would give all spare bytes to layers that matter in only a few steps.
        """
        if not layer.format.quantized:
            return 0.0
        square = (typical_weight_error(layer.format) or 0) ** 2
        weight, rounding = self._layers[name].per_weight_error, input_rounding(layer, gpu)
        inputs = self._input_error(name, rounding) if rounding else LayerError()
        usual = self._usual_effect * (square * weight.in_layer + inputs.in_layer)
        measured = square * weight.in_model + inputs.in_model
        return math.sqrt(measured * usual) if self._statistics[name].effect else usual

    def _input_error(self, name: str, rounding: InputRounding) -> LayerError:
        if (name, rounding) not in self._input_errors:
            statistics = self._statistics[name]
            tokens = as_array(statistics.input.rows)
            with np.errstate(all="ignore"):
                noise = _per_length(rounding.apply(tokens, cpu_backend()) - tokens, tokens)
                squares = np.square(noise).mean(0, "f8")
            effects = statistics.input_effect
            in_model = squares @ as_array(effects) if effects else 0
            error = _finite(squares @ self._layers[name].columns, in_model)
            self._input_errors[name, rounding] = error
        return self._input_errors[name, rounding]


def _measured(name: str, weight: Weight, statistics: LayerStatistics, worker: Worker) -> _Layer:
    values, rows = sample_rows(weight, worker)
    tokens = as_array(statistics.input.rows)
    tokens = _per_length(tokens, tokens)
    signal = float(np.square(values @ tokens.T).mean(1, "f8").sum()) or 1.0
    # Rounding errors are unrelated, so their mean square is also their effect on any unit input.
    by_row = np.square(values).mean(1, "f8")
    if is_modulation(name) and statistics.input.held_out:
        by_row *= _share_left_by_gptq(values, tokens, statistics, worker)
    in_model = 0.0
    if statistics.effect:
        in_model = by_row @ as_array(statistics.effect)[rows] * weight.matrix[0] / len(rows)
    return _Layer(_finite(by_row.sum() / signal, in_model), np.square(values).sum(0) / signal)


def _share_left_by_gptq(
    values: Array, tokens: Array, statistics: LayerStatistics, worker: Worker
) -> float:
    """The share of the squared error that GPTQ fails to cancel on these tokens of length 1.

    This is slow to measure, and far below that of other layers only for modulation.
    """
    format = FORMATS["int8-convrot"]
    if values.shape[1] % format.column_multiple:
        return 1.0
    format, backend = format.for_width(values.shape[1]), worker.backend
    nearest = format.rounded(values, LayerSettings(), backend) - values
    settings = LayerSettings(gptq=Gptq(statistics.input, compensate=True))
    cancelled = (format.rounded(values, settings, backend) - values) @ tokens.T
    return float(np.square(cancelled).mean(dtype="f8") / np.square(nearest).mean(dtype="f8"))


def _per_length(vectors: Array, tokens: Array) -> Array:
    lengths = np.linalg.norm(tokens, axis=1, keepdims=True)
    return vectors / np.where(lengths, lengths, 1)


def _finite(in_layer: float, in_model: float) -> LayerError:
    return LayerError(*(abs(float(x)) if math.isfinite(x) else 0.0 for x in (in_layer, in_model)))
