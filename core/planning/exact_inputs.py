"""Choosing the layers whose inputs the GPU must not round."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..architectures.layers import is_output_projection, sensitive_layers
from ..base.errors import Message, WeightpressError
from ..base.text import counted
from ..calibration.statistics import LayerStatistics
from ..checkpoint import StepContext
from ..hardware.matmul import with_exact_inputs
from ..weights.encoded import Encoded
from ..weights.plan import Plan
from ..weights.weights import Weight
from ..weights.workers import Progress
from .choices import Choice
from .costs import LayerOption, LayerSample, measure_costs


class ExactInputs(NamedTuple):
    share: float
    """The most that the chosen layers may have of the quantized layers' multiply-adds."""
    statistics: Mapping[str, LayerStatistics]
    backend: str

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        destination, profile, progress = context
        if not destination.convention.for_comfyui:
            cause = f"The {destination.convention.name} convention cannot declare exact inputs."
            raise WeightpressError(cause, "Leave {exact_inputs} out, or change {convention}.")
        layers = {
            name: weight
            for name, weight in plan.weights.items()
            if weight.format.quantized and profile.roles[name] != "table"
        }
        with_exact = {name: with_exact_inputs(layer) for name, layer in layers.items()}
        with_exact = {
            name: exact for name, exact in with_exact.items() if exact is not layers[name]
        }
        if not with_exact:
            cause = (
                "No layer can be given exact inputs: ComfyUI always rounds those of INT8 and W3A8 "
                "to W6A8 to 8 bits, and does not round those of GGUF or of FP8 with no input scale."
            )
            return plan.with_notes([Message(cause, "Leave {exact_inputs} out.")])
        work = self._multiply_adds(layers)
        total = sum(work.values())
        chosen, used = {}, 0
        for name in self._best_first(layers, with_exact, work, progress):
            if used + work[name] <= self.share * total or self.share == 1:
                chosen[name] = with_exact[name]
                used += work[name]
        note = _note(len(chosen), used / total)
        return replace(plan, weights={**plan.weights, **chosen}).with_notes([note])

    def _multiply_adds(self, layers: Mapping[str, Weight]) -> dict[str, int]:
        """Each layer's weights times its tokens. One with no count is taken to be the busiest."""
        tokens = {name: layer.input.tokens or 0 for name, layer in self.statistics.items()}
        most = max(tokens.values(), default=0) or 1
        return {
            name: math.prod(layer.shape) * (tokens.get(name) or most)
            for name, layer in layers.items()
        }

    def _best_first(
        self,
        layers: Mapping[str, Weight],
        with_exact: Mapping[str, Weight],
        work: Mapping[str, int],
        progress: Progress | None,
    ) -> list[str]:
        """The layers that can be spared, by how much each gains for its multiply-adds.

        Where that was not measured, the sensitive layers go first. Then come the output
        projections, whose inputs have the most outliers.
        """
        sensitive = sensitive_layers(layers)
        options = {}
        for name, exact in with_exact.items():
            if name in self.statistics and isinstance(exact, Encoded) and self.share < 1:
                choice = Choice(exact.format.id, statistics=self.statistics[name])
                options[name] = [LayerOption(choice, layers[name]), LayerOption(choice, exact)]
        costs = measure_costs(options, LayerSample.input_error, sensitive, self.backend, progress)

        def rank(name: str) -> tuple[float, bool, bool]:
            rounded, exact = costs[name].measured if name in costs else (0, 0)
            gain = (rounded - exact) / work[name]
            return -gain, name not in sensitive, not is_output_projection(name)

        return sorted(with_exact, key=rank)


def _note(count: int, share: float) -> Message:
    if not count:
        cause = "No layer was given exact inputs, because each is larger than the share."
        return Message(cause, "Raise {exact_inputs}.")
    cause = (
        f"The inputs of {counted(count, 'layer')}, with {share:.0%} of the multiply-adds, stay "
        "exact (in w4a4, they get 8 bits). Those layers run more slowly."
    )
    return Message(cause, is_note=True)
