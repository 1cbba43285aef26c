"""The quantize step: choosing each layer's format by rule, preset, recipe or example file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..base.errors import Message, WeightpressError
from ..base.patterns import matching, nearest
from ..base.sizes import parse_size
from ..calibration.mark import with_mark
from ..calibration.statistics import Calibration, LayerStatistics, load_calibration
from ..checkpoint import Checkpoint, Step
from ..comfyui.families import family_of
from ..comfyui.gpus import Gpu, installed_gpu, named_gpu, runs_natively
from ..comfyui.loader import Loader
from ..comfyui.rule import bundled_encoder_layers, model_rule, tables
from ..formats import is_gguf
from ..formats.mixes import MIXES, base_format
from ..model.plan import Goal, Plan
from ..model.workers import Progress
from ..output.destination import Destination
from .budget import Budget, Request
from .calibrated import fp8_matmul_notes, match_calibration, with_statistics
from .choices import Choice, Encoding, apply_choices
from .exact_inputs import ExactInputs
from .layer_formats import eight_bit_format, in_format
from .like import LikeMatch, choices_like, match_example, open_example
from .options import QuantizeOptions
from .presets import choices_by_preset
from .recipes import KEEP, Recipe, read_recipe
from .recommendation import better_than_fp8


class _Matches(NamedTuple):
    """The tensors that each of the user's inputs refers to."""

    kept: Mapping[str, str]
    """For each tensor, the first keep pattern that matches it."""
    recipe: Mapping[str, Sequence[str]]
    like: LikeMatch | None
    statistics: Mapping[str, LayerStatistics]


class Quantize(Step[_Matches]):
    def __init__(self, options: QuantizeOptions) -> None:
        self._options = options
        self.target = options.target
        recipe, like, calibration = options.recipe, options.like, options.calibration
        if not isinstance(recipe, Recipe):
            recipe = read_recipe(recipe) if recipe else Recipe()
        if not (like is None or isinstance(like, Checkpoint)):
            like = open_example(like)
        if not (calibration is None or isinstance(calibration, Calibration)):
            calibration = load_calibration(calibration)
        self._recipe = recipe
        self._like = like
        self._calibration = calibration
        self._keep = [options.keep] if isinstance(options.keep, str) else list(options.keep)
        self._gpu = named_gpu(options.gpu) if isinstance(options.gpu, str) else options.gpu
        size = None if options.size is None else parse_size(options.size)
        has_budget = size is not None or options.bits is not None
        narrowest = options.format and base_format(options.format)
        self._budget = (
            Budget(size, options.bits, narrowest, options.backend, options.exact_inputs == 1)
            if has_budget
            else None
        )
        self.goal = Goal(options.format, has_budget, size, self._needs_gguf())
        reads = []
        if recipe.path:
            reads.append(recipe.path)
        if calibration and calibration.file:
            reads.append(calibration.file)
        if like:
            reads.extend(like.reads)
        self.reads = tuple(reads)

    def changed(self, **changes: Any) -> Quantize:
        """The same step with other options. The files that it has opened are not read again."""
        opened = replace(self._options, calibration=self._calibration, keep=self._keep)
        return Quantize(replace(opened, **changes))

    def _needs_gguf(self) -> bool | None:
        """Whether the formats that were asked for are GGUF's, or None if none was named."""
        named = [self._options.format, self._recipe.format, *self._recipe.layers.values()]
        if format := next((name for name in named if name and name != KEEP), None):
            return is_gguf(format)
        return self._like.is_gguf if self._like else None

    def match(self, plan: Plan) -> _Matches:
        options = self._options
        kept = _kept(plan, self._keep)
        recipe = self._recipe.match(plan)
        like = None
        if self._like:
            override = options.format and base_format(options.format)
            like = match_example(plan, self._like.plan(), override, options.like_input_scales)
        statistics = {}
        if self._calibration:
            statistics = match_calibration(plan, self._calibration, options.backend)
        return _Matches(kept, recipe, like, statistics)

    def apply(self, plan: Plan, destination: Destination, progress: Progress | None) -> Plan:
        options = self._options
        plan.check_scales()
        plan = destination.loader.renamed(plan)
        destination = destination.for_model(plan)
        loader = destination.loader
        matches = self.matched(plan)
        usual = destination.convention.usual_format
        format = options.format or self._recipe.format or usual
        choices, notes = self._choose_layers(plan, matches, loader, format)
        extra, extra_notes = self._extra_layers(loader, usual if format == KEEP else format)
        choices |= {name: choice for name, choice in extra.items() if not choices[name].format}
        notes += extra_notes
        pinned, recipe_notes = self._recipe.choices(plan, matches.recipe, loader)
        choices |= pinned
        for name, pattern in matches.kept.items():
            if choices[name].format:
                choices[name] = Choice(None, f"matches '{pattern}'")
        if self._calibration:
            # A calibration records only the linear layers of the main model.
            recorded = {
                name: choice
                for name, choice in choices.items()
                if name not in extra and loader.role(name) != "experts"
            }
            calibrated, idle_notes = with_statistics(recorded, matches.statistics)
            choices |= calibrated
            notes += [*self._calibration.warnings, *idle_notes]
            marked = with_mark(plan.metadata, self._calibration.runs, self._calibration.prompts)
            plan = replace(plan, metadata=marked)
        else:  # An earlier step may have been calibrated.
            plan = replace(plan, metadata=with_mark(plan.metadata, 0, ()))
        plan = plan.with_notes([*recipe_notes, *notes])
        effort = options.effort or self._recipe.effort or "auto"
        encoding = Encoding(effort, options.fp8_matmul, options.base_dtype)
        destination = replace(destination, gpu=self._gpu or destination.gpu)
        progress = options.progress or progress

        def finish(chosen: Plan) -> Plan:
            if not options.exact_inputs:
                return chosen
            exact = ExactInputs(options.exact_inputs, matches.statistics, options.backend)
            return exact.apply(chosen, destination, progress)

        if self._budget:
            free = [
                name for name, choice in choices.items() if choice.format and name not in pinned
            ]
            request = Request(plan, choices, free, encoding, destination)
            plan = self._budget.fit(request, progress, finish)
        else:
            plan = finish(apply_choices(plan, choices, encoding, destination))
        notes = [*_missing_format_notes(plan), *_gpu_notes(plan, destination.gpu)]
        if not (options.exact_inputs or options.fp8_matmul) and destination.convention.for_comfyui:
            notes += fp8_matmul_notes(plan, matches.statistics)
        is_default = not (options.format or options.recipe or self._like or self._budget)
        if is_default and plan.target == "comfy":
            notes += better_than_fp8(plan, destination, self._gpu or installed_gpu())
        return plan.with_notes(notes)

    def _choose_layers(
        self, plan: Plan, matches: _Matches, loader: Loader, format: str
    ) -> tuple[dict[str, Choice], list[Message]]:
        if matches.like:
            choices, notes = choices_like(plan, matches.like, loader)
            return _mixed(choices, format), notes
        if self._options.preset:
            choices = choices_by_preset(plan.weights, self._options.preset, format, loader)
            return _mixed(choices, format), []
        if format == KEEP:
            return dict.fromkeys(plan.weights, Choice(None, "not in the recipe")), []
        family = family_of(plan.weights)
        reasons = model_rule(loader, family, format)
        choices = {name: Choice(None, why) for name, why in reasons.items() if why}
        choices |= in_format([name for name, why in reasons.items() if not why], format)
        unknown = "The architecture is unknown, so it got the rule for any model."
        return choices, [] if family else [Message(unknown, advice=True)]

    def _extra_layers(self, loader: Loader, format: str) -> tuple[dict[str, Choice], list[Message]]:
        """The choices for the tables and the bundled text encoder, if they were asked for."""
        options = self._options
        with_encoder = options.tables or options.bundled_encoder
        choices = in_format(bundled_encoder_layers(loader), format) if with_encoder else {}
        notes = []
        if options.bundled_encoder and not choices:
            cause = "The file has no bundled text encoder that ComfyUI loads quantized."
            notes.append(Message(cause, "Leave {bundled_encoder} off."))
        names = []
        if options.tables:
            names = tables(loader, in_bundled_encoder=True)
            if not names and not choices:
                notes.append(Message("The model has no table that can be quantized.", advice=True))
        elif options.size is not None and not (options.preset or self._recipe.format == KEEP):
            names = list(filter(loader.is_known_to_scale, tables(loader, with_encoder)))
        return choices | dict.fromkeys(names, Choice(eight_bit_format(format))), notes


