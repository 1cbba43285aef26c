"""Finding files in ComfyUI's folders. A workflow stores only names from these, never a path."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...core.base.errors import WeightpressError
from ...core.base.text import brief
from ...core.containers import pipelines, shards, side_files
from ...core.containers.base import Container
from ...core.containers.kinds import kind_of

MODEL_KINDS = ("diffusion_models", "checkpoints", "text_encoders")
"""The kinds of model folder whose stock loaders apply scales."""
_LOAD_KINDS = (*MODEL_KINDS, "diffusers", "vae", "controlnet", "clip_vision", "loras")
_OLD_NAMES = {"unet": "diffusion_models", "clip": "text_encoders"}
_KINDS_OF_PARTS = {
    "diffusion_model": "diffusion_models",
    "text_encoder": "text_encoders",
    "connectors": "text_encoders",
    "vae": "vae",
    "audio_vae": "checkpoints",
    "image_encoder": "clip_vision",
}
"""By the start of a part's name. An all-in-one file's other parts are text encoders."""
_OURS = "weightpress"
_NO_MODELS = ("custom_nodes", "configs", _OURS)


def paths_of(kind: str) -> list[Path]:
    """All folders of a kind, such as ``checkpoints``, in the order that ComfyUI searches them."""
    import folder_paths

    if kind == _OURS:
        for base in (folder_paths.models_dir, folder_paths.get_output_directory()):
            folder_paths.add_model_folder_path(_OURS, os.path.join(base, _OURS))
    return [Path(os.path.abspath(path)) for path in folder_paths.get_folder_paths(kind)]


def _files(kind: str) -> list[str]:
    import folder_paths

    listings = (folder_paths.recursive_search(str(path), [".git"])[0] for path in paths_of(kind))
    return sorted({Path(name).as_posix() for names in listings for name in names})


def checkpoints() -> list[str]:
    """Every checkpoint as ``kind/name``. A set of shards is listed once, by its first file."""
    indexes = (Path(name) for name in _files("diffusers") if name.endswith(f"/{pipelines.INDEX}"))
    return [
        f"{kind}/{name}"
        for kind in _LOAD_KINDS
        for name in shards.one_per_set(_files(kind))
        if kind_of(name) and not shards.is_index(name) and not Path(name).name.startswith(".")
        if Path(name).name not in side_files.SIDECARS and not name.endswith("_map.pt")
    ] + [f"diffusers/{index.parent.as_posix()}" for index in indexes]


def model_roots() -> dict[Path, str]:
    """Every existing folder that ComfyUI or a node pack has for models, with its kind."""
    import folder_paths

    others = [kind for kind in folder_paths.folder_names_and_paths if kind not in _NO_MODELS]
    roots: dict[Path, str] = {}
    for kind in (*_LOAD_KINDS, *others):
        for path in filter(os.path.isdir, paths_of(kind)):
            roots.setdefault(path, kind)
    return roots


def is_listed_as(path: Path, name: str) -> bool:
    """Whether Load Checkpoint finds this file by the name. Another folder's file may hide it."""
    with suppress(WeightpressError):
        return find_checkpoint(name) == path
    return False


def documents(*suffixes: str) -> list[str]:
    """The files with these suffixes in ``models/weightpress`` and ``output/weightpress``."""
    return [name for name in _files(_OURS) if name.lower().endswith(suffixes)]


def find_checkpoint(name: str) -> Path:
    kind, _, rest = name.replace("\\", "/").partition("/")
    return _find(kind if kind in _LOAD_KINDS else None, rest, name, "ComfyUI's model folders")


def find_document(name: str) -> Path:
    return _find(_OURS, name, name, "models/weightpress or output/weightpress")


def _find(kind: str | None, relative: str, name: str, where: str) -> Path:
    # A linked input is not checked against the list, so it can hold any text.
    if kind and shards.stays_inside(relative):
        for folder in paths_of(kind):
            path = below(folder, relative)
            if path.exists():
                return path
    raise WeightpressError(f"{brief(name)} is not in {where}.", "Put it there, and press R.")


def below(folder: Path, relative: str) -> Path:
    """Join a relative name to a folder. The name may use either kind of slash."""
    return folder.joinpath(*relative.replace("\\", "/").split("/"))


def save_folders() -> dict[str, tuple[str, Path]]:
    """The kind and the path of each folder to offer for saving, by label.

    Labels are stored in workflows, so they never contain a full path.
    """
    import folder_paths

    models = Path(folder_paths.models_dir)
    output = Path(folder_paths.get_output_directory())
    main, others = {}, {}
    for kind in MODEL_KINDS:
        paths = [p for p in paths_of(kind) if p.parent != models or p.name not in _OLD_NAMES]
        main[kind] = kind, paths[0]
        for path in paths[1:]:
            if path.parent == output:
                label = f"output/{path.name}"
            else:
                label = f"{kind} ({path.parent.name}/{path.name})"
            while label in others:
                label += "+"
            others[label] = kind, path
    return main | others


def kind_for(source: Container) -> str:
    """The kind of folder in which a stock loader would look for a conversion of ``source``."""
    holding = (k for k in _LOAD_KINDS if any(map(source.path.is_relative_to, paths_of(k))))
    kind = next(holding, MODEL_KINDS[0])
    if kind != "diffusers" and not source.part:
        return kind
    part = source.part or source.path.parent.name  # A pipeline has a subfolder for each model.
    kinds = (kind for start, kind in _KINDS_OF_PARTS.items() if part.startswith(start))
    return next(kinds, "text_encoders" if source.part and not source.pipeline else MODEL_KINDS[0])


def holding(path: Path) -> tuple[str, Path]:
    """The kind and the root of the model folder that a saved file is in."""
    roots = [*save_folders().values(), *((k, root) for k in _LOAD_KINDS for root in paths_of(k))]
    around = [(kind, root) for kind, root in roots if path.is_relative_to(root)]
    return max(around, key=lambda found: len(found[1].parts))


def stamp(paths: Iterable[Path]) -> str:
    """A string that changes whenever one of the files changes, appears or disappears."""
    return repr([(str(path), _size_and_time(path)) for path in paths])


def _size_and_time(path: Path) -> tuple[int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def document_stamp(*names: str | None, unset: str | None = None) -> str | float:
    """The ``stamp`` of the named documents, for a node's ``IS_CHANGED``.

    A name that is linked from another node is not known yet, and is None here. The result is then
    NaN, which never equals itself, so the node runs again.
    """
    if None in names:
        return float("nan")
    return stamp(find_document(name) for name in names if name and name != unset)
