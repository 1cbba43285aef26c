"""The table from which a user chooses a format: each one's size, speed, quality and place.

Each size is that of the plan that would be saved. ``inspect``, the Quantize node's panel and its
``choices`` output all show this table.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base.errors import Audience, WeightpressError
from ..base.sizes import format_size
from ..checkpoint import Checkpoint
from ..formats import FORMATS, is_gguf
from ..formats.mixes import base_format
from ..formats.typical import OUTPUT_ERRORS
from ..hardware.gpus import is_fast_on, native_gpus
from ..hardware.machine import Machine
from ..loaders.comfyui import ComfyUI
from ..loaders.releases import first_release, release_name
from ..planning.options import RECOMMENDED, QuantizeOptions
from ..planning.recommend import GGUF_LADDER, STOCK_LADDER, Recommendation, recommend_one
from ..planning.request import variants_of
from ..planning.variants import Variant, Variants

_QUALITIES = {
    0.0: "the original",
    0.018: "nearly the original",
    0.06: "very close",
    0.12: "small differences",
    0.18: "visible differences",
}
"""Words for each typical error up to the key. They describe a test model, not the user's."""
_PLACES = {
    "gpu": "in the GPU",
    "ram": "in main memory",
    "offloaded": "partly offloaded",
    "disk": "partly on disk",
}


def format_table(
    checkpoint: Checkpoint, keywords: Mapping[str, Any], comfyui: ComfyUI, brief: bool = False
) -> dict[str, Any]:
    """The table as JSON data, for the given keywords of ``quantize``.

    A ``brief`` table has only the present file and the recommendation, so it is quick to make.
    """
    options = QuantizeOptions(**keywords)
    machine = Machine.of(options.gpu, options.ram)
    model = variants_of(checkpoint, options, machine, comfyui)
    chosen = None
    if not (options.like or options.recipe or options.bits):
        chosen = recommend_one(model, machine, model.step.goal.size if model.step.goal else None)
    is_file = not (checkpoint.steps or checkpoint.opened.container.loaded)
    present = model.present if is_file else None
    asked = [options.format] if options.format not in (None, RECOMMENDED) else []
    stock = [name for name in FORMATS if not is_gguf(name)]
    usual = [n for n in (*stock, *OUTPUT_ERRORS) if not comfyui.notes_on([FORMATS[base_format(n)]])]
    formats = dict.fromkeys(asked if brief else [*usual, *asked])
    variants = [variant for name in formats if name and (variant := model.in_format(name))]
    default = chosen.variant if chosen else None if options.bits else model.as_asked()
    if not (variants or default):
        raise model.errors[0]
    near = _nearest(variants, chosen)
    first = [present, default]
    listed = dict.fromkeys(filter(None, [*first, *sorted(variants, key=lambda v: -v.bytes)]))
    rows = [
        _row(variant, model, machine)
        | {
            "present": variant is present,
            "recommended": variant is default,
            "near": variant in (*first, *near) or variant.format in asked,
        }
        for variant in listed
    ]
    return {
        "gpu": machine.gpu.short_name if machine.gpu else None,
        "machine": _machine_in_words(machine),
        "is_checked": bool(machine.gpu and machine.gpu.speeds),
        "lacks_gguf_pack": comfyui.lacks_gguf_pack,
        "recommendation": chosen and _recommendation(chosen),
        "rows": rows,
    }


def table_or_none(
    checkpoint: Checkpoint, keywords: Mapping[str, Any], comfyui: ComfyUI
) -> dict[str, Any] | None:
    """The table, or None if the model can be saved in no form."""
    try:
        return format_table(checkpoint, keywords, comfyui)
    except WeightpressError:
        return None


def table_lines(table: Mapping[str, Any]) -> list[str]:
    """The table as text, with the present file and the recommendation first."""
    cells = [["", "size", "speed here", "typical quality", "lies", "ComfyUI"]]
    for row in table["rows"]:
        marks = [mark for mark in ("present", "recommended") if row[mark]]
        label = f"{row['label']} ({', '.join(marks)})" if marks else row["label"]
        needs = "with ComfyUI-GGUF" if row["gguf"] else row["oldest_comfyui"] or ""
        figures = format_size(row["bytes"]), row["speed"], row["quality"], row["place"]
        cells.append([label, *figures, needs])
    widths = [max(len(row[column]) for row in cells) for column in range(len(cells[0]))]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [*lines, table["machine"]]


def _recommendation(chosen: Recommendation) -> dict[str, Any]:
    audiences: tuple[Audience, ...] = "cli", "graph", "python"
    return {
        "format": chosen.variant.format,
        "keep": chosen.keeps,
        "bytes": chosen.variant.bytes,
        "reason": chosen.reason,
        "doubts": {to: [doubt.text(to) for doubt in chosen.warnings] for to in audiences},
    }


def _nearest(variants: list[Variant], chosen: Recommendation | None) -> list[Variant]:
    """The next smaller and the next larger form among those that could be recommended."""
    ladder = [v for v in variants if v.format in (*STOCK_LADDER, *GGUF_LADDER)]
    if chosen is None:
        return ladder
    size, near = chosen.variant.bytes, []
    for is_gguf_ladder in (False, True):
        of_kind = [v for v in ladder if v.is_gguf == is_gguf_ladder]
        near += sorted((v for v in of_kind if v.bytes < 0.98 * size), key=lambda v: -v.bytes)[:1]
        if is_gguf_ladder == chosen.variant.is_gguf:
            near += sorted((v for v in of_kind if v.bytes > size), key=lambda v: v.bytes)[:1]
    return near


def _row(variant: Variant, model: Variants, machine: Machine) -> dict[str, Any]:
    gpu, place = machine.gpu, machine.place_of(variant.resident, variant.is_gguf)
    formats = [FORMATS[base_format(variant.format)]] if variant.format else []
    since = first_release(formats)
    is_native = gpu and formats and not model.is_encoder and is_fast_on(formats[0], gpu)
    return {
        "format": variant.format,
        "label": variant.label,
        "bytes": variant.bytes,
        "gguf": variant.is_gguf,
        "fits": place in ("gpu", "ram"),
        "place": _PLACES[place],
        "native": bool(is_native) if gpu else None,
        "speed": speed_in_words(variant, model),
        "typical_error": variant.typical_error,
        "quality": quality_in_words(variant),
        "native_gpus": native_gpus(formats, model.is_encoder),
        "oldest_comfyui": release_name(since) if since else None,
    }


def speed_in_words(variant: Variant, model: Variants) -> str:
    """The speed of its layers, against 16 bits."""
    if model.gpu is None:
        return "unknown"
    if variant.formats & model.failing:
        return "fails"
    if variant.speed:
        return f"{variant.speed:.1f}x, measured"
    if variant.is_gguf and variant.formats:
        return "slower"
    return "faster" if variant.is_fast else "as 16 bits"


def quality_in_words(variant: Variant) -> str:
    error = variant.typical_error
    if error is None:
        return "unknown"
    return next((words for most, words in _QUALITIES.items() if error <= most), "clearly worse")


def _machine_in_words(machine: Machine) -> str:
    rooms = [f"{format_size(machine.gpu_room)} in the GPU"] if machine.gpu_room else []
    if not (machine.gpu and machine.gpu.is_unified):
        rooms.append(f"{format_size(machine.ram_room)} in main memory")
    return f"For {machine.in_words()}. That leaves a model {' and '.join(rooms)}."
