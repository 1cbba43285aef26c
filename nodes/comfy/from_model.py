"""Turning a loaded MODEL or CLIP into a checkpoint. Importing this module imports ComfyUI."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...core.architectures.prefixes import SAMPLING_MARKERS, align
from ...core.base.dtypes import COMPUTE
from ...core.base.errors import Message, WeightpressError, check_choice
from ...core.base.text import counted, some
from ...core.checkpoint import Checkpoint
from ...core.containers.base import Container, Loaded
from ...core.disk.reader import Reader
from ...core.disk.tensors import BytesTensor
from ...core.formats.plain import Plain
from ...core.opening import load
from ...core.renaming.rename import to_comfy_names
from ...core.torch_api.tensors import TorchTensor, dtype_and_shape
from ...core.weights.plan import Plan
from ...core.weights.weights import Stored, Weight
from . import folders
from .live_weights import Slot, slots, weight_of
from .lora_notes import lora_notes
from .misread_files import check_loaded_file
from .upstream import GraphNode, files_named

_NETWORK = "diffusion_model"
_UNBAKEABLE = {
    "injections": "a bypass LoRA or another injection",
    "hook_patches": "LoRA hooks",
    "forced_hooks": "LoRA hooks",
    "weight_wrapper_patches": "weight wrappers",
}


def from_model(patcher: Any, nodes: Mapping[str, GraphNode]) -> Checkpoint:
    """A checkpoint of a MODEL's diffusion model, with its LoRAs and merges applied.

    ``nodes`` are those of the workflow that the MODEL has come through.
    """
    _check_bakeable(patcher)
    network = patcher.object_patches_backup.get(_NETWORK, getattr(patcher.model, _NETWORK, None))
    if network is None:
        raise WeightpressError("This MODEL holds no diffusion model.", "Use a stock loader's.")
    tensors = slots(patcher, network, f"{_NETWORK}.")
    source = _source(patcher, tensors)
    notes = [*_check_files(patcher, source, nodes), *lora_notes(patcher, nodes, is_clip=False)]
    plan = _plan(tensors, source, "diffusion_models", type(patcher.model).__name__)
    notes += [*_left_out(patcher, (f"{_NETWORK}.", "model_sampling.")), *_sampling_changes(patcher)]
    plan = replace(plan, weights={**plan.weights, **_markers(patcher, source)})
    return Checkpoint(plan.with_notes(notes), other_inputs=source.container.paths if source else ())


def from_clip(clip: Any, encoder: str, nodes: Mapping[str, GraphNode]) -> Checkpoint:
    """A checkpoint of one text encoder of a CLIP. If ``encoder`` is empty, it is the largest."""
    patcher = clip.patcher
    _check_bakeable(patcher)
    encoders = {
        name: slots(patcher, child.transformer, f"{name}.transformer.")
        for name, child in patcher.model.named_children()
        if hasattr(child, "transformer")
    }
    if not encoders:
        raise WeightpressError("This CLIP holds no text encoder.", "Use a stock loader's.")
    sizes = {
        name: sum(slot.unpatched().numel() for slot in tensors.values())
        for name, tensors in encoders.items()
    }
    name = encoder or max(sizes, key=sizes.__getitem__)
    check_choice("encoder of this CLIP", name, encoders)
    tensors = encoders[name]
    source = _source(patcher, tensors)
    notes = [*_check_files(patcher, source, nodes), *lora_notes(patcher, nodes, is_clip=True)]
    if source and not any("text_projection" in key for key in source.weights):
        tensors.pop("text_projection.weight", None)  # The loader left it uninitialised.
    plan = _plan(tensors, source, "text_encoders", name)
    container = plan.container
    notes += _left_out(patcher, tuple(f"{n}." for n in encoders))
    if name not in container.path.stem:
        container = replace(container, variant=f"{name}_{container.variant}".rstrip("_"))
    if len(encoders) > 1:
        cause = f"This is {name}, of the CLIP's {', '.join(encoders)}."
        notes.append(Message(cause, "The encoder input chooses another.", is_note=bool(encoder)))
    weights = {**plan.weights, **_vocabulary(clip.tokenizer, name, container.path)}
    plan = replace(plan, container=container, weights=weights).with_notes(notes)
    return Checkpoint(plan, other_inputs=source.container.paths if source else ())


def _check_bakeable(patcher: Any) -> None:
    for attribute, what in _UNBAKEABLE.items():
        if getattr(patcher, attribute, None):
            raise WeightpressError(
                f"This model has {what}, which act only while it runs and cannot be baked.",
                "Apply LoRAs with Load LoRA, and connect the model from before the other node.",
            )


def _loaded_from(patcher: Any) -> list[object]:
    """The paths or checkpoints that the loader was given, which ComfyUI keeps for reloading."""
    reloader = patcher.cached_patcher_init
    arguments = reloader[1] if reloader else ()
    first = arguments[0] if arguments else ()
    return list(first) if isinstance(first, list | tuple) else [first]


def _check_files(
    patcher: Any, source: Plan | None, nodes: Mapping[str, GraphNode]
) -> list[Message]:
    """Raise an error if ComfyUI has misread a file that the weights come from."""
    paths = [Path(one) for one in _loaded_from(patcher) if isinstance(one, str | os.PathLike)]
    if source and len(paths) > 1:  # The other files hold the CLIP's other encoders.
        paths = [source.container.path]
    patches = (patch for of_weight in patcher.patches.values() for _, patch, *_ in of_weight)
    if any(isinstance(patch, list) for patch in patches):
        # Only the workflow tells which files the other models of a merge came from.
        paths += files_named(nodes.values(), folders.MODEL_KINDS)
    return [note for path in dict.fromkeys(paths) for note in check_loaded_file(path)]


def _source(patcher: Any, tensors: Mapping[str, Slot]) -> Plan | None:
    """The plan of the file that the model was loaded from, or None if that is unknown.

    If the loader was given several files, this takes the one that matches the most tensors.
    """
    sources = []
    for given in _loaded_from(patcher):
        if isinstance(given, Checkpoint):
            sources.append(given.plan())
        elif isinstance(given, str | os.PathLike):
            with suppress(WeightpressError):
                sources.append(load(given).opened)
    return max(sources, key=lambda source: len(_in_source(tensors, source)), default=None)


def _in_source(tensors: Mapping[str, Slot], source: Plan) -> dict[str, Weight]:
    """For each tensor of the loaded model, the source's weight with that name and shape."""
    renamed = to_comfy_names(source.weights)
    weights = renamed.weights if renamed else source.weights
    stored = {name.replace("_norm.scale", "_norm.weight"): w for name, w in weights.items()}
    ours = {name.replace("_norm.scale", "_norm.weight"): name for name in tensors}
    pairs = {ours[name]: stored[other] for name, other in align(ours, stored).items()}
    return {
        name: w for name, w in pairs.items() if w.shape == tuple(tensors[name].unpatched().shape)
    }


