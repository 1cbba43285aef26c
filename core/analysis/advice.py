"""The table from which a user chooses a format: each one's exact size, and how it suits the GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..base.errors import WeightpressError
from ..checkpoint import Checkpoint
from ..comfyui.families import is_text_encoder
from ..comfyui.gpus import Gpu, runs_natively
from ..comfyui.loader import StockLoader
from ..formats import FORMATS, is_gguf
from ..formats.base import Format
from ..formats.mixes import base_format
from ..formats.typical import OUTPUT_ERRORS
from ..output.layout import arranged
from ..planning.quantize import quantize
from ..planning.recommendation import RECOMMENDED, prefers_gguf
from ..planning.recommended import Recommended

_NATIVE_FIRST, _GGUF_FIRST = ("int8-convrot", "w4a8"), ("q8_0", "q4_k_m")


def advice_for(
    checkpoint: Checkpoint,
    options: Mapping[str, Any],
    gpu: Gpu | None,
    loader: StockLoader,
    is_loadable: Callable[[Format], bool],
    brief: bool = False,
) -> dict[str, Any]:
    """``options`` are the keywords for ``quantize``. Its format is listed even if it is a rare one.

    No weights are read, so the rows are for single formats even if the options have a size.
    Each row takes a whole plan, so a ``brief`` table has only the two most likely ones.
    """
    chosen = [options["format"]] if options.get("format") not in (None, RECOMMENDED) else []
    usual = [name for name in OUTPUT_ERRORS if is_loadable(FORMATS[base_format(name)])]
    if brief:
        likely = _GGUF_FIRST if prefers_gguf(checkpoint.opened, gpu) else _NATIVE_FIRST
        usual = [name for name in usual if name in likely] or usual[:1]
    plain = {**options, "gpu": gpu, "size": None, "bits": None}
    loader = loader.for_model(checkpoint.opened)
    rows, errors = [], []
    for format in dict.fromkeys(usual + chosen):
        try:
            size = _size(quantize(checkpoint, **plain | {"format": format}), loader)
        except WeightpressError as error:
            errors.append(error)
            continue
        rows.append(_row(format, size, gpu, is_text_encoder(checkpoint.opened.weights)))
    if not rows:
        raise errors[0]
    return {
        "gpu": gpu.short_name if gpu else None,
        "memory": gpu.memory if gpu else None,
        "recommendation": _recommendation(checkpoint, {**options, "gpu": gpu}, loader),
        "rows": sorted(rows, key=lambda row: (row["gguf"], -row["bytes"])),
    }


def _size(checkpoint: Checkpoint, loader: StockLoader) -> int:
    destination = checkpoint.usual_destination(loader)
    return arranged(checkpoint.plan(destination), destination).max_bytes


def _row(format: str, size: int, gpu: Gpu | None, is_encoder: bool) -> dict[str, Any]:
    is_native = gpu and not (is_gguf(format) or is_encoder) and runs_natively(FORMATS[format], gpu)
    return {
        "format": format,
        "bytes": size,
        "gguf": is_gguf(format),
        "fits": size <= gpu.room if gpu and gpu.room else None,
        "native": bool(is_native) if gpu else None,
        "typical_error": OUTPUT_ERRORS.get(format),
    }


def _recommendation(
    checkpoint: Checkpoint, options: Mapping[str, Any], loader: StockLoader
) -> dict[str, Any] | None:
    """None if a recipe or another file decides the formats."""
    requested = quantize(checkpoint, **{**options, "format": RECOMMENDED})
    if not isinstance(step := requested.steps[-1], Recommended):
        return None
    destination = requested.usual_destination(loader).for_target(step.target or "comfy")
    format, size, reason = step.choose(requested.opened, destination)
    return {"format": None if size else format, "reason": reason}
