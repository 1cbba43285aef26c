"""The quantize step: choosing each layer's format by rule, preset, recipe or example file."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..base.errors import Message, WeightpressError
from ..base.options import keywords_from
from ..base.patterns import matching, nearest
from ..base.sizes import parse_size
from ..calibration.mark import with_mark
from ..calibration.statistics import Calibration, LayerStatistics, load_calibration
from ..checkpoint import Checkpoint, Step, StepContext
from ..formats import is_gguf
from ..formats.mixes import MIXES, base_format
from ..hardware.gpus import Gpu, as_gpu, installed_gpu, runs_natively
from ..loaders.profile import LoaderProfile
from ..loaders.rule import bundled_encoder_layers, model_rule, tables
from ..lora.apply import refuse_lora
from ..output.destination import Destination
from ..output.layout import lay_out
from ..weights.plan import Plan, RequestedFormat
from .budget import Budget, BudgetInput
from .calibration import fp8_matmul_notes, match_calibration, with_statistics
from .choices import Choice, EncodeSettings, apply_choices, without_old_marks
from .exact_inputs import ExactInputs
from .like import LikeMatch, choices_like, match_example, open_example
from .options import QuantizeOptions
from .recipes import KEEP, Recipe, read_recipe
from .recommend import RECOMMENDED, Recommendation, better_than_fp8, prefers_gguf, recommend
from .select_layers import choices_by_preset, eight_bit_format, in_format


@keywords_from(QuantizeOptions)
def quantize(checkpoint: Checkpoint, format: str | None = None, **keywords: Any) -> Checkpoint:
    """Quantize the large linear layers of the model's repeated blocks, by default to FP8.

    One of ``preset``, ``like`` and ``recipe`` may choose the layers instead. ``keep`` leaves out
    the layers whose names contain a pattern. ``effort`` is ``fast``, ``best``, or ``auto``, which
    is ``best`` below 8 bits. ``base_dtype`` casts the other floating-point tensors. ``fp8_matmul``
    lets ComfyUI use FP8 matmul on layers with no input scale, which clips large inputs.
    ``target="any"`` allows models that ComfyUI would misread, and renames nothing. ``tables``
    adds the embedding tables and ``lm_head``, and ``bundled_encoder`` the text encoder of an
    all-in-one file.

    A GGUF format such as ``q4_k``, or a mix such as ``Q4_K_M``, is saved as a GGUF file.
    ``recommended`` chooses a format for ``gpu``, unless ``like`` or ``recipe`` gives the formats.

    ``calibration`` gives input scales, and the Hessians for GPTQ rounding. ``size`` or ``bits``
    sets a budget, and each layer's format is then chosen to fit it. The candidates are ``format``
    and its wider fallback or, with no ``format``, the formats that ``gpu`` runs natively. For a
    budget, ``backend`` reads a sample of every layer, and ``progress`` is called as it does.
    ``exact_inputs`` is the share of the multiply-adds whose inputs the GPU must not round.

    The formats are decided when the checkpoint is saved, because they depend on the destination.
    """
    format = format.lower() if isinstance(format, str) else format
    options = QuantizeOptions(format=format, **keywords)
    if format == RECOMMENDED and (options.like or options.recipe):
        options = replace(options, format=None)
    is_recommended = options.format == RECOMMENDED
    step: Step[Any] = (
        Recommended(options, checkpoint.opened) if is_recommended else Quantize(options)
    )
    refuse_lora(checkpoint.opened)
    return without_old_marks(checkpoint).then(step)


class _Matches(NamedTuple):
    """The tensors that each of the user's inputs refers to."""

    kept: Mapping[str, str]
    """For each tensor, the first keep pattern that matches it."""
    recipe: Mapping[str, Sequence[str]]
    like: LikeMatch | None
    statistics: Mapping[str, LayerStatistics]


class _Selection(NamedTuple):
    choices: Mapping[str, Choice]
    pinned: Collection[str]
    """The tensors whose choice comes from the recipe, so that a budget leaves them alone."""
    extra: Collection[str]
    """The embeddings and the layers of a bundled text encoder that were asked for."""
    notes: Sequence[Message]


