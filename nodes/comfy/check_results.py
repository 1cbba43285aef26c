"""Remembering what the check of the GPU found, for that GPU, torch and comfy-kitchen."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from ...core.base.errors import WeightpressError
from ...core.disk.documents import read_json
from ...core.disk.staging import write_file
from ...core.hardware.gpus import Gpu


class FormatResult(NamedTuple):
    speed: float | None
    """As a multiple of the speed of 16 bits, or None if the format failed."""
    failure: str | None = None


def remember(gpu: Gpu, results: Mapping[str, FormatResult]) -> None:
    speeds = {format: result.speed for format, result in results.items()}
    with write_file(_path()) as sink:
        sink.write(0, json.dumps(_remembered() | {_key(gpu): speeds}, indent=2).encode())


def with_results(gpu: Gpu) -> Gpu:
    """The GPU with what its check found in place of what the tables say, if it was checked."""
    if not isinstance(found := _remembered().get(_key(gpu)), dict):
        return gpu
    speeds = {
        name: speed for name, speed in found.items() if isinstance(speed, float) and speed > 0
    }
    failing = (gpu.failing - speeds.keys()) | {name for name in found if found[name] is None}
    return gpu._replace(speeds=tuple(speeds.items()), failing=frozenset(failing))


def _key(gpu: Gpu) -> str:
    import torch

    return (
        f"{gpu.name}, torch {torch.__version__}, comfy-kitchen {metadata.version('comfy-kitchen')}"
    )


def _path() -> Path:
    import folder_paths

    return Path(folder_paths.get_user_directory()) / "weightpress" / "gpu_checks.json"


def _remembered() -> dict[str, object]:
    try:
        return read_json(_path(), "the results")
    except WeightpressError:  # It is missing or damaged, and the check can simply be run again.
        return {}
