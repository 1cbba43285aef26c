"""Choosing each layer's format so that the model has the least error within a size budget."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..architectures.layers import is_modulation, sensitive_layers
from ..base.errors import Message, WeightpressError
from ..base.sizes import format_size
from ..checkpoint import StepContext
from ..formats import FORMATS
from ..formats.mixes import LADDER
from ..hardware.gpus import Gpu, runs_natively
from ..hardware.matmul import with_exact_inputs
from ..loaders.gguf import why_not_this_model
from ..loaders.profile import for_gguf
from ..loaders.rule import is_table_or_head
from ..output.destination import Destination
from ..output.layout import lay_out
from ..weights.encoded import Encoded
from ..weights.plan import Plan
from ..weights.workers import Progress
from .choices import Choice, EncodeSettings, apply_choices, chosen_weight, with_fallback
from .costs import LayerError, LayerOption, LayerSample, measure_costs, typical_costs
from .select_layers import eight_bit_format

_REASON = "the size leaves room for it"
_RISK = 2.0
"""The factor on the cost of a layer that gets less than its even share of the bits."""
_LAST_RESORT = "w4a4"
"""It has far more error than w4a8, so it is used unasked only if nothing else meets the size."""
_STAND_IN = "nvfp4"
"""It takes the layers that are too narrow or too odd for the rotation of w4a8."""
_MUCH_BETTER = 0.8
"""GGUF is pointed out if its typical error is below this share of that of the chosen formats."""


class _TooSmallError(WeightpressError):
    """No mix of the offered formats meets the budget."""


class BudgetInput(NamedTuple):
    """The plan and the settings that ``Budget.fit`` works on."""

    plan: Plan
    choices: Mapping[str, Choice]
    free: Sequence[str]
    """The layers whose formats the budget chooses. The other layers keep their choices."""
    encoding: EncodeSettings
    context: StepContext
    gpu: Gpu | None
    narrow_modulation: Collection[str] = ()
    """The modulation layers that may have fewer than 8 bits."""

    def size_of(self, plan: Plan) -> int:
        return lay_out(plan, self.context.destination, self.context.profile).max_bytes


@dataclass(frozen=True)
class Budget:
    size: int | None
    """The maximum size of the whole output, in bytes."""
    bits: float | None
    """The maximum mean number of bits per weight in the free layers, including their scales."""
    format: str | None
    """The narrowest format to use. If it is None, the destination decides the formats."""
    backend: str
    all_exact: bool = False
    """Whether every layer will be given exact inputs, so that rounding them costs nothing."""
    among: tuple[str, ...] = ()
    """The formats to choose from, narrowest first, in place of those that ``format`` implies."""
    is_sampled: bool = True
    """If False, no weights are read, and each layer is taken to have its format's typical error."""
    _costs: dict[object, dict[str, list[float]]] = field(default_factory=dict)
    """Cached costs, so that showing a plan and then saving it reads the sample only once."""

    def fit(self, request: BudgetInput, finish: Callable[[Plan], Plan]) -> Plan:
        """Return the plan with the least estimated error that fits the budget.

        ``finish`` makes the last changes to a plan, which may add to the size of its header.
        """
        formats = self.among or self._formats(request)
        others = [format for format in formats if format != _LAST_RESORT]
        if others and len(others) < len(formats) and self.format != _LAST_RESORT:
            with suppress(_TooSmallError):
                return self._fit(request, others, finish)
        return self._fit(request, formats, finish)

    def _fit(
        self, request: BudgetInput, formats: Sequence[str], finish: Callable[[Plan], Plan]
    ) -> Plan:
        is_own_choice = not (self.format or self.among)
        if is_own_choice and _may_stand_in(request):
            options = {name: _with_stand_in(name, request, formats) for name in request.free}
        else:
            options = {name: _options(name, request, formats, self.format) for name in request.free}
        sizes = {name: [option.weight.nbytes for option in options[name]] for name in options}

        def planned(selected: Mapping[str, int]) -> Plan:
            picked = {name: options[name][index].choice for name, index in selected.items()}
            choices = {**request.choices, **picked}
            if selected and not any(choice.format for choice in choices.values()):
                cause = "it fits as it is, or its layers cannot be made smaller."
                remedy = "Use it as it is, or ask for less in {size}."
                raise WeightpressError(cause, remedy, request.plan.container.path)
            return apply_choices(request.plan, choices, request.encoding, request.context)

        smallest = planned(dict.fromkeys(request.free, 0))
        room = self._room(finish(smallest) if self.size else smallest, request)
        costs = self._costs_of(options, request.gpu, request.context.progress)
        costs = _favouring_even_bits(costs, options, room)
        while True:
            selected = cheapest(sizes, costs, room)
            result = finish(planned(selected))
            excess = request.size_of(result) - self.size if self.size else 0
            if excess <= 0:
                picked = {name: options[name][index] for name, index in selected.items()}
                return result.with_notes(_gguf_notes(picked, request) if is_own_choice else [])
            # The headers have grown with the new formats, which leaves less for the layers.
            room = sum(sizes[name][index] for name, index in selected.items()) - excess

    def _costs_of(
        self,
        options: Mapping[str, Sequence[LayerOption]],
        gpu: Gpu | None,
        progress: Progress | None,
    ) -> dict[str, list[float]]:
        def error_of(sample: LayerSample, layer: Encoded) -> LayerError:
            return sample.error_as_run(with_exact_inputs(layer) if self.all_exact else layer, gpu)

        if not self.is_sampled:
            return typical_costs(options, sensitive_layers(options))
        formats = ((name, *(option.weight.format for option in options[name])) for name in options)
        key = gpu, *formats
        if key not in self._costs:
            sensitive = sensitive_layers(options)
            costs = measure_costs(options, error_of, sensitive, self.backend, progress)
            self._costs[key] = {name: layer.cautious for name, layer in costs.items()}
        return self._costs[key]

    def _formats(self, request: BudgetInput) -> Sequence[str]:
        """The formats to choose from, narrowest first."""
        destination, loading = request.context.destination, request.context.profile.formats
        if destination.is_gguf:
            least = FORMATS[self.format].bits if self.format else 0
            wider = [name for name in LADDER if FORMATS[name].bits > least]
            return [self.format, *wider] if self.format else wider
        if self.format:
            fallback = FORMATS[self.format].fallback
            return [self.format, fallback] if fallback else [self.format]
        formats = [name for name in destination.convention.budget_formats if name in loading]
        if not formats:  # The release is older than the integer formats.
            has_nvfp4 = "nvfp4" in loading and destination.convention.holds(FORMATS["nvfp4"])
            formats = ["nvfp4", "fp8"] if has_nvfp4 else ["fp8"]
        gpu = request.gpu
        native = [name for name in formats if gpu and runs_natively(FORMATS[name], gpu)]
        return native or formats

    def _room(self, smallest: Plan, request: BudgetInput) -> int:
        """The number of bytes that the free layers may take in total.

        ``smallest`` is the plan in which each of them has its smallest option.
        """
        layers = [smallest.weights[name] for name in request.free]
        least = sum(layer.nbytes for layer in layers)
        count = sum(math.prod(layer.shape) for layer in layers)
        whole = request.size_of(smallest)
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
        raise _TooSmallError(cause, remedy, smallest.container.path)


