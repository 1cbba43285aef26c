"""Running a workflow over varied prompts, to record each model that will be converted."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..base import limits
from ..base.errors import Message, PathLike, WeightpressError
from ..base.text import counted, some
from ..calibration.statistics import ENOUGH_RUNS
from ..workflows.documents import graph_of
from ..workflows.graph import Document, Graph, Link
from ..workflows.loaders import LORAS
from ..workflows.sampling import needed_for, positive_encoders, rerouted, samplers_of, varied
from ..workflows.uses import Use, loras_on, uses_in
from .models import Model
from .planning import FitPlan
from .steps import Phase, PromptFailed, Request, step_node, store_key, unfinished_path

MOST_STEPS = 8
"""A recorded sampler skips steps evenly until it has so many. It still meets all noise levels."""
PROMPTS = (
    "A close portrait photograph of an old fisherman with a grey beard, in soft window light",
    "A busy night market in the rain, with neon signs, steam from food stalls and a crowd walking",
    "An anime girl with red hair runs through a field of sunflowers, flat colours, clean lines",
    'A poster with the words "FRESH BREAD" in bold white letters above a basket of loaves',
    "An oil painting of snowy mountains and a lake at dawn, with thick brush strokes",
    "A small metal robot pours tea for a tabby cat in a bright kitchen, 3D render, wide shot",
)


class _Tap(NamedTuple):
    """Where one model is recorded."""

    output: Link
    consumers: Sequence[str] | None
    """The nodes that get the recording model, or None for all."""
    last_sampler: Link


def prompts_in(text: str, file: PathLike | None = None) -> Sequence[str]:
    """The user's prompts, one to a line."""
    prompts = list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
    limits.check(len(prompts), limits.PROMPTS, "prompts", file)
    if len(prompts) < ENOUGH_RUNS:
        cause = f"Calibrating needs {ENOUGH_RUNS} different prompts, and there are {len(prompts)}."
        raise WeightpressError(cause, "Give one to a line, or none for the built-in ones.", file)
    return prompts


class Calibrating:
    def __init__(self, plan: FitPlan, prompt: Document, texts: Sequence[str], store: Path) -> None:
        """This gives each model that can be recorded the path of its statistics."""
        self._prompt, self._texts = prompt, texts
        self._taps: dict[Model, _Tap] = {}
        graph = graph_of(prompt)
        if not positive_encoders(graph):
            cause = (
                "No text of this workflow can be varied, so it is calibrated on other seeds only."
            )
            plan.notes.append(Message(cause, is_note=True))
        uses = {use.key: use for use in uses_in(graph)}
        for model in plan.converted:
            use = uses.get(model.use.key)
            if model.can_be_calibrated and use and (tap := _tap(model, use, plan, graph)):
                self._taps[model] = tap
                key = _key(model, use, plan, graph, texts)
                model.calibration = store / f"{key}.safetensors"
            elif model.can_be_calibrated:
                cause = (
                    "It is not calibrated, because no sampler runs it as the main model or encoder."
                )
                model.notes.append(Message(cause, is_note=True))

    @property
    def runs_left(self) -> int:
        return len(self._texts) - min(map(self._runs_done, self._taps), default=len(self._texts))

    def _runs_done(self, model: Model) -> int:
        path, total = model.calibration, len(self._texts)
        if path is None or path.is_file():
            return total
        return max((n for n in range(total) if unfinished_path(path, n).is_file()), default=0)

    def run(self) -> Phase[None]:
        total, seconds = len(self._texts), None
        for index in range(total):
            if not (models := [m for m in self._taps if self._runs_done(m) == index]):
                continue
            label = f"Calibrating on prompt {index + 1} of {total}"
            if seconds is not None:
                label += f", about {duration(seconds * (total - index))} to go"
            started = time.monotonic()
            try:
                answers = yield Request(label, self._prompt_for(index, models))
            except PromptFailed as failure:
                names = some(model.use.name for model in models)
                cause = f"The workflow failed while {names} was calibrated: {failure}"
                remedy = (
                    "Make it run as it is, or leave {calibrate} out. Finished prompts are kept."
                )
                raise WeightpressError(cause, remedy) from None
            seconds = time.monotonic() - started
            for number, model in enumerate(models):
                if not answers[f"weightpress_keep_{number}"]["recorded"]:
                    model.calibration = None
                    model.notes.append(Message("It never ran, so it is not calibrated."))

    def _prompt_for(self, index: int, models: Sequence[Model]) -> Document:
        prompt, ends = varied(self._prompt, self._texts[index], seed=index + 1), {}
        for number, model in enumerate(models):
            assert model.calibration
            tap, recording = self._taps[model], Link(f"weightpress_record_{number}", 0)
            task = {"key": model.calibration.stem, "run": index, "runs": len(self._texts)}
            rerouted(prompt, tap.output, recording, tap.consumers)
            prompt[recording.node] = step_node("record", {"value": tap.output}, **task)
            wires = {"value": recording, "after": tap.last_sampler}
            ends[f"weightpress_keep_{number}"] = step_node("keep", wires, **task)
        return needed_for(prompt, ends)


def duration(seconds: float) -> str:
    if seconds < 90:
        return counted(max(1, round(seconds)), "second")
    return (
        counted(round(seconds / 60), "minute") if seconds < 5400 else f"{seconds / 3600:.1f} hours"
    )


def _tap(model: Model, use: Use, plan: FitPlan, graph: Graph) -> _Tap | None:
    for sampler in reversed(samplers_of(graph)):
        running = {node.id for node in graph.upstream([sampler])}
        for output in (link for link in use.outputs if link.node in running):
            last = Link(sampler.id, 0)
            if model.use.role == "model":
                return _Tap(output, None, last)
            # Of the encoders that one loader opens, only the largest can be recorded.
            loader = next(node for node, _ in model.use.inputs if node.id == output.node)
            beside = (
                m for m in plan.models if m.use.role == "clip" and loader in dict(m.use.inputs)
            )
            if max(beside, key=lambda other: other.bytes_before or 0) is not model:
                continue
            for encoder in positive_encoders(graph):
                clip = encoder.links["clip"]
                is_its = graph.nodes[output.node] in graph.upstream([graph.nodes[clip.node]])
                if encoder.id in running and is_its:
                    return _Tap(clip, [encoder.id], last)
    return None


def _key(model: Model, use: Use, plan: FitPlan, graph: Graph, texts: Sequence[str]) -> str:
    """It leaves out the rest of the workflow, so that others with the same model share it."""
    assert model.path
    loras = loras_on(use, graph).common if use.role == "model" else []
    files = (plan.setting.folders.find(LORAS, lora.name) for lora in loras if lora.name)
    strengths = [lora.strength and float(lora.strength) for lora in loras]
    return store_key([list(texts), strengths], [model.path, *filter(None, files)])
