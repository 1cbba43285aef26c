"""A diffusers pipeline: a folder with ``model_index.json``, and a subfolder for each part."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..base.errors import WeightpressError
from ..disk.documents import read_json
from .base import Container
from .folders import checkpoints_in

INDEX = "model_index.json"
DIFFUSION_MODELS = ("transformer", "transformer_2", "unet")


def is_pipeline(folder: Path) -> bool:
    """A partial download may lack the index. A file beside the parts does not hide them."""
    if (folder / INDEX).is_file():
        return True
    has_part = any((folder / name / "config.json").is_file() for name in DIFFUSION_MODELS)
    return has_part and not (folder / "config.json").is_file()


def parts_of(pipeline: Path) -> dict[str, Path]:
    """The subfolders that hold weights, by name."""
    folders = (path for path in sorted(pipeline.iterdir()) if path.is_dir())
    return {f.name: f for f in folders if not f.name.startswith(".") and checkpoints_in(f)}


def diffusion_models_of(pipeline: Path) -> list[str]:
    """List the parts that are diffusion models. Wan 2.2 has two.

    Raise if only some of them have weights, so that half a pipeline is not taken for the whole.
    """
    present = [name for name in parts_of(pipeline) if name in DIFFUSION_MODELS]
    if present:
        for name in DIFFUSION_MODELS:
            if name not in present:
                check_not_missing(pipeline, name)
    return present


def check_not_missing(pipeline: Path, part: str) -> None:
    """Raise if the pipeline should have weights for this part, which has none."""
    if listed_class(pipeline, part) or (pipeline / part / "config.json").is_file():
        cause = f"the weights of its part {part} are missing."
        remedy = "Finish the download, or name another part in {part}."
        raise WeightpressError(cause, remedy, pipeline)


def class_of(container: Container) -> str | None:
    """The model's class in diffusers, from its config or else from its pipeline's index."""
    if isinstance(name := container.config.get("_class_name"), str):
        return name
    if container.folder is None or container.config:
        return None
    return listed_class(container.pipeline, container.folder.name)


def listed_class(pipeline: Path | None, part: str) -> str | None:
    """The class that the pipeline's index gives for a part, or None if it lists no such part."""
    match document_in(pipeline, INDEX).get(part):
        case [_, str(name), *_]:
            return name
    return None


def document_in(pipeline: Path | None, name: str) -> dict[str, Any]:
    """One of the pipeline's JSON files. It is empty if there is no such file, or no pipeline."""
    if pipeline is None or not (pipeline / name).is_file():
        return {}
    return read_json(pipeline / name, "the config")