class Quantize(Step[_Matches]):
    chooses_formats = True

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
        self._gpu = as_gpu(options.gpu)
        size = None if options.size is None else parse_size(options.size)
        has_budget = size is not None or options.bits is not None
        narrowest = options.format and base_format(options.format)
        self._budget = (
            Budget(size, options.bits, narrowest, options.backend, options.exact_inputs == 1)
            if has_budget
            else None
        )
        self.goal = RequestedFormat(options.format, has_budget, size, self._needs_gguf())
        reads = []
        if recipe.path:
            reads.append(recipe.path)
        if calibration and calibration.file:
            reads.append(calibration.file)
        if like:
            reads.extend(like.reads)
        self.reads = tuple(reads)

    def in_format(self, format: str | None, size: int | None = None) -> Quantize:
        """The same step with another format and size. Its files are not read again."""
        opened: dict[str, Any] = {
            "calibration": self._calibration,
            "keep": self._keep,
            "like": self._like,
        }
        options = replace(self._options, format=format, size=size, bits=None, **opened)
        step = Quantize(replace(options, recipe=self._options.recipe and self._recipe))
        if not self._like:  # Only an example's match depends on the format.
            step._matched = self._matched
        return step

    def renamed(self, plan: Plan, destination: Destination) -> Plan:
        plan.check_scales()
        return destination.renamed(plan)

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

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        context = context._replace(progress=self._options.progress or context.progress)
        matches = self.matched(plan)
        selection = self._select_layers(plan, matches, context)
        plan, selection = self._attach_calibration(plan, selection, matches, context.profile)
        plan = self._assign_formats(plan, selection, matches, context)
        return plan.with_notes(self._closing_notes(plan, matches, context))

    def _select_layers(self, plan: Plan, matches: _Matches, context: StepContext) -> _Selection:
        """The format that each tensor should get, before the loader's limits and any budget."""
        profile, usual = context.profile, context.destination.convention.usual_format
        format = self._options.format or self._recipe.format or usual
        choices, notes = self._choose_layers(plan, matches, profile, format)
        extra, extra_notes = self._extra_layers(profile, usual if format == KEEP else format)
        choices |= {name: choice for name, choice in extra.items() if not choices[name].format}
        pinned, recipe_notes = self._recipe.choices(plan, matches.recipe, profile)
        choices |= pinned
        for name, pattern in matches.kept.items():
            if choices[name].format:
                choices[name] = Choice(None, f"matches '{pattern}'")
        return _Selection(choices, pinned, extra, [*recipe_notes, *notes, *extra_notes])

    def _attach_calibration(
        self, plan: Plan, selection: _Selection, matches: _Matches, profile: LoaderProfile
    ) -> tuple[Plan, _Selection]:
        """Give each choice its layer's statistics, and mark the plan as calibrated or not."""
        if (calibration := self._calibration) is None:  # An earlier step may have been calibrated.
            return replace(plan, metadata=with_mark(plan.metadata, 0, ())), selection
        # A calibration records only the linear layers of the main model.
        recorded = {
            name: choice
            for name, choice in selection.choices.items()
            if name not in selection.extra and profile.roles[name] != "experts"
        }
        calibrated, idle_notes = with_statistics(recorded, matches.statistics)
        notes = [*selection.notes, *calibration.warnings, *idle_notes]
        marked = with_mark(plan.metadata, calibration.runs, calibration.prompts)
        choices = {**selection.choices, **calibrated}
        return replace(plan, metadata=marked), selection._replace(choices=choices, notes=notes)

    def _assign_formats(
        self, plan: Plan, selection: _Selection, matches: _Matches, context: StepContext
    ) -> Plan:
        options, choices = self._options, selection.choices
        plan = plan.with_notes(selection.notes)
        effort = options.effort or self._recipe.effort or "auto"
        encoding = EncodeSettings(effort, options.fp8_matmul, options.base_dtype)

        def finish(chosen: Plan) -> Plan:
            if not options.exact_inputs:
                return chosen
            exact = ExactInputs(options.exact_inputs, matches.statistics, options.backend)
            return exact.apply(chosen, context)

        if not self._budget:
            return finish(apply_choices(plan, choices, encoding, context))
        free = [name for name in choices if choices[name].format and name not in selection.pinned]
        return self._budget.fit(
            BudgetInput(plan, choices, free, encoding, context, self._gpu), finish
        )

    def _closing_notes(self, plan: Plan, matches: _Matches, context: StepContext) -> list[Message]:
        options = self._options
        notes = [*_missing_format_notes(plan), *_gpu_notes(plan, self._gpu)]
        is_for_comfyui = context.destination.convention.for_comfyui
        if is_for_comfyui and not (options.exact_inputs or options.fp8_matmul):
            notes += fp8_matmul_notes(plan, matches.statistics)
        is_default = not (options.format or options.recipe or self._like or self._budget)
        if is_default and plan.target == "comfy":
            notes += better_than_fp8(plan, context, self._gpu or installed_gpu())
        return notes

    def _choose_layers(
        self, plan: Plan, matches: _Matches, profile: LoaderProfile, format: str
    ) -> tuple[dict[str, Choice], list[Message]]:
        if matches.like:
            choices, notes = choices_like(plan, matches.like, profile)
            return _mixed(choices, format), notes
        if self._options.preset:
            choices = choices_by_preset(plan.weights, self._options.preset, format, profile)
            return _mixed(choices, format), []
        if format == KEEP:
            return dict.fromkeys(plan.weights, Choice(None, "not in the recipe")), []
        reasons = model_rule(profile, format)
        choices = {name: Choice(None, why) for name, why in reasons.items() if why}
        choices |= in_format([name for name, why in reasons.items() if not why], format)
        unknown = "The architecture is unknown, so it got the rule for any model."
        return choices, [] if profile.family else [Message(unknown, is_note=True)]

    def _extra_layers(
        self, profile: LoaderProfile, format: str
    ) -> tuple[dict[str, Choice], list[Message]]:
        """The choices for the tables and the bundled text encoder, if they were asked for."""
        options = self._options
        with_encoder = options.tables or options.bundled_encoder
        choices = in_format(bundled_encoder_layers(profile), format) if with_encoder else {}
        notes = []
        if options.bundled_encoder and not choices:
            cause = "The file has no bundled text encoder that ComfyUI loads quantized."
            notes.append(Message(cause, "Leave {bundled_encoder} off."))
        names = []
        if options.tables:
            names = tables(profile, in_bundled_encoder=True)
            if not names and not choices:
                notes.append(Message("The model has no table that can be quantized.", is_note=True))
        elif options.size is not None and not (options.preset or self._recipe.format == KEEP):
            names = list(filter(profile.is_known_to_scale, tables(profile, with_encoder)))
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


