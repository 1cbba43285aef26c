"""The quantize step: choosing each layer's format by rule, preset, recipe or example file."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

from ..base.errors import Message, WeightpressError
from ..base.patterns import matching, nearest
from ..base.sizes import parse_size
from ..calibration.mark import with_mark
from ..calibration.statistics import Calibration, LayerStatistics, load_calibration
from ..calibration.timesteps import TimestepInput
from ..checkpoint import Checkpoint, Step, StepContext
from ..formats import FORMATS, is_gguf
from ..formats.mixes import MIXES, base_format
from ..hardware.gpu_names import as_gpu
from ..hardware.gpus import Gpu, installed_gpu, is_fast_on
from ..loaders.profile import LoaderProfile
from ..loaders.rule import bundled_encoder_layers, model_rule, tables
from ..output.destination import Destination
from ..weights.plan import Plan, RequestedFormat
from .budget import Budget, BudgetInput
from .calibration import fp8_matmul_notes, match_calibration, with_statistics
from .choices import Choice, EncodeSettings, apply_choices
from .exact_inputs import ExactInputs
from .like import LikeMatch, choices_like, match_example, open_example
from .modulation import may_be_narrow, narrowed, timestep_inputs, timestep_notes, with_timesteps
from .options import QuantizeOptions
from .protection import Protection
from .prune_modulation import pruned, pruned_tensors, without_pruned_layers
from .recipes import KEEP, Recipe, read_recipe
from .select_layers import choices_by_preset, eight_bit_format, in_format
from .sensitivity import Sensitivities

MOST_GROWTH = 1.02
"""A quantized file counts as enlarged if it becomes more than this many times as large."""
_PRUNED = Choice(None, "pruned modulation stays as it is", as_stored=True)


class _Matches(NamedTuple):
    """The tensors that each of the user's inputs refers to."""

    kept: Mapping[str, str]
    """For each tensor, the first keep pattern that matches it."""
    recipe: Mapping[str, Sequence[str]]
    like: LikeMatch | None
    statistics: Mapping[str, LayerStatistics]
    sensitivities: Sensitivities
    timesteps: Mapping[str, TimestepInput]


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

    @property
    def for_loras(self) -> bool:
        return self._options.for_loras

    def in_format(self, format: str) -> Quantize:
        """The same step with this format and no budget. Its files are not read again."""
        return self._changed(format=format, size=None, bits=None)

    def mixed(self, formats: Sequence[str], size: int) -> Quantize:
        """The same step with a budget among these formats, which come narrowest first.

        With no calibration, it goes by typical errors, so that its size is known from the header.
        """
        step = self._changed(format=None, size=size, bits=None).for_container(is_gguf(formats[0]))
        assert step._budget
        is_sampled = self._calibration is not None
        step._budget = replace(step._budget, among=tuple(formats), is_sampled=is_sampled)
        return step

    def calibrated(self, calibration: Calibration) -> Quantize:
        """The same step with these statistics."""
        step, budget = self._changed(calibration=calibration), self._budget
        return (
            step.mixed(budget.among, budget.size)
            if budget and budget.among and budget.size
            else step
        )

    def for_container(self, gguf: bool) -> Quantize:
        """The same step, for a GGUF file or for a safetensors file."""
        step = copy(self)
        assert self.goal
        step.goal = self.goal._replace(gguf=gguf)
        return step

    def share_matches(self, other: Quantize, plan: Plan) -> None:
        """Take the matches of the step that this was made from, which may have read weights."""
        if not self._like:  # Only an example's match depends on the format.
            other.matched(plan)
            self._matched = other._matched

    def _changed(self, **changes: Any) -> Quantize:
        recipe = self._recipe if self._options.recipe else None
        opened: dict[str, Any] = {
            "calibration": self._calibration,
            "keep": self._keep,
            "like": self._like,
        }
        return Quantize(replace(self._options, **(opened | changes), recipe=recipe))

    def renamed(self, plan: Plan, destination: Destination) -> Plan:
        plan.check_scales()
        renamed = destination.renamed(plan)
        return pruned(renamed) if self._options.prune_modulation else renamed

    def _needs_gguf(self) -> bool | None:
        """Whether the formats that were asked for are GGUF's, or None if none was named."""
        named = [self._options.format, self._recipe.format, *self._recipe.layers.values()]
        if format := next((name for name in named if name and name != KEEP), None):
            return is_gguf(format)
        return self._like.is_gguf if self._like else None

    def match(self, plan: Plan) -> _Matches:
        options = self._options
        plan = pruned(plan) if options.prune_modulation else plan
        kept = _kept(plan, self._keep)
        recipe = self._recipe.match(plan)
        like = None
        if self._like:
            override = options.format and base_format(options.format)
            like = match_example(plan, self._like.plan(), override, options.like_input_scales)
        statistics = {}
        if calibration := self._calibration:
            if pruned_tensors(plan.weights):
                calibration = without_pruned_layers(calibration)
            statistics = match_calibration(plan, calibration, options.backend)
        sensitivities = Sensitivities(statistics, options.backend)
        return _Matches(kept, recipe, like, statistics, sensitivities, timestep_inputs(plan))

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        context = context._replace(progress=self._options.progress or context.progress)
        matches = self.matched(plan)
        selection = self._select_layers(plan, matches, context)
        plan, selection = self._attach_calibration(plan, selection, matches, context.profile)
        result = self._assign_formats(plan, selection, matches, context)
        notes = [*_growth_notes(plan, result), *self._closing_notes(result, matches, context)]
        return result.with_notes(notes)

    def _select_layers(self, plan: Plan, matches: _Matches, context: StepContext) -> _Selection:
        """The format that each tensor should get, before the loader's limits and any budget."""
        profile, usual = context.profile, context.destination.convention.usual_format
        format = self._options.format or self._recipe.format or usual
        choices, notes = self._choose_layers(plan, matches, profile, format)
        extra, extra_notes = self._extra_layers(profile, usual if format == KEEP else format)
        choices |= {name: choice for name, choice in extra.items() if not choices[name].format}
        choices |= dict.fromkeys(pruned_tensors(plan.weights), _PRUNED)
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
        calibrated, idle_notes = with_statistics(recorded, matches.statistics, selection.pinned)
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

        if effort != "fast":
            takes_exact_inputs = context.destination.convention.takes_exact_inputs
            choices = with_timesteps(choices, matches.timesteps, takes_exact_inputs)
        free = [name for name in choices if choices[name].format and name not in selection.pinned]
        narrow = self._narrow_modulation(choices, encoding, context.destination)
        request = BudgetInput(plan, choices, free, encoding, context, self._gpu, narrow)
        if self._budget:
            return self._budget.fit(request, finish)
        choices, notes = self._refined(request, matches.sensitivities)
        return finish(apply_choices(plan, choices, encoding, context)).with_notes(notes)

    def _narrow_modulation(
        self, choices: Mapping[str, Choice], encoding: EncodeSettings, destination: Destination
    ) -> Collection[str]:
        """The modulation layers that may have fewer than 8 bits."""
        # ComfyUI-GGUF adds a LoRA without rounding again, so no calibration is lost there.
        is_safe = destination.convention.takes_exact_inputs and not self._options.for_loras
        if encoding.effort == "fast" or not (is_safe or destination.is_gguf):
            return ()
        return may_be_narrow(choices, trusts_recording=not self._options.recipe)

    def _refined(
        self, request: BudgetInput, sensitivities: Sensitivities
    ) -> tuple[Mapping[str, Choice], list[Message]]:
        """The choices for a named format, with fewer or more bits where the inputs call for it."""
        options, choices = self._options, dict(request.choices)
        if self._like:
            return choices, []
        format = base_format(options.format or self._recipe.format or KEEP)
        if format != KEEP and FORMATS[format].packed and not options.preset:
            choices |= narrowed(request, format, sensitivities)
        if options.recipe or not self._calibration:
            return choices, []
        protection = Protection(sensitivities, all_exact=options.exact_inputs == 1)
        protected, notes = protection.apply(request._replace(choices=choices))
        return choices | protected, notes

    def _closing_notes(self, plan: Plan, matches: _Matches, context: StepContext) -> list[Message]:
        options, family = self._options, context.profile.family
        is_encoder = bool(family and family.text_encoder)
        notes = [*_missing_format_notes(plan), *_gpu_notes(plan, self._gpu, is_encoder)]
        notes += timestep_notes(plan, not context.destination.is_gguf)
        is_for_comfyui = context.destination.convention.for_comfyui
        if is_for_comfyui and not (options.exact_inputs or options.fp8_matmul):
            notes += fp8_matmul_notes(plan, matches.statistics)
        is_default = not (options.format or options.recipe or self._like or self._budget)
        if is_default and plan.target == "comfy":
            notes += _better_than_fp8(context, self._gpu or installed_gpu())
        if context.profile.loader == "stock":
            notes += _lora_notes(plan, context.profile)
        return notes

    def _choose_layers(
        self, plan: Plan, matches: _Matches, profile: LoaderProfile, format: str
    ) -> tuple[dict[str, Choice], list[Message]]:
        if matches.like:
            assert self._like
            choices, notes = choices_like(plan, matches.like, profile)
            cause = f"The layers follow {self._like.opened.container.path.name}."
            return _mixed(choices, format), [Message(cause, is_note=True), *notes]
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


