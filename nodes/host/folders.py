"""ComfyUI's folders. A workflow holds only names from these lists, never a path."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from ...core.base.errors import WeightpressError
from ...core.base.text import brief
from ...core.containers import shards, side_files
from ...core.containers.kinds import kind_of

MODEL_KINDS = ("diffusion_models", "checkpoints", "text_encoders")
"""Where the stock loaders that honour scales look."""
_LOAD_KINDS = (*MODEL_KINDS, "diffusers", "vae", "controlnet", "clip_vision", "loras")
_OLD_NAMES = {"unet": "diffusion_models", "clip": "text_encoders"}
_OURS = "weightpress"


def paths_of(kind: str) -> list[Path]:
    import folder_paths

    if kind == _OURS:
        for base in (folder_paths.models_dir, folder_paths.get_output_directory()):
            folder_paths.add_model_folder_path(_OURS, os.path.join(base, _OURS))
    return [Path(os.path.abspath(path)) for path in folder_paths.get_folder_paths(kind)]


def _files(kind: str) -> list[str]:
    import folder_paths

    found = (folder_paths.recursive_search(str(path), [".git"])[0] for path in paths_of(kind))
    return sorted({Path(name).as_posix() for names in found for name in names})


def checkpoints() -> list[str]:
    """Every checkpoint as ``kind/name``; a set of shards once, by its first file."""
    return [
        f"{kind}/{name}"
        for kind in _LOAD_KINDS
        for name in shards.one_per_set(_files(kind))
        if kind_of(name) and not shards.is_index(name) and not Path(name).name.startswith(".")
        if Path(name).name not in side_files.SIDECARS and not name.endswith("_map.pt")
    ]


def documents(*suffixes: str) -> list[str]:
    return [name for name in _files(_OURS) if name.lower().endswith(suffixes)]


def find_checkpoint(name: str) -> Path:
    kind, _, rest = name.replace("\\", "/").partition("/")
    return _find(kind if kind in _LOAD_KINDS else None, rest, name, "ComfyUI's model folders")


def find_document(name: str) -> Path:
    return _find(_OURS, name, name, "models/weightpress or output/weightpress")


def _find(kind: str | None, relative: str, name: str, where: str) -> Path:
    # A linked input is not checked against the list, so it can hold any text.
    for folder in paths_of(kind) if kind and shards.stays_inside(relative) else ():
        if (path := below(folder, relative)).exists():
            return path
    raise WeightpressError(f"{brief(name)} is not in {where}.", "Put it there, and press R.")


def below(folder: Path, relative: str) -> Path:
    return folder.joinpath(*relative.replace("\\", "/").split("/"))


def save_folders() -> dict[str, tuple[str, Path]]:
    """The kind and the path of each folder to offer, under labels that hold no whole path."""
    import folder_paths

    models, output = Path(folder_paths.models_dir), Path(folder_paths.get_output_directory())
    main, others = {}, {}
    for kind in MODEL_KINDS:
        paths = [p for p in paths_of(kind) if p.parent != models or p.name not in _OLD_NAMES]
        main[kind] = kind, paths[0]
        for path in paths[1:]:
            label = f"{kind} ({path.parent.name}/{path.name})"
            label = f"output/{path.name}" if path.parent == output else label
            while label in others:
                label += "+"
            others[label] = kind, path
    return main | others


def kind_for(source: Path) -> str:
    """The kind of folder in which a stock loader would look for what is made of ``source``."""
    holding = (kind for kind in _LOAD_KINDS if any(map(source.is_relative_to, paths_of(kind))))
    kind = next(holding, MODEL_KINDS[0])
    if kind != "diffusers":
        return kind
    part = source.parent.name  # A pipeline keeps each of its models in a subfolder.
    parts = {"text_encoder": "text_encoders", "vae": "vae", "image_encoder": "clip_vision"}
    return next((kind for name, kind in parts.items() if part.startswith(name)), MODEL_KINDS[0])


def stamp(paths: Iterable[Path]) -> str:
    """Changes whenever one of the files does."""
    found = ((path, path.stat() if path.exists() else None) for path in paths)
    return repr([(str(path), s and (s.st_size, s.st_mtime_ns)) for path, s in found])


def document_stamp(*names: str | None, unset: str | None = None) -> str | float:
    """The stamp of some documents, for a node's ``IS_CHANGED``.

    A name that comes over a wire is not known yet. Then this is NaN, which never equals itself.
    """
    if None in names:
        return float("nan")
    return stamp(find_document(name) for name in names if name and name != unset)