class Recommended(Step[None]):
    """The step for the format ``recommended``, which chooses a format and quantizes to it."""

    chooses_formats = True

    def __init__(self, options: QuantizeOptions, opened: Plan) -> None:
        gpu = as_gpu(options.gpu)
        self._gpu = gpu or installed_gpu()
        self._plain = Quantize(replace(options, format=None, gpu=self._gpu))
        self._steps: dict[tuple[str | None, int | None], Quantize] = {}
        assert self._plain.goal
        self.goal = self._plain.goal._replace(prefers_gguf=prefers_gguf(opened, self._gpu))
        self.target, self.reads = options.target, self._plain.reads
        self._limit, self._bits = self.goal.size, options.bits

    def match(self, plan: Plan) -> None:
        self._plain.matched(plan)

    def renamed(self, plan: Plan, destination: Destination) -> Plan:
        return self._plain.renamed(plan, destination)

    def choose(self, plan: Plan, context: StepContext) -> Recommendation:
        if self._bits:
            return Recommendation(
                None, None, f"a mix of formats with {self._bits:g} bits a weight."
            )

        def size_in(format: str) -> int:
            return size_of(self._step(format, None), plan, context)

        return recommend(plan, context, self._gpu, self._limit, size_in)

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        self._plain.matched(plan)  # The steps for the formats share this result.
        format, size, reason = self.choose(plan, context)
        step = self._plain if self._bits else self._step(format, size)
        result = step.apply(step.with_goal(plan), context)
        remedy = "" if self._gpu else "No GPU was found. For a better choice, name it in {gpu}."
        return result.with_notes([Message(f"Recommended: {reason}", remedy, is_note=True)])

    def _step(self, format: str | None, size: int | None) -> Quantize:
        """The steps are kept, because each remembers the sample of weights that it has read."""
        if (format, size) not in self._steps:
            self._steps[format, size] = self._plain.in_format(format, size)
        return self._steps[format, size]


def size_of(step: Quantize, plan: Plan, context: StepContext) -> int:
    """The bytes of the output that the step would give. ``plan`` must be renamed already."""
    planned = step.apply(step.with_goal(plan), context._replace(progress=None))
    return lay_out(planned, context.destination, context.profile).max_bytes
