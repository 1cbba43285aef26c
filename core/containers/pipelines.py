"""A diffusers pipeline: a folder with ``model_index.json``, and a subfolder for each part."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..disk.documents import read_json
from .folders import checkpoints_in

INDEX = "model_index.json"
_DIFFUSION_MODELS = ("transformer", "transformer_2", "unet")


def is_pipeline(folder: Path) -> bool:
    """A partial download may lack the index. A file beside the parts does not hide them."""
    if (folder / INDEX).is_file():
        return True
    has_part = any((folder / name / "config.json").is_file() for name in _DIFFUSION_MODELS)
    return has_part and not (folder / "config.json").is_file()


def parts_of(pipeline: Path) -> dict[str, Path]:
    """The subfolders that hold weights, by name."""
    folders = (path for path in sorted(pipeline.iterdir()) if path.is_dir())
    return {f.name: f for f in folders if not f.name.startswith(".") and checkpoints_in(f)}


def diffusion_models_of(pipeline: Path) -> list[str]:
    """The names of the parts that are diffusion models. Wan 2.2 has two."""
    return [name for name in parts_of(pipeline) if name in _DIFFUSION_MODELS]


def document_in(pipeline: Path | None, name: str) -> dict[str, Any]:
    """One of the pipeline's JSON files. It is empty if there is no such file, or no pipeline."""
    if pipeline is None or not (pipeline / name).is_file():
        return {}
    return read_json(pipeline / name, "the config")
