"""Checking whether a shard that a killed run finished can be reused by this run."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest

from ...kernels.numbers import Loss
from ..disk.tensors import BytesTensor
from ..output.files import WeightFile
from ..weights.plan import Plan
from .stats import EncodingStats, LayerStats, LoraSurvival


def fingerprints(files: Iterable[WeightFile], plan: Plan, backend: str) -> dict[Path, str]:
    """For each file, a digest of everything that determines its bytes.

    The result is empty for a model in ComfyUI's memory, because a later run cannot check that its
    values are the same.
    """
    source = plan.container
    if source.loaded:
        return {}
    opened_with = source.source_layout, source.weights_key, source.quantization_configs
    shared = _source_code(), backend, source.files, opened_with, plan.loras
    return {file.path: _digest(shared, file) for file in files}


def _digest(shared: object, file: WeightFile) -> str:
    digest = hashlib.sha256(ascii(shared).encode() + file.header.data)
    for entry in file.entries:
        tensors = [*entry.weight.source_tensors, *entry.extras.values()]
        stamps = [
            xxh3_128_digest(t.data) if isinstance(t, BytesTensor) else t.extents for t in tensors
        ]
        digest.update(ascii((entry.weight.fingerprint, stamps)).encode())
    return digest.hexdigest()


def recorded(stats: EncodingStats) -> dict[str, Any]:
    """The measurements as JSON data, to store with a finished shard."""
    layers = {name: astuple(layer) for name, layer in stats.layers.items()}
    return {"layers": layers, "not_finite": stats.not_finite}


def restored(result: Mapping[str, Any]) -> EncodingStats:
    """The inverse of ``recorded``."""
    stats = EncodingStats()
    stats.not_finite = result["not_finite"]
    for name, (loss, amax, survival) in result["layers"].items():
        stats.layers[name] = LayerStats(Loss(*loss), amax, LoraSurvival(*survival))
    return stats


@cache
def _source_code() -> str:
    """A digest of weightpress's source code, which can change without a new version number."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for package in ("core", "kernels"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
