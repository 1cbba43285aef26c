"""The phases of one fit, in order. The command line and the browser both drive these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ..base.errors import WeightpressError
from ..base.sizes import format_size
from ..batch import disk_needs
from ..containers.base import Container
from ..loaders.comfyui import ComfyUI
from ..saving.options import SaveOptions
from ..workflows.documents import graph_of
from ..workflows.graph import Document
from ..workflows.sampling import samplers_of, share_of_work
from ..workflows.switching import switched
from .calibrating import MOST_STEPS, Calibrating
from .models import Model
from .planning import FitPlan
from .proving import Proof, prove
from .steps import Phase, PromptFailed, Request

PROOF_RUNS = 2
_RECORDING_COST = 1.75
"""Each run repeats two of its eight steps with gradients, which takes three times as long."""


def why_not_sampled(prompt: Document | None) -> WeightpressError | None:
    """What stands in the way of calibrating and proving, if anything does."""
    if prompt is None:
        return WeightpressError(
            "Calibrating needs the workflow in the API format.",
            "In ComfyUI's menu, choose File, then Export (API). A PNG that it made works too.",
        )
    if not samplers_of(graph_of(prompt)):
        return WeightpressError("The workflow has no sampler to run.", "Leave {calibrate} out.")
    return None


def calibration_cost(prompt: Document, runs: int) -> float:
    """About how many ordinary runs of the workflow take as long as calibrating does."""
    return runs * _RECORDING_COST * share_of_work(graph_of(prompt), MOST_STEPS)


class Fitting:
    def __init__(
        self,
        plan: FitPlan,
        store: Path | None = None,
        prompts: Sequence[str] = (),
        proves: bool = False,
    ) -> None:
        """With ``prompts`` it calibrates. ``store`` keeps the statistics and the proof."""
        self.plan, self._store = plan, store
        self.proof: Proof | None = None
        self.new_workflow: Document | None = None
        """The switched workflow, once all has gone well."""
        self.proves = proves and bool(plan.converted)
        self._calibrating = None
        prompt = plan.workflow.prompt
        if (prompts or proves) and (error := why_not_sampled(prompt)):
            raise error
        if prompts and prompt and store:
            self._calibrating = Calibrating(plan, prompt, prompts, store)
            for model in (model for model in plan.converted if model.calibration):
                assert model.job
                job = model.prepared(SaveOptions(), model.job.layout.destination.comfyui)
                taken = [m.job.output.path for m in plan.converted if m.job and m is not model]
                model.place(job, plan.setting.folders, taken)

    @property
    def calibration_runs(self) -> int:
        return self._calibrating.runs_left if self._calibrating else 0

    def disks(self) -> list[tuple[Path, int, int]]:
        """For each disk that gets a new model: a folder on it, the bytes needed and those free."""
        pending = (m.job for m in self.plan.converted if m.job and not m.seems_finished)
        return disk_needs([job.output for job in pending])

    def check_room(self) -> None:
        for folder, needed, free in self.disks():
            if needed > free:
                cause = (
                    f"the new models need {format_size(needed)}, but {format_size(free)} is free."
                )
                raise WeightpressError(cause, "Free some space on that disk.", folder)

    def run(self) -> Phase[None]:
        self.check_room()
        if self._calibrating:
            yield from self._calibrating.run()
        for number, model in enumerate(models := self.plan.converted, 1):
            verb = "Checking" if model.seems_finished else "Writing"
            label = f"{verb} {model.output_name} ({number} of {len(models)})"
            try:
                yield Request(label, conversion=partial(self._write, model))
            except PromptFailed as failure:
                raise WeightpressError(str(failure)) from None
        workflow, folders = self.plan.workflow, self.plan.setting.folders
        replacements = {model.use.key: model.replacement for model in models}
        if self.proves and workflow.prompt and self._store:
            after = switched(workflow.prompt, replacements)
            self.proof = yield from prove(workflow.prompt, after, folders, self._store)
        if not (self.proof and self.proof["failure"]):
            self.new_workflow = switched(workflow.document, replacements)

    def _write(
        self, model: Model, options: SaveOptions, comfyui_for: Callable[[Container], ComfyUI]
    ) -> None:
        assert model.job
        model.write(options, comfyui_for(model.job.plan.container), self.plan.setting.folders)
