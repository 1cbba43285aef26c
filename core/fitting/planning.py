"""Deciding what becomes of each file of a workflow. This reads headers, and writes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..base.errors import Message, WeightpressError, explained
from ..base.sizes import format_size
from ..base.text import some
from ..checkpoint import Checkpoint
from ..containers.base import Container
from ..hardware.machine import Machine
from ..job import prepare
from ..loaders.comfyui import ComfyUI
from ..opening import load
from ..planning.options import QuantizeOptions
from ..planning.quantize import MOST_GROWTH
from ..planning.recommend import GGUF_LADDER, STOCK_LADDER, Recommendation, recommend, recommend_one
from ..planning.request import variants_of, with_recommendation
from ..planning.variants import Variants
from ..saving.options import SaveOptions
from ..workflows.documents import Workflow, graph_of
from ..workflows.folders import ModelFolders
from ..workflows.graph import Node
from ..workflows.loaders import LOADERS, LORAS
from ..workflows.switching import Replacement, switched
from ..workflows.uses import Loras, Use, carriers_of, loras_on, uses_in
from .baking import Baking, baked
from .models import Model

KEEP = "keep"
_OFFERED = (*STOCK_LADDER, "fp8", "nvfp4", *GGUF_LADDER)
_SIZE_STEP = 10_000_000
_COSTLY_ERROR = 0.04
"""Above this typical error, Load LoRA's second rounding costs enough to propose baking."""


class Choice(NamedTuple):
    """What the user has decided for one file. None leaves it to the plan."""

    format: str | None = None
    bakes: bool | None = None


@dataclass(frozen=True)
class Setting:
    """The PC and the ComfyUI that a workflow is fitted to, and the user's wishes."""

    folders: ModelFolders
    machine: Machine
    comfyui_for: Callable[[Container], ComfyUI]
    size: int | None = None
    bakes: bool = False
    calibrates: bool = False
    choices: Mapping[str, Choice] = field(default_factory=dict)
    """By ``kind/name``."""


@dataclass
class FitPlan:
    workflow: Workflow
    setting: Setting
    models: Sequence[Model]
    notes: list[Message]
    smaller_bytes: int | None = None
    """The size of a smaller set of files, if the best ones exceed main memory together."""

    @property
    def converted(self) -> list[Model]:
        return [model for model in self.models if model.job]


@dataclass(eq=False)
class _Candidate:
    """A diffusion model or a text encoder that could be converted."""

    model: Model
    variants: Variants
    loras: Loras
    baking: Baking
    choice: Choice


def label_of(use: Use) -> str:
    return f"{use.kind}/{use.key[1]}"


def plan_fit(workflow: Workflow, setting: Setting) -> FitPlan:
    return _Planner(workflow, setting).plan()