def _mixed(choices: dict[str, Choice], format: str) -> dict[str, Choice]:
    """If ``format`` is a mix, apply it to the layers that these choices quantize."""
    if format not in MIXES:
        return choices
    return choices | in_format([name for name, choice in choices.items() if choice.format], format)


def _kept(plan: Plan, patterns: Sequence[str]) -> dict[str, str]:
    path = plan.container.path
    kept: dict[str, str] = {}
    matches = matching(patterns, plan.weights, plan.old_names, path)
    for pattern, names in zip(patterns, matches, strict=True):
        if not names:
            offer = nearest(pattern, plan.weights)
            cause = f"the keep pattern '{pattern}' matches no tensor. {offer}"
            raise WeightpressError(cause, "Correct it in {keep}.", path)
        for name in names:
            kept.setdefault(name, pattern)
    return kept


def _missing_format_notes(plan: Plan) -> list[Message]:
    """A warning if no layer ended up in the format that the user asked for."""
    if plan.goal is None or plan.goal.has_budget:
        return []
    asked = plan.goal.format
    if not asked or any(weight.format.id == base_format(asked) for weight in plan.weights.values()):
        return []
    cause = f"No layer is {asked}: each has another format from the recipe, or cannot take it."
    return [Message(cause)]


def _gpu_notes(plan: Plan, gpu: Gpu | None) -> list[Message]:
    if gpu is None:
        return []
    slow = sorted({format.name for format in plan.formats if not runs_natively(format, gpu)})
    cause = f"{gpu.name} does not run {', '.join(slow)} natively."
    return [Message(cause, gpu.caveat or "It saves memory there, but not time.")] if slow else []
