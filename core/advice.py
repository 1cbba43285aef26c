"""Help with choosing a format: the size of each, and whether a GPU multiplies in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from . import architectures
from .checkpoint import Checkpoint
from .diffusers import to_comfy_names
from .families import family_of, is_text_encoder
from .formats import FORMATS
from .gpus import Gpu
from .messages import Message
from .plan import Choice, fitted
from .sizes import format_size
from .support import NO_GPU, first_release, native_gpus, release_name, runs_natively
from .weights import unquantized


def format_choices(checkpoint: Checkpoint, gpu: Gpu | None) -> list[dict[str, Any]]:
    """Each format under the rule. The sizes leave out the header and the declarations."""
    weights = (to_comfy_names(checkpoint.weights) or checkpoint).weights
    reasons = architectures.model_rule(weights, family_of(weights))
    layers = [name for name, reason in reasons.items() if not reason]
    kept = sum(unquantized(weights[name], None).nbytes for name, why in reasons.items() if why)
    sensitive, alike = architectures.sensitive_layers(layers), defaultdict(list)
    for name in layers:  # Thousands of layers come in a few kinds.
        alike[weights[name].shape, name in sensitive, architectures.detector_reads(name)].append(
            name
        )
    choices, encoder = [], is_text_encoder(weights)
    for label, format in FORMATS.items() if layers else ():
        size = kept
        for (shape, spared, _), names in alike.items():
            wanted = Choice(format.fallback if spared and format.packed else label)
            weight = weights[names[0]]
            fit = fitted(names[0], weight, wanted, "comfy").format
            chosen = FORMATS[fit] if fit else unquantized(weight, None).format
            size += len(names) * sum(part.nbytes for part in chosen.layout(shape).values())
        choices.append(
            {
                "format": label,
                "bytes": size,
                "native": gpu and runs_natively(format, gpu) and not encoder,
                "native_gpus": native_gpus([format], encoder),
                "oldest_comfyui": release_name(first_release([format]) or ()),
            }
        )
    return choices


def choice_lines(choices: Sequence[Mapping[str, Any]], gpu: str | None) -> list[str]:
    lines, gpu = [], gpu and gpu.removeprefix("NVIDIA ").removeprefix("GeForce ")
    for choice in choices:
        cards = choice["native_gpus"].partition(" and newer")[0] + "+"
        cards = NO_GPU if cards.startswith(NO_GPU) else cards
        native = f"native on {gpu if choice['native'] else cards}"
        native = f"not native on {gpu}" if choice["native"] is False else native
        size = format_size(choice["bytes"])
        lines.append(
            f"{choice['format']:13}{size:>10}  {native}; ComfyUI {choice['oldest_comfyui']}"
        )
    return lines


def with_gpu_warning(checkpoint: Checkpoint, gpu: Gpu | None) -> Checkpoint:
    formats = {weight.format for weight in checkpoint.weights.values()}
    slow = sorted({format.name for format in formats if gpu and not runs_natively(format, gpu)})
    if not gpu or not slow:
        return checkpoint
    cause = f"{gpu.name} does not run {', '.join(slow)} natively."
    remedy = gpu.caveat or "It saves memory there, but not time."
    return replace(checkpoint, notes=(*checkpoint.notes, Message(cause, remedy)))
