"""Measuring checkpoints in ComfyUI's own loader. Importing this module imports ComfyUI."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_management
import psutil

from ...core.analysis.inspection import inspect_with
from ...core.base.errors import Message, WeightpressError
from ...core.base.text import some
from ...core.calibration.linears import linear_layers
from ...core.checkpoint import Checkpoint
from ...core.hardware.gpus import Gpu
from ...core.measuring.candidates import Candidate, is_stored, other_model, rounded_inputs
from ...core.measuring.replay import Outcome, finish, measure_candidates, too_large
from ...core.measuring.result import Measurement
from ...core.opening import LoadOptions
from ..base import progress_bar
from . import this_comfyui
from .fused_layers import unfused
from .sampler_runs import SamplerRun, shared_patches
from .sampling_calls import Step, replay
from .to_model import load_model


def measure_in_host(
    reference: Any,
    steps: Sequence[Step],
    runs: Sequence[SamplerRun],
    checkpoints: Sequence[Checkpoint],
    gpu: Gpu | None,
) -> Measurement:
    """Measure with this machine's kernels or, if ``gpu`` is given, with that GPU's rounding.

    Each model makes the calls of ``steps``, and then samples each of ``runs`` to its end.
    """
    network = reference.model.diffusion_model
    candidates = [
        Candidate.of(one, network, this_comfyui.asked_about(one.opened.container), progress_bar())
        for one in checkpoints
    ]
    reference_notes = _reference_notes(reference)
    if reference_notes:  # These explain better why the candidates' weights differ.
        candidates = [replace(candidate, changed=()) for candidate in candidates]

    def outcome_of(model: Any) -> Outcome:
        predictions = replay(model, reference, steps, timed=gpu is None)
        own_network = model.model.diffusion_model
        finished = [finish(own_network, partial(one.repeat_on, model)) for one in runs]
        return Outcome(predictions, finished)

    def run(candidate: Candidate) -> Outcome:
        needed = candidate.bytes
        if candidate.given.is_gguf:  # It is decoded to 16 bits.
            needed = sum(2 * math.prod(weight.shape) for weight in candidate.written.values())
        if needed > psutil.virtual_memory().available + psutil.swap_memory().free:
            raise too_large(candidate)
        try:
            return _run_loaded(candidate, reference, gpu, outcome_of)
        finally:
            gc.collect()  # A model refers to itself, so only a collection frees it.
            comfy.model_management.soft_empty_cache()

    exact = outcome_of(reference)
    if gpu:
        result = measure_candidates(exact, candidates, run, f"as {gpu.name} rounds the inputs")
    else:
        here = this_comfyui.gpu()
        name = here.name if here else f"the {reference.load_device.type.upper()}"
        result = measure_candidates(exact, candidates, run, f"as run on {name}", len(steps))
    notes = [note for one in filter(is_stored, checkpoints) for note in _repair_notes(one)]
    return replace(result, notes=[*reference_notes, *notes, *result.notes])


def _reference_notes(reference: Any) -> list[Message]:
    """Warnings about whatever makes the reference differ from the candidates' source."""
    notes = []
    weights = (layer.weight for layer in linear_layers(reference.model.diffusion_model).values())
    if any(hasattr(weight, "_qdata") or weight.element_size() == 1 for weight in weights):
        cause = "The reference is quantized itself, so a better candidate may show more error."
        notes.append(
            Message(cause, "Record from the unquantized model, with weight_dtype default.")
        )
    others = reference.object_patches.keys() - shared_patches(reference).keys()
    if reference.patches or reference.injections or reference.weight_wrapper_patches or others:
        cause = (
            "The reference has LoRAs or other changes to its layers. If a candidate lacks them, "
            "their effect counts as error."
        )
        remedy = "Make the candidates from Model to Checkpoint, or record without those changes."
        notes.append(Message(cause, remedy))
    return notes


def _repair_notes(stored: Checkpoint) -> list[Message]:
    """A warning about a file that had to be converted or repaired in order to run."""
    source = stored.opened.container
    options = LoadOptions(source_layout=source.source_layout, weights_key=source.weights_key)
    inspection = inspect_with(this_comfyui.asked_about(source), source.path, options, None)
    if inspection.loader.verdict != "wrong":
        return []
    cause = (
        "ComfyUI does not load it correctly as it is, so its figure is that of a converted copy."
    )
    return [Message(cause, "Inspect Checkpoint says why.", source.path.name)]


def _run_loaded(
    candidate: Candidate, reference: Any, gpu: Gpu | None, outcome_of: Callable[[Any], Outcome]
) -> Outcome:
    model, _ = load_model(candidate.checkpoint)
    ours, theirs = (linear_layers(one.model.diffusion_model).keys() for one in (model, reference))
    if ours != theirs:
        raise other_model(f"only one of {candidate.name} and it has {some(sorted(ours ^ theirs))}")
    for name, value in shared_patches(reference).items():
        model.add_object_patch(name, value)
    model.force_cast_weights = reference.force_cast_weights
    if gpu is None:
        return outcome_of(model)
    if candidate.unmatched:
        cause = f"The loader renames {some(candidate.unmatched)}, so no other GPU can be imitated."
        raise WeightpressError(cause, "Leave gpu empty.", candidate.name)
    # ComfyUI decodes any weight that has a wrapper, and then leaves its input unrounded.
    for layer, name in candidate.layers.items():
        if candidate.written[name].format.quantized:
            model.add_weight_wrapper(f"diffusion_model.{layer}.weight", lambda weight: weight)
    with unfused(), rounded_inputs(model.model.diffusion_model, candidate.roundings(gpu)):
        return outcome_of(model)