def _favouring_even_bits(
    costs: Mapping[str, Sequence[float]], options: Mapping[str, Sequence[LayerOption]], room: int
) -> dict[str, list[float]]:
    """Raise the cost of each option that is narrower than an even share of the room allows.

    The costs are estimates. Without this, a layer whose cost came out too low by chance loses bits
    to one whose cost came out too high, and the mix can be worse than one format throughout.
    """
    counts = {name: math.prod(options[name][0].weight.shape) for name in options}
    bytes_per_weight = room / max(sum(counts.values()), 1)
    result = {}
    for name, layer_costs in costs.items():
        share = bytes_per_weight * counts[name]
        even = sum(option.weight.nbytes <= share for option in options[name]) - 1
        result[name] = [cost * (_RISK if i < even else 1) for i, cost in enumerate(layer_costs)]
    return result


def cheapest(
    sizes: Mapping[str, Sequence[int]], costs: Mapping[str, Sequence[float]], room: int
) -> dict[str, int]:
    """Choose an option for each layer, within ``room`` bytes in total, and return their indexes.

    Each layer starts with its first option, which is its smallest. The search is greedy: it keeps
    taking the upgrade that lowers the cost most per added byte, among those that still fit.
    """
    selected = dict.fromkeys(sizes, 0)
    room -= sum(layer_sizes[0] for layer_sizes in sizes.values())

    def upgrades(name: str) -> Iterator[tuple[float, str, int, int]]:
        old = selected[name]
        for new in range(old + 1, len(sizes[name])):
            change = costs[name][new] - costs[name][old]
            if change <= 0:
                yield change / max(sizes[name][new] - sizes[name][old], 1), name, old, new

    heap = sorted(upgrade for name in sizes for upgrade in upgrades(name))
    while heap:
        _, name, old, new = heapq.heappop(heap)
        added_bytes = sizes[name][new] - sizes[name][old]
        if old == selected[name] and added_bytes <= room:
            selected[name] = new
            room -= added_bytes
            for upgrade in upgrades(name):
                heapq.heappush(heap, upgrade)
    return selected


