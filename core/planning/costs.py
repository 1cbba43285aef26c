"""Estimating the error that each format would give a layer, from a sample of its rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array
from ..calibration.statistics import LayerStatistics, as_array
from ..calibration.timesteps import TimestepInput
from ..formats.base import LayerSettings
from ..formats.hessian import Hessian
from ..formats.typical import typical_weight_error
from ..hardware.gpus import Gpu
from ..hardware.matmul import input_rounding
from ..weights.encoded import Encoded
from ..weights.weights import Weight
from ..weights.workers import Pool, Progress, Task, Worker
from .choices import Choice

_SENSITIVE = 4.0
"""A sensitive layer is taken to affect the output this many times as much as a typical one."""
_LEFT_BY_TIMESTEPS = 0.15
"""The share of its error that a layer keeps if it is calibrated by the timestep, at the worst."""
_RUNS, _RUN_ROWS = 4, 32
"""The sample of a layer is ``_RUNS`` runs of ``_RUN_ROWS`` consecutive rows."""


class LayerOption(NamedTuple):
    """One possible choice for a layer, and the weight that would result from it."""

    choice: Choice
    weight: Weight


class LayerError(NamedTuple):
    """Squared relative errors that a layer causes."""

    in_layer: float = 0.0
    """In the layer's own output."""
    in_model: float = 0.0
    """In the model's output. It is 0 unless a calibration measured the layer's effect on that."""


class LayerSample:
    """Some rows of a layer's weight, and what is known of the layer's input."""

    def __init__(
        self,
        source: Weight,
        statistics: LayerStatistics | None,
        worker: Worker,
        timestep: TimestepInput | None = None,
    ) -> None:
        self._values, rows = sample_rows(source, worker)
        self._input = statistics.input if statistics else None
        self._timestep = timestep
        self._backend = worker.backend
        self._row_effects = np.zeros(len(rows))
        self._column_effects = None
        if statistics and statistics.effect:
            self._row_effects = as_array(statistics.effect)[rows] * (source.matrix[0] / len(rows))
        if statistics and statistics.input_effect:
            self._column_effects = as_array(statistics.input_effect)

    def error_as_run(self, layer: Encoded, gpu: Gpu | None) -> LayerError:
        """The error from rounding both the weight and the input."""
        rounded = layer.format.rounded(self._values, self._settings(layer), self._backend)
        weight = self._total(self._energies(rounded - self._values))
        if self._input:
            inputs = self.input_error(layer, gpu)
        elif layer.format.input_bits < 8 and layer.inputs.native_matmul is not False:
            inputs = weight  # With nothing known of the inputs, 4 bits are taken to cost the same.
        else:
            inputs = LayerError()
        return LayerError(weight.in_layer + inputs.in_layer, weight.in_model + inputs.in_model)

    def _settings(self, layer: Encoded) -> LayerSettings:
        """The encoder's settings. Only a format with a scale for the whole layer gets an amax."""
        amax = layer.amax
        if not amax and layer.format.needs_amax:
            amax = float(np.abs(self._values).max())
        return LayerSettings(layer.best, amax, gptq=layer.gptq)

    def input_error(self, layer: Weight, gpu: Gpu | None = None) -> LayerError:
        """The error from the GPU's rounding of the input. This needs a calibration."""
        rounding = input_rounding(layer, gpu)
        if rounding is None:
            return LayerError()
        noise = self._per_length(rounding.apply(self._tokens, self._backend) - self._tokens)
        error = self._total(np.square(self._values @ noise.T).mean(1, "f8"))
        if self._column_effects is None:
            return error
        # All rows see the same noise, so their errors are related, and their effects do not add up.
        in_model = np.square(noise).mean(0, "f8") @ self._column_effects
        return error._replace(in_model=float(np.nan_to_num(in_model)))

    def _total(self, by_row: Array) -> LayerError:
        """``by_row`` is each sampled row's squared error, for an input of length 1."""
        by_row = np.nan_to_num(by_row)
        return LayerError(float(by_row.sum()) / self._signal, float(by_row @ self._row_effects))

    @cached_property
    def _signal(self) -> float:
        return float(np.nan_to_num(self._energies(self._values)).sum()) or 1.0

    def _energies(self, rows: Array) -> Array:
        """The mean squared product of each row with an input of length 1.

        Held-out inputs are used if there are any. The Hessian would flatter GPTQ, which has already
        fitted its errors to it.
        """
        if self._timestep or (self._input and self._input.held_out):
            return np.square(rows @ self._per_length(self._tokens).T).mean(1, "f8")
        return self._hessian.energies(rows) / self._hessian.diagonal.sum()

    def _per_length(self, vectors: Array) -> Array:
        """Divide each row by the length of the token that it belongs to."""
        lengths = np.linalg.norm(self._tokens, axis=1, keepdims=True)
        return vectors / np.where(lengths, lengths, 1)

    @cached_property
    def _hessian(self) -> Hessian:
        return self._input.hessian() if self._input else Hessian.identity(self._values.shape[1])

    @cached_property
    def _tokens(self) -> Array:
        """A sample of the layer's inputs."""
        if self._timestep:
            return self._timestep.rows()
        assert self._input
        return as_array(self._input.rows)