class _Planner:
    def __init__(self, workflow: Workflow, setting: Setting) -> None:
        self._workflow, self._setting = workflow, setting
        self._graph = graph_of(workflow.document, workflow.path)

    def plan(self) -> FitPlan:
        uses = sorted(uses_in(self._graph), key=lambda use: ("model", "clip", None).index(use.role))
        models = [self._listed(use) for use in uses]
        candidates = [found for model in models if (found := self._candidate(model))]
        _drop_baked_loras(models, candidates)
        for candidate in candidates:
            if candidate.choice.format:
                self._adopt(candidate, _as_chosen(candidate), models)
        free = {one.variants: one for one in candidates if not one.choice.format}
        fixed = [m for m in models if m not in {candidate.model for candidate in free.values()}]
        others = sum(model.bytes_after or 0 for model in fixed)
        setting = self._setting
        # A calibration gives a few more bytes to the layers that matter most.
        size = setting.size and int(setting.size / (MOST_GROWTH if setting.calibrates else 1))
        advice = recommend(self._stages(list(free.values())), setting.machine, size, others)
        for recommendation in advice.best:
            self._adopt(free[recommendation.model], recommendation, models)
        for candidate in candidates:
            self._add_advice(candidate)
        _drop_baked_loras(models, candidates)
        if setting.size and (total := sum(m.bytes_after or 0 for m in models)) > setting.size:
            cause = f"The workflow's models cannot be made smaller than {format_size(total)}."
            raise WeightpressError(cause, "Give a larger size.")
        notes = [Message(advice.note, is_note=True)] if advice.note else []
        notes += dict.fromkeys(note for one in advice.best for note in one.warnings)
        plan = FitPlan(self._workflow, setting, models, notes)
        if advice.smaller:
            smaller = others + sum(one.variant.bytes for one in advice.smaller)
            # Rounding must neither make it exceed main memory, nor ask for less than can be had.
            rounded = math.floor if smaller <= setting.machine.ram_room else math.ceil
            plan.smaller_bytes = rounded(smaller / _SIZE_STEP) * _SIZE_STEP
        return plan

    def _listed(self, use: Use) -> Model:
        if use.kind is None:
            nodes = some(dict.fromkeys(node.type for node, _ in use.inputs))
            return Model(use, None, f"It is left alone, because weightpress does not know {nodes}.")
        if (path := self._setting.folders.find(use.kind, use.name)) is None:
            return Model(use, None, f"It is not in the model folder {use.kind}.")
        with explained("read", path):
            size = path.stat().st_size
        return Model(use, path, "Only diffusion models and text encoders are converted.", size)

    def _candidate(self, model: Model) -> _Candidate | None:
        use, setting = model.use, self._setting
        if not (model.path and use.role):
            return None
        if not any(map(self._graph.consumers, use.outputs)):
            model.reason = "No node uses it."
            return None
        choice = setting.choices.get(label_of(use), Choice())
        loras = loras_on(use, self._graph) if use.role == "model" else Loras([], [], 0, 0)
        try:
            kinds = [gguf for gguf in (False, True) if self._can_load(use, gguf)]
            if not kinds:
                raise WeightpressError("the widget that names it feeds other nodes too.")
            source = load(model.path)
            baking = self._baking(use, source, loras, kinds[0])
            model.bakeable = baking.names
            wants_baking = setting.bakes if choice.bakes is None else choice.bakes
            if not wants_baking or choice.format == KEEP:
                baking = Baking(source, obstacle=None if baking.names else baking.obstacle)
            elif not loras.common and loras.possible:
                baking = Baking(
                    source, obstacle="Its LoRAs are off, or are not its own in every use."
                )
            options = QuantizeOptions(for_loras=loras.possible > len(baking.names))
            comfyui = setting.comfyui_for(source.opened.container)
            variants = variants_of(baking.checkpoint, options, setting.machine, comfyui, kinds)
            if not choice.format:
                recommend_one(variants, setting.machine)  # One model's error must not stop all.
        except WeightpressError as error:
            _leave_alone(model, error)
            return None
        model.baked = baking.names
        model.formats = [f for f in _OFFERED if variants.loads(f) and f not in variants.failing]
        return _Candidate(model, variants, loras, baking, choice)

    def _can_load(self, use: Use, is_gguf: bool, baked: int = 0) -> bool:
        """Whether the workflow can be switched to such a file, with no other change."""
        try:
            switched(self._workflow.document, {use.key: Replacement("new.sft", is_gguf, baked)})
        except WeightpressError:
            return False
        return True

    def _baking(self, use: Use, source: Checkpoint, loras: Loras, is_gguf: bool) -> Baking:
        baking = baked(source, loras.common, self._setting.folders)
        if baking.names and not self._can_load(use, is_gguf, len(baking.names)):
            return Baking(source, obstacle="Its LoRA nodes serve another model too.")
        return baking

    def _stages(self, candidates: Sequence[_Candidate]) -> list[list[Variants]]:
        """Encoders run together if one loader opens them, and models if one guider takes them."""
        stages: dict[Node, list[Variants]] = {}
        for candidate in candidates:
            use = candidate.model.use
            nodes = [node for node, _ in use.inputs]
            if use.role == "model":
                outputs = carriers_of(self._graph, use.outputs)
                users = (node for output in outputs for node, _ in self._graph.consumers(output))
                nodes = [node for node in users if "Guider" in node.type] or nodes
            for node in dict.fromkeys(nodes):
                stages.setdefault(node, []).append(candidate.variants)
        return [list(stage) for stage in dict.fromkeys(map(tuple, stages.values()))]

    def _adopt(self, candidate: _Candidate, chosen: Recommendation, all: Sequence[Model]) -> None:
        model, variant = candidate.model, chosen.variant
        model.format, model.reason = variant.label, chosen.reason
        if candidate.choice.format == KEEP:
            return
        comfyui = candidate.variants.destinations[variant.is_gguf].comfyui
        try:
            job = prepare(with_recommendation(chosen), SaveOptions(), comfyui)
        except WeightpressError as error:
            model.format, model.baked = None, ()
            _leave_alone(model, error)
            return
        warnings = (
            note for note in job.plan.notes if not (note.is_note or note in chosen.warnings)
        )
        model.notes += warnings
        if not job.keeps_source:
            if chosen.keeps and not model.baked:
                model.reason = "ComfyUI would misread it, so it is repaired. No value changes."
            model.place(job, self._setting.folders, [m.job.output.path for m in all if m.job])
        is_costly = not variant.is_gguf and (variant.typical_error or 0) > _COSTLY_ERROR
        is_fixed = 0 < len(model.bakeable) <= candidate.loras.always
        model.proposes_baking = bool(model.job and is_costly and is_fixed and not model.baked)

    def _add_advice(self, candidate: _Candidate) -> None:
        model, baking = candidate.model, candidate.baking
        asked = self._setting.bakes or candidate.choice.bakes
        if baking.obstacle and asked:
            model.notes.append(Message(baking.obstacle, "It stays a node of the workflow."))
        if len(model.baked) > candidate.loras.always:
            cause = "A switch can no longer turn off the LoRAs that are baked into it."
            model.notes.append(Message(cause, "Leave that switch as it is."))
        if model.proposes_baking and candidate.choice.bakes is None:
            cause = "Load LoRA will round it again, which adds about half as much error again."
            model.notes.append(Message(cause, "To avoid that, use {bake_loras}."))
        if model.job and not candidate.choice.format and (gain := self._gain_of_gguf(candidate)):
            model.notes.append(Message(gain, is_note=True))

    def _gain_of_gguf(self, candidate: _Candidate) -> str | None:
        """What the recommendation would be with ComfyUI-GGUF, if that is missing and better."""
        variants, machine = candidate.variants, self._setting.machine
        if True not in variants.destinations or self._setting.size:
            return None
        comfyui = variants.destinations[True].comfyui
        if not comfyui.lacks_gguf_pack:
            return None
        with_pack = replace(comfyui, lacks_gguf_pack=False)
        best = recommend_one(variants.for_comfyui(with_pack), machine).variant
        now = recommend_one(variants, machine).variant
        if not best.is_gguf:
            return None
        gains = ["less error"] if (best.typical_error or 1) < (now.typical_error or 0) else []
        gains += ["less memory"] if best.bytes < 0.95 * now.bytes else []
        gains += ["no second rounding by LoRAs"] if variants.step.for_loras else []
        offer = (
            f"With the node pack ComfyUI-GGUF it could be {best.label}, {format_size(best.bytes)}"
        )
        return f"{offer}, for {' and '.join(gains)}." if gains else None


