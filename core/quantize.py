"""Choosing each layer's format: by the rule, a preset, a recipe or another file's example."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from . import architectures
from .advice import with_gpu_warning
from .budget import Budget, fit_budget
from .calibration.matching import with_statistics
from .calibration.statistics import Calibration, load_calibration
from .checkpoint import Checkpoint
from .diffusers import to_comfy_names
from .families import PRESETS, family_of
from .formats import FORMATS
from .gpus import Gpu, named_gpu
from .like import choices_like, open_example
from .lora import refuse_lora
from .messages import Message, PathLike, WeightpressError, check_choice
from .patterns import OldNames, matching, nearest
from .plan import Choice, Settings, apply_choices, label_of
from .recipes import KEEP, Recipe, read_recipe
from .sizes import parse_size
from .weights import Weight
from .workers import Progress


def quantize(
    checkpoint: Checkpoint,
    format: str | None = None,
    *,
    effort: str | None = None,
    keep: str | Iterable[str] = (),
    preset: str | None = None,
    like: Checkpoint | PathLike | None = None,
    like_input_scales: bool = False,
    recipe: Recipe | PathLike | None = None,
    base_dtype: str | None = None,
    fp8_matmul: bool = False,
    target: str = "comfy",
    calibration: Calibration | PathLike | None = None,
    size: str | int | None = None,
    bits: float | None = None,
    gpu: Gpu | str | None = None,
    backend: str = "auto",
    progress: Progress | None = None,
) -> Checkpoint:
    """Quantize the large linear layers of the model's repeated blocks, by default to FP8.

    One of ``preset``, ``like`` and ``recipe`` may choose the layers instead, and ``keep`` leaves
    out those whose names contain a pattern. ``effort`` is ``fast``, ``best``, or ``auto``, which
    is ``best`` below 8 bits. ``base_dtype`` casts the other floating-point tensors.
    ``fp8_matmul`` lets ComfyUI use FP8 matmul on layers with no input scale, which clips large
    inputs. ``target="any"`` allows models that ComfyUI would misread, and renames nothing.

    ``calibration`` gives input scales, and guides the rounding. ``size`` or ``bits`` picks each
    layer's format, from ``format`` upwards or else among those that ``gpu`` runs. For that it
    reads a sample of every layer, with ``backend`` and ``progress`` as for ``save``.
    """
    _check_sources(preset, like, recipe, like_input_scales)
    check_choice("format", format or "fp8", FORMATS)
    card = named_gpu(gpu) if isinstance(gpu, str) else gpu
    budget = _budget(size, bits, format, card, like)
    if not isinstance(recipe, Recipe):
        recipe = read_recipe(recipe) if recipe else Recipe()
    how = Settings(fp8_matmul, target, effort or recipe.effort or "auto", base_dtype, backend)
    refuse_lora(checkpoint)
    checkpoint.check_scales()
    checkpoint, old_names = _renamed(checkpoint) if target == "comfy" else (checkpoint, {})
    default = format or recipe.format or "fp8"
    pinned, recipe_notes = recipe.choices(checkpoint, target, old_names)
    checkpoint = checkpoint.also_reading(recipe.path)
    if like is not None:
        example = like if isinstance(like, Checkpoint) else open_example(like)
        checkpoint = checkpoint.also_reading(*example.reads)
        choices, notes = choices_like(checkpoint, example, format, like_input_scales, target)
    elif preset:
        choices, notes = _by_preset(checkpoint.weights, preset, default, target), []
    else:
        choices, notes = _by_rule(checkpoint.weights, default)
        choices |= pinned
    choices |= _kept(
        checkpoint, choices, [keep] if isinstance(keep, str) else list(keep), old_names
    )
    if calibration is not None:
        if not isinstance(calibration, Calibration):
            calibration = load_calibration(calibration)
        checkpoint = checkpoint.also_reading(calibration.file)
        choices, more = with_statistics(checkpoint, choices, calibration, backend)
        notes += more
    checkpoint = replace(checkpoint, notes=(*checkpoint.notes, *recipe_notes, *notes))
    free = [name for name, choice in choices.items() if choice.format and name not in pinned]
    if budget:
        return with_gpu_warning(fit_budget(checkpoint, choices, free, budget, how, progress), card)
    result = with_gpu_warning(apply_choices(checkpoint, choices, how), card)
    return replace(result, label=label_of(format)) if format else result


def _budget(
    size: str | int | None, bits: float | None, format: str | None, gpu: Gpu | None, like: object
) -> Budget | None:
    if size is None and bits is None:
        return None
    if sum(given is not None for given in (size, bits, like)) > 1:
        raise WeightpressError("Only one of size, bits and like can choose the formats.")
    if bits is not None and not 0 < bits < math.inf:
        raise WeightpressError(f"{bits} is not a number of bits.", "Write it like 6.25.")
    return Budget(None if size is None else parse_size(size), bits, format, gpu)


def _check_sources(preset: object, like: object, recipe: object, like_input_scales: bool) -> None:
    if sum(source is not None for source in (preset, like, recipe)) > 1:
        raise WeightpressError("Only one of preset, like and recipe can choose the layers.")
    if like_input_scales and like is None:
        raise WeightpressError("No model gives the input scales.", "Name one in {like}.")


def _by_rule(weights: Mapping[str, Weight], format: str) -> tuple[dict[str, Choice], list[Message]]:
    if format == KEEP:
        return dict.fromkeys(weights, Choice(None, "not in the recipe")), []
    family = family_of(weights)
    reasons = architectures.model_rule(weights, family)
    choices = {name: Choice(None, why) if why else Choice(format) for name, why in reasons.items()}
    if FORMATS[format].packed:
        layers = [name for name, why in reasons.items() if not why]
        for name, why in architectures.sensitive_layers(layers).items():
            choices[name] = Choice(FORMATS[format].fallback, why)
    unknown = Message("The architecture is unknown, so it got the rule for any model.", advice=True)
    return choices, [] if family else [unknown]


def _by_preset(
    weights: Mapping[str, Weight], preset: str, format: str, target: str
) -> dict[str, Choice]:
    check_choice("preset", preset, PRESETS)
    choices = {}
    for name, weight in weights.items():
        reason = architectures.why_unloadable(name, weight) if target == "comfy" else None
        if not architectures.is_matrix(weight):
            reason = "not a matrix"
        elif word := next((word for word in PRESETS[preset] if word in name), None):
            reason = f"the preset keeps '{word}'"
        choices[name] = Choice(None, reason) if reason else Choice(format)
    return choices


def _kept(
    checkpoint: Checkpoint, choices: Mapping[str, Choice], patterns: list[str], old_names: OldNames
) -> dict[str, Choice]:
    path = checkpoint.container.path
    kept: dict[str, Choice] = {}
    found = zip(patterns, matching(patterns, choices, old_names, path), strict=True)
    for pattern, matches in reversed(list(found)):  # The first that matches gives the reason.
        if not matches:
            cause = f"the keep pattern '{pattern}' matches no tensor. {nearest(pattern, choices)}"
            raise WeightpressError(cause, "Correct it in {keep}.", path)
        kept |= {n: Choice(None, f"matches '{pattern}'") for n in matches if choices[n].format}
    return kept


def _renamed(checkpoint: Checkpoint) -> tuple[Checkpoint, OldNames]:
    renamed = to_comfy_names(checkpoint.weights)
    if renamed is None:
        return checkpoint, {}
    cause = "The layers had diffusers names. They now have ComfyUI's, with q, k and v fused."
    note = Message(cause, "For another reader, set {target_any}.", advice=True)
    notes = (*checkpoint.notes, note)
    return replace(checkpoint, weights=renamed.weights, notes=notes), renamed.sources
