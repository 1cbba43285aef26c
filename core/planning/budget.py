"""Fitting a size: the format for each layer that gives the least error within a budget."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..base.errors import WeightpressError
from ..base.sizes import format_size
from ..comfyui.gpus import runs_natively
from ..comfyui.layers import is_modulation, sensitive_layers
from ..formats import FORMATS
from ..model.plan import Plan
from ..model.workers import Progress
from ..output.destination import Destination
from ..output.layout import lay_out
from .choices import Choice, Encoding, apply_choices, chosen_weight, fitted
from .costs import LayerOption, measure_costs

_REASON = "the size leaves room for it"


class Request(NamedTuple):
    """What a budget is fitted to."""

    plan: Plan
    choices: Mapping[str, Choice]
    free: Sequence[str]
    """The layers whose formats the budget picks. The other choices stand."""
    encoding: Encoding
    destination: Destination


@dataclass(frozen=True)
class Budget:
    size: int | None
    """The most bytes that the whole output may take."""
    bits: float | None
    """The most bits a weight, as a mean over the free layers, scales included."""
    format: str | None
    """The narrowest format. Without one, the destination settles which may be used."""
    backend: str
    _costs: dict[object, dict[str, list[float]]] = field(default_factory=dict)
    """What was measured, so that showing a plan and then saving it reads the sample only once."""

    def fit(self, request: Request, progress: Progress | None) -> Plan:
        formats = self._formats(request.destination)
        options = {name: _options(name, request, formats) for name in request.free}
        sizes = {name: [option.weight.nbytes for option in some] for name, some in options.items()}

        def planned(picks: Mapping[str, int]) -> Plan:
            picked = {name: options[name][at].choice for name, at in picks.items()}
            choices = {**request.choices, **picked}
            if picks and not any(choice.format for choice in choices.values()):
                cause = "it fits as it is, or its layers cannot be made smaller."
                remedy = "Use it as it is, or ask for less in {size}."
                raise WeightpressError(cause, remedy, request.plan.container.path)
            return apply_choices(request.plan, choices, request.encoding, request.destination)

        room = self._room(planned(dict.fromkeys(request.free, 0)), request)
        key = tuple((name, *(o.weight.format for o in some)) for name, some in options.items())
        if key not in self._costs:
            sensitive = sensitive_layers(request.free)
            self._costs[key] = measure_costs(options, sensitive, self.backend, progress)
        while True:
            picks = cheapest(sizes, self._costs[key], room)
            result = planned(picks)
            if self.size is None:
                return result
            if (excess := lay_out(result, request.destination).most_bytes - self.size) <= 0:
                return result
            # The headers have grown with the new formats, which leaves less for the layers.
            room = sum(sizes[name][at] for name, at in picks.items()) - excess

    def _formats(self, destination: Destination) -> Sequence[str]:
        if self.format:
            return [self.format, *filter(None, [FORMATS[self.format].fallback])]
        ladder, gpu = destination.convention.budget_formats, destination.gpu
        return [name for name in ladder if gpu and runs_natively(FORMATS[name], gpu)] or ladder

    def _room(self, smallest: Plan, request: Request) -> int:
        """The bytes that the free layers may take. ``smallest`` has them at their least."""
        layers = [smallest.weights[name] for name in request.free]
        least = sum(layer.nbytes for layer in layers)
        count = sum(math.prod(layer.shape) for layer in layers)
        whole = lay_out(smallest, request.destination).most_bytes
        room = self.size - whole + least if self.size else int((self.bits or 0) * count / 8)
        if room >= least:
            return room
        bits = math.ceil(800 * least / max(count, 1)) / 100
        cause = (
            f"the smallest file with these formats and layers is {format_size(whole, True)} "
            f"({whole:,} bytes), at {bits} bits a weight."
        )
        remedy = "Ask for at least that in {size}."
        if self.size and self.size < 1000:
            cause = f"a size of {self.size} means {self.size} bytes, and {cause}"
            remedy = "Give the size a unit, as in 12GB."
        raise WeightpressError(cause, remedy, smallest.container.path)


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


def _options(name: str, request: Request, formats: Sequence[str]) -> list[LayerOption]:
    """What a layer could become, smallest first. The last option keeps it."""
    weight, choice = request.plan.weights[name], request.choices[name]
    loader, convention = request.destination.loader, request.destination.convention
    # A quantized layer is best kept as it is, since no wider format gives back what it lost.
    own = weight.format.id
    usual = own in FORMATS and not weight.format.variant
    stays = usual and convention.holds(convention.carried(weight).format)
    stays = stays and fitted(name, weight, Choice(own), loader).format == own
    choices: dict[str | None, Choice] = {
        None: replace(choice, format=None, reason=_REASON, as_stored=stays)
    }
    for format in formats:
        spared = FORMATS[format].packed and is_modulation(name)
        wanted = replace(choice, format=FORMATS[format].fallback if spared else format)
        fit = fitted(name, weight, wanted, loader)
        choices[fit.format] = replace(fit, reason="") if fit.format else fit
    kept, *others = (
        LayerOption(one, chosen_weight(weight, one, request.encoding, convention))
        for one in choices.values()
    )
    smaller = [option for option in others if option.weight.nbytes < kept.weight.nbytes]
    return [*sorted(smaller, key=lambda option: option.weight.nbytes), kept]
