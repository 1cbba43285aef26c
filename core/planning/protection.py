"""Giving a few more bytes to the layers that a calibration found to cause the most error."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..architectures.layers import other_part
from ..base.errors import Message
from ..base.text import counted, some
from ..formats import FORMATS, is_gguf
from ..formats.mixes import LADDER
from ..hardware.matmul import with_exact_inputs
from .budget import BudgetInput, cheapest
from .choices import Choice, chosen_weight, with_fallback
from .costs import LayerOption
from .sensitivity import Sensitivities

_GROWTH = 0.0195
"""The weights may grow by this share, which keeps the file within 2% with its longer header."""
_LEAST_RETURN = 3.0
"""A change must remove this many times as large a share of the error as it adds of the bytes."""
_PRICE_OF_EXACT_INPUTS = 0.5
"""Exact inputs add no bytes but slow a layer down, so they count as this share of its bytes."""
_REASON = "the calibration found that it causes much of the error"


class Protection(NamedTuple):
    sensitivities: Sensitivities
    all_exact: bool
    """Whether every layer will be given exact inputs anyway."""

    def apply(self, request: BudgetInput) -> tuple[dict[str, Choice], list[Message]]:
        """The new choices for the layers to protect, and a note that names them."""
        present = {name: _option(name, choice, request) for name, choice in request.choices.items()}
        options = {
            name: [present[name], *self._safer(name, present[name], request)]
            for name in request.free
            if present[name].choice.format
            and present[name].choice.statistics
            and not present[name].choice.timestep
        }
        self.sensitivities.read(request.plan.weights, options, request.context.progress)
        costs = {
            name: [self._cost(name, option, request) for option in options[name]]
            for name in options
        }
        total_bytes = sum(option.weight.nbytes for option in present.values())
        prices = {
            name: [_price(one, options[name][0]) for one in options[name]] for name in options
        }
        # The other parts of an all-in-one file would buy this model far more than its share.
        own = (one for name, one in present.items() if one.choice.format or not other_part(name))
        selected = _worthwhile(prices, costs, sum(option.weight.nbytes for option in own))
        gains = {name: costs[name][0] - costs[name][i] for name, i in selected.items() if i}
        worst_first = sorted(gains, key=gains.__getitem__, reverse=True)
        protected = {name: options[name][selected[name]] for name in worst_first}
        added = sum(one.weight.nbytes - present[n].weight.nbytes for n, one in protected.items())
        choices = {name: option.choice for name, option in protected.items()}
        if not any(choice.format for choice in {**request.choices, **choices}.values()):
            return {}, []  # The model is mostly tables, and nothing would be left to quantize.
        return choices, [_note(protected, added / total_bytes)] if protected else []

    def _safer(self, name: str, present: LayerOption, request: BudgetInput) -> list[LayerOption]:
        """The forms of the layer that have less error, the cheapest first."""
        may_be_exact = request.context.destination.convention.takes_exact_inputs and not (
            self.all_exact or request.encoding.fp8_matmul
        )
        assert present.choice.format
        choice = replace(present.choice, reason=_REASON)
        wider = [
            _option(name, replace(choice, format=format), request)
            for format in _wider_formats(present.choice.format)
        ]
        options = [*wider, _option(name, Choice(None, _REASON), request)]
        for option in (present, *wider):
            if may_be_exact and with_exact_inputs(option.weight) is not option.weight:
                exact = replace(option.choice, reason=_REASON, full_precision=True)
                options.append(_option(name, exact, request))
        return sorted(options, key=lambda option: _price(option, present))

    def _cost(self, name: str, option: LayerOption, request: BudgetInput) -> float:
        layer = with_exact_inputs(option.weight) if self.all_exact else option.weight
        return self.sensitivities.cost(name, layer, request.gpu)


def _worthwhile(
    prices: Mapping[str, Sequence[int]], costs: Mapping[str, Sequence[float]], total_bytes: int
) -> dict[str, int]:
    """The index of each layer's best option within the room, if it gains enough for its price."""
    room = int(_GROWTH * total_bytes)
    # Gains are set against the error that would remain, or one bad layer would hide all others.
    remaining = sum(costs[name][index] for name, index in cheapest(prices, costs, room).items())
    charge = _LEAST_RETURN * remaining / max(total_bytes, 1)
    charged = {
        name: [cost + charge * price for cost, price in zip(costs[name], prices[name], strict=True)]
        for name in costs
    }
    selected = cheapest(prices, charged, room)
    return {name: i if costs[name][i] < costs[name][0] else 0 for name, i in selected.items()}


def _option(name: str, choice: Choice, request: BudgetInput) -> LayerOption:
    context, weight = request.context, request.plan.weights[name]
    choice = with_fallback(name, choice, context.profile)
    convention = context.destination.convention
    return LayerOption(choice, chosen_weight(weight, choice, request.encoding, convention))


def _wider_formats(format: str) -> Iterator[str]:
    """The wider formats that load and run wherever this one does."""
    if is_gguf(format):
        yield from (name for name in LADDER if FORMATS[name].bits > FORMATS[format].bits)
    elif FORMATS[format].packed and (fallback := FORMATS[format].fallback):
        yield fallback


def _price(option: LayerOption, present: LayerOption) -> int:
    """The bytes that the option adds, or that its loss of speed counts as."""
    is_slowed = option.choice.full_precision and not present.choice.full_precision
    slowing = int(_PRICE_OF_EXACT_INPUTS * present.weight.nbytes) if is_slowed else 0
    return option.weight.nbytes - present.weight.nbytes + slowing


def _note(protected: Mapping[str, LayerOption], growth: float) -> Message:
    def described(name: str, option: LayerOption) -> str:
        exact = " with exact inputs" if option.choice.full_precision else ""
        return f"{name.removesuffix('.weight')} ({option.weight.format.id}{exact})"

    cause = (
        f"To protect the {counted(len(protected), 'layer')} with the most effect on the output, "
        f"the file is {growth:.1%} larger: {some(described(*item) for item in protected.items())}."
    )
    return Message(cause, is_note=True)