def _gpu_notes(plan: Plan, gpu: Gpu | None, is_encoder: bool) -> list[Message]:
    if gpu is None or (is_encoder and gpu.encodes_on_cpu):
        return []
    if failing := sorted({format.id for format in plan.formats} & gpu.failing):
        return [Message(f"{', '.join(failing)} fails on {gpu.short_name}.", gpu.caveat)]
    stock = (format for format in plan.formats if format.declaration and not is_encoder)
    slow = sorted({format.name for format in stock if not is_fast_on(format, gpu)})
    cause = f"{gpu.name} does not run {', '.join(slow)} natively."
    return [Message(cause, gpu.caveat or "It saves memory there, but not time.")] if slow else []


def _better_than_fp8(context: StepContext, gpu: Gpu | None) -> list[Message]:
    """A note for a user who named no format, if the GPU has a better one than the default."""
    best = FORMATS["int8-convrot"]
    if gpu is None or not context.destination.convention.holds(best):
        return []
    if is_fast_on(best, gpu) and best.id in context.profile.formats:
        cause = f"On {gpu.short_name}, {best.id} is native and has less error than fp8."
    elif not gpu.native:
        cause = f"No format is native on {gpu.short_name}, and q8_0 has less error than fp8."
    else:
        return []
    return [Message(cause, "For the best choice, set {recommended}.", is_note=True)]


def _growth_notes(before: Plan, after: Plan) -> list[Message]:
    """A warning if a quantized model grows, since more bits do not restore what it has lost."""
    if not any(format.quantized for format in before.formats):
        return []
    old, new = (sum(weight.nbytes for weight in plan.weights.values()) for plan in (before, after))
    if new <= MOST_GROWTH * old:
        return []
    cause = (
        f"The source is quantized already, and this makes it {new / old - 1:.0%} larger. "
        "More bits do not restore the quality that it has lost."
    )
    remedy = "If it runs as it is, keep it. Otherwise start from the 16-bit model."
    return [Message(cause, remedy, is_urgent=True)]


def _lora_notes(plan: Plan, profile: LoaderProfile) -> list[Message]:
    is_encoder = profile.family and profile.family.text_encoder
    if is_encoder or not any(format.quantized and format.packed for format in plan.formats):
        return []
    cause = (
        "Load LoRA rounds each layer again. Below 8 bits that raises the error by 40% or more, and "
        "undoes most of a calibration."
    )
    return [Message(cause, "Bake your LoRAs in before quantizing, with {lora}.", is_note=True)]
