"""The model's size in each format, and whether a GPU runs that format natively."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.errors import WeightpressError
from ..base.sizes import format_size
from ..comfyui.families import family_of, is_text_encoder
from ..comfyui.gpus import NO_GPU, Gpu, native_gpus, runs_natively
from ..comfyui.layers import sensitive_layers
from ..comfyui.loader import StockLoader
from ..comfyui.releases import first_release, release_name
from ..comfyui.rule import model_rule
from ..formats import FORMATS, is_gguf
from ..model.encoded import unquantized
from ..model.plan import Plan
from ..planning.choices import Choice, fitted


def format_choices(plan: Plan, gpu: Gpu | None, loader: StockLoader) -> list[dict[str, Any]]:
    """For each format, the size of the model if it were quantized by default, and where it runs.

    The sizes leave out the header and the declarations.
    """
    try:
        plan = loader.renamed(plan)
    except WeightpressError:  # It cannot be given ComfyUI's names, so no format is of use there.
        return []
    loader, weights, family = loader.for_model(plan), plan.weights, family_of(plan.weights)
    layers = [name for name, reason in model_rule(loader, family, "int8").items() if not reason]
    if not layers:
        return []
    kept = sum(unquantized(weights[name], None).nbytes for name in weights.keys() - layers)
    sensitive = sensitive_layers(layers)
    # A model can have thousands of layers, so those that get the same format are sized together.
    groups = defaultdict(list)
    for name in layers:
        int8_only = family and family.keeps(name, "fp8")
        groups[
            weights[name].shape, name in sensitive, loader.detects_by_width(name), int8_only
        ].append(name)
    text_encoder = is_text_encoder(weights)
    choices = []
    for label, format in FORMATS.items():
        if is_gguf(label):
            continue
        size = kept
        for (shape, is_sensitive, *_), names in groups.items():
            wanted = Choice(format.fallback if is_sensitive and format.packed else label)
            if family and family.keeps(names[0], label):
                wanted = Choice()
            fit = fitted(names[0], wanted, loader).format
            chosen = FORMATS[fit] if fit else unquantized(weights[names[0]], None).format
            size += len(names) * sum(part.nbytes for part in chosen.layout(shape).values())
        choices.append(
            {
                "format": label,
                "bytes": size,
                "native": (runs_natively(format, gpu) and not text_encoder) if gpu else None,
                "native_gpus": native_gpus([format], text_encoder),
                "oldest_comfyui": release_name(first_release([format]) or ()),
            }
        )
    return choices


def choice_lines(choices: Sequence[Mapping[str, Any]], gpu: str | None) -> list[str]:
    """One line of text for each entry that ``format_choices`` returned."""
    if gpu:
        gpu = gpu.removeprefix("NVIDIA ").removeprefix("GeForce ")
    lines = []
    for choice in choices:
        if choice["native"]:
            native = f"native on {gpu}"
        elif choice["native"] is False:
            native = f"not native on {gpu}"
        elif choice["native_gpus"].startswith(NO_GPU):
            native = f"native on {NO_GPU}"
        else:
            oldest_gpu = choice["native_gpus"].partition(" and newer")[0]
            native = f"native on {oldest_gpu}+"
        size = format_size(choice["bytes"])
        lines.append(
            f"{choice['format']:13}{size:>10}  {native}; ComfyUI {choice['oldest_comfyui']}"
        )
    return lines
