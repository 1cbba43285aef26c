"""The public ``Checkpoint``: an opened model, and the steps to apply when it is saved."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

from .formats.ggml import Ggml
from .loaders.comfyui import ComfyUI
from .loaders.profile import LoaderProfile, for_any
from .output.destination import Destination, any_one_file
from .renaming.rename import library_of
from .weights.plan import MeasuredOutput, Plan, RequestedFormat
from .weights.weights import Weight
from .weights.workers import Progress

T = TypeVar("T")


class StepContext(NamedTuple):
    """What a step is applied for."""

    destination: Destination
    profile: LoaderProfile
    """It has the loader's limits only for a step that ``chooses_formats``."""
    progress: Progress | None = None


class Step(ABC, Generic[T]):
    """One operation, such as quantizing. It is applied only once the destination is known.

    ``T`` is the result of ``match``. That result does not depend on the destination, so its errors
    are raised as soon as the step is added.
    """

    target: str | None = None
    """``comfy`` for ComfyUI, ``any`` for any reader, or None to keep the earlier steps' target."""
    goal: RequestedFormat | None = None
    """What the step asks for. It is None if the step chooses no formats."""
    changes_values = True
    chooses_formats = False
    reads: tuple[Path, ...] = ()
    """The files that the step depends on."""
    _matched: tuple[Mapping[str, Weight], T] | None = None

    @abstractmethod
    def match(self, plan: Plan) -> T:
        """Find the tensors that the step's inputs refer to, such as those a pattern matches."""

    def settled(self, before: Checkpoint, destinations: Mapping[bool, Destination]) -> Checkpoint:
        """The checkpoint with this step, or with the step that it stands for at these destinations.

        They are those that the output may have, by whether each is GGUF.
        """
        return replace(before, steps=(*before.steps, self), is_kept=False)

    def with_goal(self, plan: Plan) -> Plan:
        return replace(plan, target=self.target or plan.target, goal=self.goal or plan.goal)

    def renamed(self, plan: Plan, destination: Destination) -> Plan:
        """The plan under the names that ``apply`` works with. By default, they stay as they are."""
        return plan

    @abstractmethod
    def apply(self, plan: Plan, context: StepContext) -> Plan:
        """Return the plan with this step applied."""

    def matched(self, plan: Plan) -> T:
        """The result of ``match``, cached for as long as the plan has the same weights."""
        if self._matched is None or self._matched[0] is not plan.weights:
            self._matched = plan.weights, self.match(plan)
        return self._matched[1]


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """A model's tensor names, shapes and formats, and the steps to apply to it.

    It holds no tensor data and no open file, so it is cheap to keep. Of its attributes, only
    ``metadata`` is public.
    """

    opened: Plan
    conventions: frozenset[str] = frozenset()
    """The conventions that the model is stored in."""
    steps: tuple[Step[Any], ...] = ()
    other_inputs: tuple[Path, ...] = ()
    """For a model from ComfyUI's memory, the files that it was loaded from."""
    measured: tuple[Plan, MeasuredOutput] | None = None
    """The plan that was measured, and its result."""
    is_kept: bool = False
    """Whether the recommendation is to use the source as it is, so that it need not be saved."""

    def __repr__(self) -> str:
        name = self.opened.container.path.name
        return f"<Checkpoint of {len(self.opened.weights)} tensors from {name!r}>"

    @property
    def metadata(self) -> Mapping[str, str]:
        return MappingProxyType(self.opened.metadata)

    @property
    def reads(self) -> tuple[Path, ...]:
        """The files that the result depends on. Saving must not replace any of them."""
        by_steps = (path for step in self.steps for path in step.reads)
        return *self.opened.container.paths, *self.other_inputs, *by_steps

    @property
    def goal(self) -> RequestedFormat | None:
        """What the last step that changes formats asks for."""
        return next((step.goal for step in reversed(self.steps) if step.goal), None)

    @property
    def is_conversion(self) -> bool:
        """Whether it is a whole file or folder that is to be converted with no value changed."""
        source = self.opened.container
        is_whole_file = not source.loaded and not (source.part and not source.pipeline)
        return is_whole_file and bool(self.steps) and not any(s.changes_values for s in self.steps)

    @property
    def is_gguf(self) -> bool:
        """Whether its layers will be in GGUF's formats, by the last request or as stored."""
        if self.goal:
            return bool(self.goal.gguf)
        return any(isinstance(format, Ggml) for format in self.opened.formats)

    def settled(self, destinations: Mapping[bool, Destination]) -> Checkpoint:
        """The checkpoint with ``recommended`` replaced by what it means at these destinations."""
        result = replace(self, steps=(), measured=None)
        for step in self.steps:
            result = step.settled(result, destinations)
        is_kept = self.is_kept or result.is_kept
        return replace(result, measured=self.measured, is_kept=is_kept)

    def for_one_file(self, comfyui: ComfyUI) -> tuple[Checkpoint, Destination]:
        """The settled checkpoint, and the kind of file that its formats need."""
        destinations = any_one_file(comfyui)
        settled = self.settled(destinations)
        return settled, destinations[settled.is_gguf]

    def with_metadata(self, metadata: Mapping[str, str]) -> Checkpoint:
        return replace(self, opened=replace(self.opened, metadata=metadata))

    def then(self, step: Step[Any]) -> Checkpoint:
        """Return a new checkpoint with ``step`` added."""
        # Whether a diffusers model is renamed depends on the destination, so it is matched later.
        if not library_of(self.opened.weights):
            step.matched(self.opened)
        return replace(self, steps=(*self.steps, step), measured=None, is_kept=False)

    def plan(self, comfyui: ComfyUI | None = None, progress: Progress | None = None) -> Plan:
        """Apply the steps for one file, of the kind that the formats need.

        ``progress`` is called only while a size budget reads its sample of the weights.
        """
        settled, destination = self.for_one_file(comfyui or ComfyUI())
        return settled.plan_for(destination, progress)

    def plan_for(self, destination: Destination, progress: Progress | None = None) -> Plan:
        """Apply the steps of a settled checkpoint."""
        return self._applied(destination, progress)[0]

    def plan_and_profile(
        self, destination: Destination, progress: Progress | None = None
    ) -> tuple[Plan, LoaderProfile]:
        """The plan that is to be laid out, and the profile that it was made with."""
        plan, profile = self._applied(destination, progress)
        if destination.is_gguf:  # ComfyUI-GGUF renames nothing, whatever the steps were.
            plan = destination.renamed(plan)
        return plan, destination.profile(plan, profile)

    def _applied(
        self, destination: Destination, progress: Progress | None
    ) -> tuple[Plan, LoaderProfile | None]:
        plan, profile = self.opened, None
        for step in self.steps:
            plan = step.renamed(step.with_goal(plan), destination)
            if step.chooses_formats:
                profile = destination.profile(plan, profile)
            limits = profile if profile and step.chooses_formats else for_any(plan.weights)
            plan = step.apply(plan, StepContext(destination, limits, progress))
        # Another destination may give other formats, and the measurement is not of those.
        if self.measured and _choices_in(self.measured[0]) == _choices_in(plan):
            plan = replace(plan, output_error=self.measured[1])
        return plan, profile


def _choices_in(plan: Plan) -> object:
    return [(name, weight.format, weight.inputs) for name, weight in plan.weights.items()]
