"""The step for ``format="recommended"``, which chooses a format and then quantizes to it."""

from __future__ import annotations

from dataclasses import replace

from ..base.errors import Message
from ..checkpoint import Step
from ..comfyui.gpus import installed_gpu, named_gpu
from ..model.plan import Plan
from ..model.workers import Progress
from ..output.destination import Destination
from ..output.layout import arranged
from .options import QuantizeOptions
from .quantize_step import Quantize
from .recommendation import Recommendation, prefers_gguf, recommend


class Recommended(Step[None]):
    def __init__(self, options: QuantizeOptions, opened: Plan) -> None:
        gpu = named_gpu(options.gpu) if isinstance(options.gpu, str) else options.gpu
        self._gpu = gpu or installed_gpu()
        self._plain = Quantize(replace(options, format=None, gpu=self._gpu))
        self._steps: dict[tuple[str | None, int | None], Quantize] = {}
        assert self._plain.goal
        self.goal = self._plain.goal._replace(prefers_gguf=prefers_gguf(opened, self._gpu))
        self.target, self.reads = options.target, self._plain.reads
        self._limit, self._bits = self.goal.size, options.bits

    def match(self, plan: Plan) -> None:
        self._plain.matched(plan)

    def choose(self, plan: Plan, destination: Destination) -> Recommendation:
        if self._bits:
            return Recommendation(
                None, None, f"a mix of formats with {self._bits:g} bits a weight."
            )
        plan = destination.loader.renamed(plan)
        destination = destination.for_model(plan)

        def size_in(format: str) -> int:
            planned = self._step(format, None).apply(plan, destination, None)
            return arranged(planned, destination).max_bytes

        return recommend(plan, destination, self._gpu, self._limit, size_in)

    def apply(self, plan: Plan, destination: Destination, progress: Progress | None) -> Plan:
        format, size, reason = self.choose(plan, destination)
        step = self._plain if self._bits else self._step(format, size)
        result = step.apply(replace(plan, goal=step.goal), destination, progress)
        remedy = "" if self._gpu else "No GPU was found. For a better choice, name it in {gpu}."
        return result.with_notes([Message(f"Recommended: {reason}", remedy, advice=True)])

    def _step(self, format: str | None, size: int | None) -> Quantize:
        """The steps are kept, because each remembers the sample of weights that it has read."""
        if (format, size) not in self._steps:
            self._steps[format, size] = self._plain.changed(format=format, size=size)
        return self._steps[format, size]
