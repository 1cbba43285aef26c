"""Passing a checkpoint to ComfyUI's loaders in memory. Importing this module imports ComfyUI."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.sd
import comfy.utils
import folder_paths

from ...core.architectures.prefixes import BUNDLED_ENCODERS, LOADER_PREFIXES
from ...core.base.errors import Message, WeightpressError
from ...core.checkpoint import Checkpoint
from ...core.job import prepare
from ...core.lora.apply import refuse_lora
from ...core.reports.report import Report
from ...core.saving.options import SaveOptions
from ...core.torch_api.in_memory import InMemory, run_in_memory
from ...core.weights.encoded import unquantized
from ...core.weights.plan import Plan
from ..base import progress_bar
from . import this_comfyui


def load_model(checkpoint: Checkpoint, disable_dynamic: bool = False) -> tuple[Any, list[Report]]:
    """Convert a checkpoint in memory, and load the result as a MODEL."""
    tensors, metadata, report = _converted(checkpoint)
    options = {"metadata": metadata, "disable_dynamic": disable_dynamic}
    inside = [name.startswith(LOADER_PREFIXES) for name in tensors]
    if any(inside) and not all(inside):
        # Only the all-in-one loader reads tensors outside the model's prefix, such as v_pred.
        parts = {"output_vae": False, "output_clip": False}
        loaded = comfy.sd.load_state_dict_guess_config(tensors, **parts, **options)
        model = loaded[0] if loaded else None
    else:
        model = comfy.sd.load_diffusion_model_state_dict(tensors, **options)
    if model is None:
        raise WeightpressError(
            "ComfyUI does not recognise it as a diffusion model.",
            "For a text encoder, use Checkpoint to CLIP; for a new model, update ComfyUI.",
            checkpoint.opened.container.path,
        )
    model.cached_patcher_init = _model_again, (checkpoint,)
    return model, [report]


def load_clip(
    checkpoints: Sequence[Checkpoint], kind: str, disable_dynamic: bool = False
) -> tuple[Any, list[Report]]:
    """Convert text encoders in memory, and load the results as one CLIP of the type ``kind``."""
    options = {
        "embedding_directory": folder_paths.get_folder_paths("embeddings"),
        "disable_dynamic": disable_dynamic,
    }
    converted = [_converted(checkpoint) for checkpoint in checkpoints]
    tensors, metadata, _ = converted[0]
    if len(converted) == 1 and any(name.startswith(BUNDLED_ENCODERS) for name in tensors):
        options |= {"output_vae": False, "output_model": False, "metadata": metadata}
        loaded = comfy.sd.load_state_dict_guess_config(tensors, **options)
        clip = loaded[1] if loaded else None
        if clip is None:
            raise _no_text_encoder(checkpoints[0])
    else:
        states = [_declared(encoder) for encoder in converted]
        if not any(map(comfy.sd.detect_te_model, states)) and kind != "minimax":
            raise _no_text_encoder(checkpoints[0])  # The loader would give an empty CLIP-L.
        types = comfy.sd.CLIPType
        options["clip_type"] = getattr(types, kind.upper(), types.STABLE_DIFFUSION)
        clip = comfy.sd.load_text_encoder_state_dicts(states, **options)
    clip.patcher.cached_patcher_init = _clip_again, (checkpoints, kind)
    return clip, [encoder.report for encoder in converted]


def _model_again(checkpoint: Checkpoint, disable_dynamic: bool = False) -> Any:
    """ComfyUI calls this for a second copy of the model: for another GPU, or a non-dynamic one."""
    return load_model(checkpoint, disable_dynamic)[0]


def _clip_again(checkpoints: Sequence[Checkpoint], kind: str, disable_dynamic: bool = False) -> Any:
    return load_clip(checkpoints, kind, disable_dynamic)[0].patcher


def _converted(checkpoint: Checkpoint) -> InMemory:
    refuse_lora(checkpoint.opened)
    comfyui = this_comfyui.asked_about(checkpoint.opened.container)
    checkpoint, destination = checkpoint.for_one_file(comfyui)
    plan = checkpoint.plan_for(destination, progress_bar())
    if destination.is_gguf:
        plan = _without_gguf(plan)
    if unloadable := comfyui.notes_on(plan.formats):
        remedy = "Update it, or choose another format."
        raise WeightpressError.of(replace(unloadable[0], remedy=remedy))
    this_comfyui.make_room(plan, "auto")
    planned = Checkpoint(replace(plan, target="comfy"))
    return run_in_memory(prepare(planned, SaveOptions(progress=progress_bar()), comfyui))


def _without_gguf(plan: Plan) -> Plan:
    """ComfyUI's own layers do not unpack GGUF, so they get the values that it decodes to."""
    weights = {name: unquantized(weight, None) for name, weight in plan.weights.items()}
    cause = (
        "The GGUF layers are decoded to BF16 here. That shows their quality, but saves no memory."
    )
    return replace(plan, weights=weights, goal=None).with_notes([Message(cause, is_note=True)])


def _declared(converted: InMemory) -> Any:
    """The tensors, plus the declarations as tensors: the text encoder loader takes no metadata."""
    return comfy.utils.convert_old_quants(converted.tensors, "", metadata=converted.metadata)[0]


def _no_text_encoder(checkpoint: Checkpoint) -> WeightpressError:
    return WeightpressError(
        "ComfyUI does not recognise it as a text encoder.",
        "For a diffusion model, use Checkpoint to Model; for a new encoder, update ComfyUI.",
        checkpoint.opened.container.path,
    )