def _plan(tensors: Mapping[str, Slot], source: Plan | None, kind: str, stem: str) -> Plan:
    path = source.container.path if source else folders.paths_of(kind)[0] / f"{stem}.safetensors"
    stored = _in_source(tensors, source) if source else {}
    dtypes = {name: w.format.dtype for name, w in stored.items() if isinstance(w.format, Plain)}
    weights = {
        name: weight_of(name, slot, dtypes.get(name), path) for name, slot in tensors.items()
    }
    patched = any(slot.key in slot.patcher.patches for slot in tensors.values())
    size = sum(stored.get(name, weight).nbytes for name, weight in weights.items())
    variant = "baked" if patched else ""
    container = Container("memory", path, (), variant=variant, loaded=Loaded(size, kind))
    notes = list(_losses(tensors, dtypes))
    if source is None:
        cause = (
            "The file that this model came from is unknown or gone, so its metadata is not kept."
        )
        notes.append(Message(cause, "LTX needs it: load such a model with a stock loader."))
    weights = {_spelled(name, stored.get(name)): weight for name, weight in weights.items()}
    return Plan(container, weights, source.metadata if source else {}, notes=tuple(notes))


def _spelled(name: str, stored: Weight | None) -> str:
    """The name to save a tensor under.

    Flux's norms keep the ``.scale`` of their source file, because older releases read no other
    name.
    """
    scale = stored is not None and stored.name.endswith("_norm.scale")
    return name.replace("_norm.weight", "_norm.scale") if scale else name


