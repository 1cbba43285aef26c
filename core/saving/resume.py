"""Checking whether a shard that a killed run finished can be reused by this run."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

from ...kernels.numbers import Loss
from ..containers.base import Container
from ..output.files import WeightFile
from .measurements import LoraSurvival, Measured


def fingerprints(files: Iterable[WeightFile], source: Container, backend: str) -> dict[Path, str]:
    """For each file, a digest of everything that determines its bytes.

    The result is empty for a model in ComfyUI's memory, because a later run cannot check that its
    values are the same.
    """
    if source.loaded:
        return {}
    opened_with = source.source_layout, source.weights_key, source.quantization_configs
    shared = _source_code(), backend, source.files, opened_with
    return {file.path: _digest(shared, file) for file in files}


def _digest(shared: object, file: WeightFile) -> str:
    digest = hashlib.sha256(ascii(shared).encode() + file.header.data)
    for entry in file.entries:
        digest.update(ascii((entry.weight.fingerprint, entry.extras)).encode())
    return digest.hexdigest()


def recorded(measured: Mapping[str, Measured]) -> dict[str, Any]:
    """The measurements as JSON data, to store with a finished shard."""
    return {name: astuple(figures) for name, figures in measured.items()}


def restored(result: Mapping[str, Any]) -> dict[str, Measured]:
    """The inverse of ``recorded``."""
    return {
        name: Measured(Loss(*loss), amax, LoraSurvival(*survival))
        for name, (loss, amax, survival) in result.items()
    }


@cache
def _source_code() -> str:
    """A digest of weightpress's source code, which can change without a new version number."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for package in ("core", "kernels"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
