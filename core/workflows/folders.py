"""ComfyUI's model folders, which are the only places where a workflow can name a file."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..base.errors import WeightpressError
from ..containers.shards import stays_inside
from ..disk.documents import parse_yaml, read_text
from .loaders import LOADERS

KINDS = sorted({kind for loader in LOADERS.values() for kind in loader.files.values()})
_OLD_NAMES = {"unet": "diffusion_models", "clip": "text_encoders"}
_SUBFOLDERS = {
    "diffusion_models": ("unet", "diffusion_models"),
    "text_encoders": ("text_encoders", "clip"),
    "controlnet": ("controlnet", "t2i_adapter"),
}
_IN_OUTPUT = "checkpoints", "clip", "vae", "diffusion_models", "loras"
_TRUE = "true", "yes", "on"


@dataclass(frozen=True)
class ModelFolders:
    roots: Mapping[str, Sequence[Path]]
    """The folders of each kind, in the order that ComfyUI searches them."""
    inputs: Path | None = None
    """ComfyUI's input folder, where the pictures lie that a workflow starts from."""

    def find(self, kind: str, name: str) -> Path | None:
        """The file that a loader would open. The name may have either kind of slash."""
        return _first_file(self.roots.get(kind, ()), name)

    def find_input(self, name: str) -> Path | None:
        return _first_file([self.inputs] if self.inputs else [], name.removesuffix(" [input]"))


def _first_file(roots: Sequence[Path], name: str) -> Path | None:
    parts = name.replace("\\", "/").split("/")
    paths = (root.joinpath(*parts) for root in roots if stays_inside(name))
    return next(filter(os.path.isfile, paths), None)


def model_folders(comfyui: Path | None, models: Path | None) -> ModelFolders:
    """The folders of a bare ``models`` folder, and then those of a ComfyUI."""
    roots: dict[str, list[Path]] = defaultdict(list)
    for given in filter(None, (comfyui, models)):
        if not os.path.isdir(given):
            raise WeightpressError("there is no such folder.", "Check the path.", given)
    for base in filter(None, (models, comfyui and comfyui / "models")):
        for kind in KINDS:
            roots[kind] += [base / name for name in _SUBFOLDERS.get(kind, (kind,))]
    if comfyui:
        if os.path.isfile(extra := comfyui / "extra_model_paths.yaml"):
            _add_extra_paths(extra, roots)
        for name in _IN_OUTPUT:
            roots[_OLD_NAMES.get(name, name)].append(comfyui / "output" / name)
    if not any(os.path.isdir(root) for listed in roots.values() for root in listed):
        remedy = "Give {comfyui} the folder that holds main.py, or {models} its models folder."
        cause = "it has no model folders, such as checkpoints or diffusion_models."
        raise WeightpressError(cause, remedy, models or comfyui)
    return ModelFolders(roots, comfyui and comfyui / "input")


def _add_extra_paths(file: Path, roots: dict[str, list[Path]]) -> None:
    for name, section in parse_yaml(read_text(file), "it", file).items():
        section = section or {}
        if not (isinstance(section, dict) and all(isinstance(v, str) for v in section.values())):
            cause = f"its section {name!r} does not give each folder as text."
            raise WeightpressError(cause, "Correct it.", file)
        base = os.path.expandvars(os.path.expanduser(section.get("base_path", "")))
        is_first = section.get("is_default", "").lower() in _TRUE
        for key, lines in section.items():
            if (kind := _OLD_NAMES.get(key, key)) in KINDS:
                for line in filter(None, lines.split("\n")):
                    path = Path(os.path.abspath(file.parent / base / line))
                    roots[kind].insert(0 if is_first else len(roots[kind]), path)