def _losses(tensors: Mapping[str, Slot], dtypes: Mapping[str, str]) -> Iterator[Message]:
    """Notes on the precision that the model had lost before it was read from memory."""
    narrowed = sum(
        dtype in COMPUTE.values() and tensors[name].unpatched().element_size() == 1
        for name, dtype in dtypes.items()
    )
    if narrowed:
        cause = f"The loader rounded {counted(narrowed, 'tensor')} to FP8, and that loss stays."
        yield Message(cause, "Set its weight_dtype to default.")
    if any(slot.quantized for slot in tensors.values()):
        yield Message(
            "The model is quantized: its layers are decoded, error and all.", is_note=True
        )


def _left_out(patcher: Any, kept: tuple[str, ...]) -> list[Message]:
    names = [name for name, _ in patcher.model.named_parameters() if not name.startswith(kept)]
    cause = f"The model has weights outside its main network, which are left out: {some(names)}."
    return [Message(cause, "Load those from their own file.")] if names else []


def _sampling_changes(patcher: Any) -> list[Message]:
    options = patcher.model_options
    names = [name for name in patcher.object_patches if name != "manual_cast_dtype"]
    names += [name for name in options if name.endswith(("_function", "_wrapper"))]
    for kind in ("patches", "patches_replace"):
        names += options.get("transformer_options", {}).get(kind, ())
    cause = f"Changes to how the model is sampled are not weights, and are left out: {some(names)}."
    return [Message(cause, "Keep their nodes in the workflow.")] if names else []


def _markers(patcher: Any, source: Plan | None) -> dict[str, Weight]:
    """The source's ``SAMPLING_MARKERS``. With no source, only ``v_pred`` can be reconstructed."""
    markers: dict[str, Weight] = {}
    if source is None and patcher.model.model_type.name == "V_PREDICTION":
        markers["v_pred"] = Stored.plain("v_pred", BytesTensor("F32", (0,), b""))
    with closing(Reader()) as reader:
        for name in SAMPLING_MARKERS:
            if source and isinstance(marker := source.weights.get(name), Stored):
                tensor = marker.tensors["weight"]
                copy = BytesTensor(tensor.dtype, tensor.shape, tensor.whole(reader))
                markers[name] = Stored.plain(name, copy)
    return markers


def _vocabulary(tokenizer: Any, encoder: str, path: Path) -> dict[str, Weight]:
    """The tokenizer's data as tensors. Some text encoders do not load without it in their file."""
    encoder_tokenizer: Any = getattr(tokenizer, encoder, None)
    if hasattr(encoder_tokenizer, "state_dict"):
        state = encoder_tokenizer.state_dict()
    else:
        state = tokenizer.state_dict()
    weights: dict[str, Weight] = {}
    for name, data in state.items():
        if isinstance(data, torch.Tensor):
            weights[name] = Stored.plain(
                name, TorchTensor(*dtype_and_shape(name, data, path), data, path)
            )
        elif data is not None:
            raw = data.encode() if isinstance(data, str) else bytes(data)
            weights[name] = Stored.plain(name, BytesTensor("U8", (len(raw),), raw))
    return weights
