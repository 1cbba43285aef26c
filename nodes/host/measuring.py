"""Measuring checkpoints in ComfyUI's own loader. Importing this module imports ComfyUI."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.model_management
import psutil

from ...core.analysis.inspection import inspect_with
from ...core.analysis.measurement import Measurement
from ...core.base.errors import Message
from ...core.checkpoint import Checkpoint, LoadOptions
from ...core.comfyui.gpus import Gpu
from ...core.torch_api.candidates import Candidate, is_stored, rounded_inputs
from ...core.torch_api.replay import Prediction, measure_candidates, too_large
from ..base import progress_bar
from . import capabilities
from .fused_layers import unfused
from .sampling_calls import Step, replay
from .to_model import load_model


def measure_in_host(
    reference: Any, steps: Sequence[Step], checkpoints: Sequence[Checkpoint], gpu: Gpu | None
) -> Measurement:
    """Measure with this machine's kernels or, if ``gpu`` is given, with that GPU's rounding."""
    network = reference.model.diffusion_model
    candidates = [
        Candidate.of(one, network, capabilities.destination(one.opened.container), progress_bar())
        for one in checkpoints
    ]

    def run(candidate: Candidate) -> Sequence[Prediction]:
        if candidate.bytes > psutil.virtual_memory().available + psutil.swap_memory().free:
            raise too_large(candidate)
        try:
            return _predictions(candidate, reference, steps, gpu)
        finally:
            gc.collect()  # A model refers to itself, so only a collection frees it.
            comfy.model_management.soft_empty_cache()

    exact = replay(reference, steps, timed=gpu is None)
    if gpu:
        result = measure_candidates(exact, candidates, run, f"as {gpu.name} rounds the inputs")
    else:
        here = capabilities.gpu()
        name = here.name if here else f"the {reference.load_device.type.upper()}"
        result = measure_candidates(exact, candidates, run, f"as run on {name}", len(steps))
    notes = [note for one in filter(is_stored, checkpoints) for note in _repair_notes(one)]
    if reference.patches:
        cause = "The reference has LoRAs. If a candidate lacks them, their effect counts as error."
        remedy = "Make the candidates from Model to Checkpoint, or record without the LoRAs."
        notes.append(Message(cause, remedy, advice=True))
    return replace(result, notes=[*result.notes, *notes])


def _repair_notes(stored: Checkpoint) -> list[Message]:
    """A warning about a file that had to be converted or repaired in order to run."""
    source = stored.opened.container
    options = LoadOptions(source_layout=source.source_layout, weights_key=source.weights_key)
    inspection = inspect_with(capabilities.loader(source), source.path, options, None)
    if inspection.loader.verdict != "wrong":
        return []
    cause = (
        "ComfyUI does not load it correctly as it is, so its figure is that of a converted copy."
    )
    return [Message(cause, "Inspect Checkpoint says why.", source.path.name)]


def _predictions(
    candidate: Candidate, reference: Any, steps: Sequence[Step], gpu: Gpu | None
) -> Sequence[Prediction]:
    model, _ = load_model(candidate.checkpoint)
    model.add_object_patch("model_sampling", reference.get_model_object("model_sampling"))
    if gpu is None:
        return replay(model, steps, timed=True)
    # ComfyUI decodes any weight that has a wrapper, and then leaves its input unrounded.
    for layer, name in candidate.layers.items():
        if candidate.written[name].format.quantized:
            model.add_weight_wrapper(f"diffusion_model.{layer}.weight", lambda weight: weight)
    with unfused(), rounded_inputs(model.model.diffusion_model, candidate.roundings(gpu)):
        return replay(model, steps, timed=False)
