"""Help with choosing a format: the size of each, and whether a GPU multiplies in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.sizes import format_size
from ..comfyui.diffusers_names import to_comfy_names
from ..comfyui.families import family_of, is_text_encoder
from ..comfyui.gpus import NO_GPU, Gpu, native_gpus, runs_natively
from ..comfyui.layers import detector_reads, model_rule, sensitive_layers
from ..comfyui.loader import StockLoader
from ..comfyui.releases import first_release, release_name
from ..formats import FORMATS
from ..model.encoded import unquantized
from ..model.plan import Plan
from ..planning.choices import Choice, fitted


def format_choices(plan: Plan, gpu: Gpu | None) -> list[dict[str, Any]]:
    """Each format under the rule. The sizes leave out the header and the declarations."""
    weights = (to_comfy_names(plan.weights) or plan).weights
    reasons = model_rule(weights, family_of(weights))
    layers = [name for name, reason in reasons.items() if not reason]
    kept = sum(unquantized(weights[name], None).nbytes for name, why in reasons.items() if why)
    sensitive, alike = sensitive_layers(layers), defaultdict(list)
    for name in layers:  # Thousands of layers come in a few kinds.
        alike[weights[name].shape, name in sensitive, detector_reads(name)].append(name)
    choices, encoder = [], is_text_encoder(weights)
    for label, format in FORMATS.items() if layers else ():
        size = kept
        for (shape, spared, _), names in alike.items():
            wanted = Choice(format.fallback if spared and format.packed else label)
            weight = weights[names[0]]
            fit = fitted(names[0], weight, wanted, StockLoader()).format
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
