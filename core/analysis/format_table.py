"""The table from which a user chooses a format: each one's exact size, and how it suits the GPU.

Each size is that of the plan that would be saved. ``inspect``, the Quantize node's panel and its
``choices`` output all draw on it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..architectures.families import is_text_encoder
from ..base.errors import WeightpressError
from ..base.sizes import format_size
from ..checkpoint import Checkpoint, Step, StepContext
from ..formats import FORMATS, is_gguf
from ..formats.mixes import base_format
from ..formats.typical import OUTPUT_ERRORS
from ..hardware.gpus import NO_GPU, Gpu, native_gpus, runs_natively
from ..loaders.comfyui import ComfyUI
from ..loaders.releases import first_release, release_name
from ..output.destination import Destination
from ..planning.quantize import Quantize, Recommended, quantize, size_of
from ..planning.recommend import RECOMMENDED, prefers_gguf
from ..weights.plan import Plan

_NATIVE_FIRST, _GGUF_FIRST = ("int8-convrot", "w4a8"), ("q8_0", "q4_k_m")


def sizes_by_format(
    checkpoint: Checkpoint, options: Mapping[str, Any], comfyui: ComfyUI, formats: Iterable[str]
) -> dict[str, int]:
    """The output's size in each format that can hold the model. If none can, this raises why.

    ``options`` are keywords for ``quantize``. No weights are read, so a size among them is ignored.
    """
    requested = quantize(checkpoint, **{**options, "format": None, "size": None, "bits": None})
    step = requested.steps[-1]
    assert isinstance(step, Quantize)
    before: dict[bool, tuple[Plan, StepContext]] = {}
    sizes, errors = {}, []
    for format in formats:
        try:
            if (gguf := is_gguf(format)) not in before:
                destination = Destination.for_gguf(comfyui) if gguf else Destination(comfyui)
                before[gguf] = _before_last_step(requested, destination)
            step.matched(before[gguf][0])  # The steps for the formats share this result.
            sizes[format] = size_of(step.in_format(format), *before[gguf])
        except WeightpressError as error:
            errors.append(error)
    if errors and not sizes:
        raise errors[0]
    return sizes


def _before_last_step(checkpoint: Checkpoint, destination: Destination) -> tuple[Plan, StepContext]:
    step: Step[Any] = checkpoint.steps[-1]
    plan = replace(checkpoint, steps=checkpoint.steps[:-1]).plan(destination)
    plan = step.renamed(step.with_goal(plan), destination)
    return plan, StepContext(destination, destination.profile(plan))


def format_choices(
    checkpoint: Checkpoint, options: Mapping[str, Any], comfyui: ComfyUI
) -> list[dict[str, Any]]:
    """The rows of ``inspect``: one for each format of the stock loaders that holds the model."""
    gpu, is_encoder = options.get("gpu"), is_text_encoder(checkpoint.opened.weights)
    try:
        stock = [name for name in FORMATS if not is_gguf(name)]
        sizes = sizes_by_format(checkpoint, options, comfyui, stock)
    except WeightpressError:
        return []
    return [
        {
            "format": format,
            "bytes": size,
            "native": _is_native(format, gpu, is_encoder),
            "native_gpus": native_gpus([FORMATS[format]], is_encoder),
            "oldest_comfyui": release_name(first_release([FORMATS[format]]) or ()),
        }
        for format, size in sizes.items()
    ]


def advice_for(
    checkpoint: Checkpoint, options: Mapping[str, Any], comfyui: ComfyUI, brief: bool = False
) -> dict[str, Any]:
    """The data of the Quantize node's panel. A ``brief`` table has only the two likeliest formats.

    The format in ``options`` is listed even if it is a rare one.
    """
    gpu, is_encoder = options.get("gpu"), is_text_encoder(checkpoint.opened.weights)
    chosen = [options["format"]] if options.get("format") not in (None, RECOMMENDED) else []
    usual = [name for name in OUTPUT_ERRORS if not comfyui.notes_on([FORMATS[base_format(name)]])]
    if brief:
        likely = _GGUF_FIRST if prefers_gguf(checkpoint.opened, gpu) else _NATIVE_FIRST
        usual = [name for name in usual if name in likely] or usual[:1]
    sizes = sizes_by_format(checkpoint, options, comfyui, dict.fromkeys(usual + chosen))
    rows = [
        {
            "format": format,
            "bytes": size,
            "gguf": is_gguf(format),
            "fits": size <= gpu.room if gpu and gpu.room else None,
            "native": _is_native(format, gpu, is_encoder),
            "typical_error": OUTPUT_ERRORS.get(format),
        }
        for format, size in sorted(sizes.items(), key=lambda row: (is_gguf(row[0]), -row[1]))
    ]
    return {
        "gpu": gpu.short_name if gpu else None,
        "memory": gpu.memory if gpu else None,
        "recommendation": _recommendation(checkpoint, options, comfyui),
        "rows": rows,
        "lacks_gguf_pack": comfyui.lacks_gguf_pack,
    }


def _is_native(format: str, gpu: Gpu | None, is_encoder: bool) -> bool | None:
    if gpu is None:
        return None
    return not (is_gguf(format) or is_encoder) and runs_natively(FORMATS[format], gpu)


def _recommendation(
    checkpoint: Checkpoint, options: Mapping[str, Any], comfyui: ComfyUI
) -> dict[str, Any] | None:
    """None if a recipe or another file decides the formats."""
    requested = quantize(checkpoint, **{**options, "format": RECOMMENDED})
    if not isinstance(step := requested.steps[-1], Recommended):
        return None
    before = _before_last_step(requested, requested.usual_destination(comfyui))
    format, size, reason = step.choose(*before)
    return {"format": None if size else format, "reason": reason}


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
