"""Fitting a size: the format for each layer that gives the least error within a budget."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..kernels.numbers import Array
from . import architectures
from .calibration.statistics import thawed
from .checkpoint import Checkpoint
from .formats import FORMATS
from .formats.base import Tuning
from .formats.moments import Moments
from .gpus import Gpu
from .messages import WeightpressError
from .plan import Choice, Settings, apply_choices, chosen_weight, fitted
from .save import prepare
from .sizes import format_size
from .support import runs_natively
from .weights import Encoded, Weight
from .workers import Pool, Progress, Task, Worker

_LADDER = ("w4a4", "w4a8", "int8-convrot")
"""At its size, each has less error than any other format of ComfyUI 0.33, on at least its GPUs."""
_SENSITIVE = 4.0
_RUNS, _RUN_ROWS = 4, 32
"""A layer is measured on so many runs of so many rows."""
_REASON = "the size leaves room for it"


@dataclass(frozen=True)
class Budget:
    size: int | None
    """Of the whole file, in bytes."""
    bits: float | None
    """The mean over the layers that are chosen, scales included."""
    format: str | None = None
    """The narrowest format. Without one, ``gpu`` settles which may be used."""
    gpu: Gpu | None = None

    def formats(self) -> list[str]:
        if self.format:
            return [self.format, *filter(None, [FORMATS[self.format].fallback])]
        native = [name for name in _LADDER if self.gpu and runs_natively(FORMATS[name], self.gpu)]
        return native or list(_LADDER)


class _Option(NamedTuple):
    choice: Choice
    weight: Weight


def fit_budget(
    checkpoint: Checkpoint,
    choices: Mapping[str, Choice],
    free: Sequence[str],
    budget: Budget,
    how: Settings,
    progress: Progress | None,
) -> Checkpoint:
    """Carry out ``choices``, with the formats of the layers ``free`` picked to fit."""
    sensitive = architectures.sensitive_layers(free)
    options = {
        name: _options(name, checkpoint.weights[name], choices[name], budget, how) for name in free
    }
    sizes = {name: [option.weight.nbytes for option in some] for name, some in options.items()}

    def planned(picks: Mapping[str, int]) -> Checkpoint:
        picked = {name: options[name][at].choice for name, at in picks.items()}
        if picks and not any(choice.format for choice in {**choices, **picked}.values()):
            cause = "it fits as it is, or its layers cannot be made smaller."
            remedy = "Use it as it is, or ask for less in {size}."
            raise WeightpressError(cause, remedy, checkpoint.container.path)
        return apply_choices(checkpoint, {**choices, **picked}, how)

    smallest = planned(dict.fromkeys(free, 0))
    room = _room(budget, smallest, free)
    costs = _measure(options, sensitive, how.backend, progress)
    while True:
        picks = cheapest(sizes, costs, room)
        result = planned(picks)
        if budget.size is None or (excess := _file_size(result) - budget.size) <= 0:
            return replace(result, label="mixed", size_limit=budget.size)
        room = sum(sizes[name][at] for name, at in picks.items()) - excess  # The header grew.


def _file_size(checkpoint: Checkpoint) -> int:
    return prepare(checkpoint)[1].size


def cheapest(
    sizes: Mapping[str, Sequence[int]], costs: Mapping[str, Sequence[float]], room: int
) -> dict[str, int]:
    """From each layer's first and smallest option, buy the best gain per byte that fits."""
    picks = dict.fromkeys(sizes, 0)
    room -= sum(some[0] for some in sizes.values())

    def offers(name: str) -> Iterator[tuple[float, str, int, int]]:
        now = picks[name]
        for at in range(now + 1, len(sizes[name])):
            if (change := costs[name][at] - costs[name][now]) <= 0:
                yield change / max(sizes[name][at] - sizes[name][now], 1), name, now, at

    heap = sorted(offer for name in sizes for offer in offers(name))
    while heap:
        _, name, now, at = heapq.heappop(heap)
        if now == picks[name] and (price := sizes[name][at] - sizes[name][now]) <= room:
            picks[name], room = at, room - price
            for offer in offers(name):
                heapq.heappush(heap, offer)
    return picks