class Costs(NamedTuple):
    """Two estimates of the model's squared relative error with each of a layer's options."""

    measured: list[float]
    """From the layer's measured effect on the output. With none, it is the same as ``typical``."""
    typical: list[float]
    """From the error in the layer's own output, and the effect of the median layer."""

    @property
    def cautious(self) -> list[float]:
        """A low measured cost is moved towards the typical one, as other prompts may differ.

        A high one is believed, because a few layers can cause nearly all of a model's error.
        """
        pairs = zip(self.measured, self.typical, strict=True)
        return [max(measured, math.sqrt(abs(measured * typical))) for measured, typical in pairs]


def measure_costs(
    options: Mapping[str, Sequence[LayerOption]],
    error_of: Callable[[LayerSample, Encoded], LayerError],
    sensitive: Mapping[str, str],
    backend: str,
    progress: Progress | None,
) -> dict[str, Costs]:
    """The costs of each layer's options. ``error_of`` gives the error of one option."""
    errors: dict[str, tuple[list[float], list[float] | None]] = {}

    def measure(name: str, worker: Worker) -> None:
        errors[name] = _costs(options[name], error_of, worker)

    sizes = {name: options[name][-1].weight.nbytes for name in options}
    pool = Pool(backend, sum(sizes.values()), progress)
    pool.run(Task(size, partial(measure, name)) for name, size in sizes.items())
    ratios = [model[0] / layer[0] for layer, model in errors.values() if model and layer[0]]
    median_ratio = (float(np.median(ratios)) if ratios else 0) or 1.0
    costs = {}
    for name, (in_layer, in_model) in errors.items():
        factor = median_ratio * (_SENSITIVE if name in sensitive else 1)
        typical = [error * factor for error in in_layer]
        costs[name] = Costs(in_model or typical, typical)
    return costs


def typical_costs(
    options: Mapping[str, Sequence[LayerOption]], sensitive: Mapping[str, str]
) -> dict[str, list[float]]:
    """The costs of each layer's options by their formats alone."""

    def cost(name: str, option: LayerOption) -> float:
        error = typical_weight_error(option.weight.format) if option.choice.format else None
        error = (error or 0) * (_LEFT_BY_TIMESTEPS if option.choice.timestep else 1)
        return error**2 * (_SENSITIVE if name in sensitive else 1)

    return {name: [cost(name, option) for option in options[name]] for name in options}


def _costs(
    options: Sequence[LayerOption],
    error_of: Callable[[LayerSample, Encoded], LayerError],
    worker: Worker,
) -> tuple[list[float], list[float] | None]:
    """Each option's squared relative error in the layer's output, and in the model's output.

    The second list is None unless a calibration measured the layer's effect on the model.
    """
    smallest = options[0].weight
    if not isinstance(smallest, Encoded):
        return [0.0], None
    statistics = options[0].choice.statistics
    sample = LayerSample(smallest.source, statistics, worker, options[0].choice.timestep)
    with np.errstate(all="ignore"):  # A NaN is reported later, when the tensor is saved.
        errors = [
            error_of(sample, layer)
            if isinstance(layer, Encoded) and choice.format
            else LayerError()
            for choice, layer in options
        ]
    in_model = [error.in_model for error in errors] if statistics and statistics.effect else None
    return [error.in_layer for error in errors], in_model


def sample_rows(weight: Weight, worker: Worker) -> tuple[Array, Array]:
    """Return a sample of the weight's rows in float32, and the indexes of those rows.

    The sample is spread over the layer, because the parts of a fused layer (q, k and v) may differ.
    """
    chunks = weight.chunks(1, _RUN_ROWS)
    places = sorted({(2 * run + 1) * len(chunks) // (2 * _RUNS) for run in range(_RUNS)})
    runs = [weight.float32(chunks[index], worker)[:_RUN_ROWS] for index in places]
    return np.concatenate(runs), np.concatenate([chunks[index][:_RUN_ROWS] for index in places])