def _gguf_notes(picked: Mapping[str, LayerOption], request: BudgetInput) -> list[Message]:
    """A note if GGUF's types would hold these layers in as many bytes with much less error."""
    context = request.context
    if context.destination.is_gguf or not context.destination.convention.for_comfyui:
        return []
    if not any(option.weight.format.packed for option in picked.values()):
        return []  # From 8 bits on, the error is too small for the difference to matter.
    profile = for_gguf(context.profile)
    if context.profile.loader == "any":
        profile = context.profile
    elif why_not_this_model(profile):
        return []
    as_gguf = request._replace(
        context=StepContext(Destination.for_gguf(context.destination.comfyui), profile)
    )
    options = {name: _options(name, as_gguf, LADDER) for name in picked}
    sizes = {name: [option.weight.nbytes for option in options[name]] for name in options}
    room = sum(option.weight.nbytes for option in picked.values())
    if room < sum(layer_sizes[0] for layer_sizes in sizes.values()):
        return []
    sensitive = sensitive_layers(picked)
    costs = typical_costs(options, sensitive)
    theirs = sum(costs[name][index] for name, index in cheapest(sizes, costs, room).items())
    own_costs = typical_costs({name: [option] for name, option in picked.items()}, sensitive)
    ours = sum(cost for (cost,) in own_costs.values())
    if theirs >= _MUCH_BETTER**2 * ours:
        return []
    cause = (
        f"A GGUF file of this size would typically have {1 - math.sqrt(theirs / ours):.0%} less "
        "error, but it runs more slowly and needs ComfyUI-GGUF."
    )
    return [Message(cause, "For that, give {output} a name that ends in .gguf.", is_note=True)]


def _may_stand_in(request: BudgetInput) -> bool:
    context, gpu = request.context, request.gpu
    loads = (
        _STAND_IN in context.profile.formats and context.destination.convention.takes_exact_inputs
    )
    return loads and (gpu is None or runs_natively(FORMATS[_STAND_IN], gpu))


def _with_stand_in(name: str, request: BudgetInput, formats: Sequence[str]) -> list[LayerOption]:
    """The layer's options, with the stand-in among them if its shape rules out w4a8."""
    columns = request.plan.weights[name].matrix[1]
    if "w4a8" not in formats or columns % FORMATS["w4a8"].column_multiple == 0:
        return _options(name, request, formats)
    options = _options(name, request, [*formats, _STAND_IN])
    # Where the stand-in is refused too, it falls back to FP8, which is worse than INT8.
    is_offered = any(option.choice.format == _STAND_IN for option in options)
    return options if is_offered else _options(name, request, formats)


def _options(
    name: str, request: BudgetInput, formats: Sequence[str], asked: str | None = None
) -> list[LayerOption]:
    """The options for one layer, smallest first. The last option is not to quantize it.

    Inputs are rounded to 4 bits only in the format that the user has ``asked`` for.
    """
    weight, choice = request.plan.weights[name], request.choices[name]
    profile, convention = request.context.profile, request.context.destination.convention
    # If a layer is quantized already, its last option is to stay as it is stored, where that is
    # possible. A wider format would not recover what it has lost.
    current = weight.format.id
    stays = (
        current in FORMATS
        and not weight.format.variant
        and convention.holds(convention.losslessly_converted(weight).format)
        and with_fallback(name, Choice(current), profile).format == current
    )
    choices: dict[str | None, Choice] = {
        None: replace(choice, format=None, reason=_REASON, as_stored=stays)
    }
    is_gguf_without_curve = request.context.destination.is_gguf and not choice.timestep
    may_be_narrow = name in request.narrow_modulation or is_gguf_without_curve
    needs_8_bits = is_table_or_head(name, profile) or (is_modulation(name) and not may_be_narrow)
    # The releases that lack the integer formats choose NVFP4 for its speed.
    spares_inputs = is_modulation(name) or (asked is None and "int8-convrot" in formats)
    choice = replace(choice, needs_8_bit_inputs=spares_inputs and convention.takes_exact_inputs)
    for format in formats:
        wanted = replace(choice, format=eight_bit_format(format) if needs_8_bits else format)
        fit = with_fallback(name, wanted, profile)
        choices[fit.format] = replace(fit, reason="") if fit.format else fit
    kept, *others = (
        LayerOption(alternative, chosen_weight(weight, alternative, request.encoding, convention))
        for alternative in choices.values()
    )
    smaller = [option for option in others if option.weight.nbytes < kept.weight.nbytes]
    return [*sorted(smaller, key=lambda option: option.weight.nbytes), kept]