def _options(
    name: str, weight: Weight, choice: Choice, budget: Budget, how: Settings
) -> list[_Option]:
    own = weight.format.name  # No format, however wide, gives back what that one lost.
    stays = own in FORMATS and fitted(name, weight, Choice(own), how.target).format == own
    kept = replace(choice, format=None, reason=_REASON, as_stored=stays)
    found: dict[str | None, Choice] = {None: kept}
    for format in budget.formats():
        spared = FORMATS[format].packed and architectures.is_modulation(name)
        wanted = replace(choice, format=FORMATS[format].fallback if spared else format)
        fit = fitted(name, weight, wanted, how.target)
        found[fit.format] = replace(fit, reason="")
    options = [_Option(choice, chosen_weight(weight, choice, how)) for choice in found.values()]
    smaller = [option for option in options if option.weight.nbytes < options[0].weight.nbytes]
    return [*sorted(smaller, key=lambda option: option.weight.nbytes), options[0]]


def _room(budget: Budget, smallest: Checkpoint, free: Sequence[str]) -> int:
    """The bytes that the free layers may take."""
    least, whole = sum(smallest.weights[name].nbytes for name in free), _file_size(smallest)
    count = sum(math.prod(smallest.weights[name].shape) for name in free)
    room = budget.size - whole + least if budget.size else int((budget.bits or 0) * count / 8)
    if room < least:
        bits = math.ceil(800 * least / max(count, 1)) / 100
        cause = (
            f"the smallest file with these formats and layers is {format_size(whole, True)} "
            f"({whole:,} bytes), at {bits} bits a weight."
        )
        remedy = "Ask for at least that in {size}."
        if budget.size and budget.size < 1000:
            cause = f"a size of {budget.size} means {budget.size} bytes, and {cause}"
            remedy = "Give the size a unit, as in 12GB."
        raise WeightpressError(cause, remedy, smallest.container.path)
    return room


def _measure(
    options: Mapping[str, Sequence[_Option]],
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


def _costs(options: Sequence[_Option], worker: Worker) -> tuple[list[float], list[float] | None]:
    """Each option's squared relative error: of the layer, and if known, of the model."""
    if not isinstance(smallest := options[0].weight, Encoded):
        return [0.0], None
    statistics, source = options[0].choice.statistics, smallest.source
    values, rows = _sample(source, worker)
    moments = statistics.input.moments() if statistics else Moments.white(source.matrix[1])
    errors = []
    with np.errstate(all="ignore"):  # Saving names the tensor that holds a NaN.
        for option in options:
            error = np.zeros(len(rows))
            if isinstance(layer := option.weight, Encoded) and option.choice.format:
                tuning = Tuning(layer.best, float(np.abs(values).max()), guide=layer.guide)
                error = moments.energies(
                    layer.format.rounded(values, tuning, worker.backend) - values
                )
                error *= 2 if layer.format.input_bits < 8 else 1  # Its inputs lose as much.
            errors.append(np.nan_to_num(error))
        signal = float(np.nan_to_num(moments.energies(values)).sum()) or 1.0
    own = [float(error.sum()) / signal for error in errors]
    if not (statistics and statistics.effect):
        return own, None
    weights = thawed(statistics.effect)[rows] * (
        source.matrix[0] / len(rows) / moments.diagonal.sum()
    )
    return own, [float(error @ weights) for error in errors]


def _sample(weight: Weight, worker: Worker) -> tuple[Array, Array]:
    """Runs of rows from all over the layer, whose parts may differ as q, k and v do."""
    chunks = weight.chunks(1, _RUN_ROWS)
    places = sorted({(2 * run + 1) * len(chunks) // (2 * _RUNS) for run in range(_RUNS)})
    runs = [weight.float32(chunks[at], worker)[:_RUN_ROWS] for at in places]
    return np.concatenate(runs), np.concatenate([chunks[at][:_RUN_ROWS] for at in places])