def _as_chosen(candidate: _Candidate) -> Recommendation:
    variants, format = candidate.variants, candidate.choice.format or ""
    if format == KEEP and variants.present:
        return Recommendation(variants, variants.present, "You chose to keep it.")
    variant = variants.in_format(format) if format in candidate.model.formats else None
    if variant is None:
        path = candidate.model.path
        unknown = WeightpressError(f"it cannot be {format}.", "Choose another format.", path)
        raise variants.errors[-1] if format in candidate.model.formats else unknown
    return Recommendation(variants, variant, f"You chose {format}.")


def _drop_baked_loras(models: Sequence[Model], candidates: Sequence[_Candidate]) -> None:
    """Mark the LoRAs that no node will load any more."""
    nodes = {
        node: one.model for one in candidates for chain in one.loras.nodes
        for node in chain[: len(one.model.baked)]
    }  # fmt: skip
    for lora in (model for model in models if model.use.kind == LORAS and model.path):
        holders = [nodes.get(node) for node, _ in lora.use.inputs if node.type in LOADERS]
        lora.is_dropped = all(holders)
        names = some(dict.fromkeys(holder.use.name for holder in holders if holder))
        lora.reason = f"It is baked into {names}." if lora.is_dropped else "It stays a LoRA."


def _leave_alone(model: Model, error: WeightpressError) -> None:
    model.reason = f"It is left alone: {error.message.cause}"
    model.notes.append(error.message)
