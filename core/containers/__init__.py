"""Where the bytes are: finds the files of a checkpoint and reads their headers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import limits
from ..documents import read_json
from ..files import absolute
from ..messages import PathLike, WeightpressError, explained, some
from . import ggufs, pickles, safetensors, shards, side_files
from .base import Container, Member


class Kind(NamedTuple):
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    read: Callable[[Path], Member]


KINDS = {
    "safetensors": Kind(safetensors.SUFFIXES, (), safetensors.read_member),
    "gguf": Kind(ggufs.SUFFIXES, (b"GGUF",), ggufs.read_member),
    "pickle": Kind(pickles.SUFFIXES, (b"PK\3\4", b"\x80\2\x8a\n"), pickles.read_member),
}
"""In order of preference, for a folder that holds one model in several."""

STANDARD_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")
MODELOPT_CONFIG = "hf_quant_config.json"
DESCRIPTIONS = ("config.json", MODELOPT_CONFIG, *side_files.SIDECARS)


class Location(NamedTuple):
    files: list[Path]
    index_file: Path | None
    weight_map: dict[str, Path]


def kind_of(name: str) -> str | None:
    whole = shards.set_name(name).lower()
    return next((key for key, kind in KINDS.items() if whole.endswith(kind.suffixes)), None)


def stem_of(path: Path) -> str:
    """A checkpoint's name, without shard numbers or extension."""
    return path.name if path.is_dir() else Path(shards.set_name(path.name)).stem


def locate(path: Path) -> Location:
    """The files that make up the checkpoint at a file, a shard, an index or a folder."""
    if not path.exists():
        raise WeightpressError("there is no such file or folder.", "Check the path.", path)
    if path.is_dir():
        path = _main_file(path)
    elif not path.is_file():
        raise WeightpressError("it is a pipe or a device.", "Give a file.", path)
    index = path.with_name(shards.set_name(path.name) + shards.INDEX_SUFFIX)
    index = path if shards.is_index(path.name) else index
    if path == index or (path.name != shards.set_name(path.name) and index.is_file()):
        weight_map = shards.read_weight_map(index)
        files = sorted(set(weight_map.values()))
        if path == index or path in files:
            return Location(files, index, weight_map)
    return Location(shards.numbered_set(path), None, {})


def open_container(given: PathLike) -> Container:
    path = absolute(given)
    with explained("read", path):
        files, index, weight_map = locate(path)
        if missing := [file.name for file in files if not file.is_file()]:
            cause = f"{len(missing)} of its {len(files)} shards are missing: {some(missing)}."
            raise WeightpressError(cause, "Download them into the same folder.", path)
        kind = _kind_by_content(files[0])
        members = tuple(_read_members(kind, files))
        shards.check_set(members, weight_map, index)
        folder = _own_folder(path, index or files[0])
        scales = _side_scales(files[0], folder)
        return Container(kind, path, members, index, folder, _config(folder), scales)


def _read_members(kind: str, files: list[Path]) -> Iterator[Member]:
    count = 0
    for file in files:
        member = KINDS[kind].read(file)
        limits.check(count := count + len(member.tensors), limits.TENSORS, "tensors", file)
        longest = max(member.tensors, key=len, default="")
        limits.check(len(longest), limits.NAME_LENGTH, "characters", file, f"{longest[:60]}...")
        yield member


def read_file(path: Path) -> Member:
    with explained("read", path):
        return next(_read_members(_kind_by_content(path), [path]))


def _kind_by_content(path: Path) -> str:
    """Files get renamed, so the first bytes count for more than the extension."""
    with path.open("rb") as handle:
        opening = handle.read(9)
    by_magic = (name for name, kind in KINDS.items() if opening.startswith(kind.magic))
    by_name = None if opening[4:] == b"\0\0\0\0{" else kind_of(path.name)
    return next(by_magic, by_name or "safetensors")


def _config(folder: Path | None) -> dict[str, Any]:
    if folder is None:
        return {}
    path = folder / "config.json"
    config = read_json(path, "the config") if path.is_file() else {}
    if (folder / MODELOPT_CONFIG).is_file() and not config.get("quantization_config"):
        config["quantization_config"] = {"quant_method": "modelopt"}
    return config


def _side_scales(weights: Path, own_folder: Path | None) -> Member | None:
    for path in side_files.candidates(weights):
        owned = own_folder is not None or path == side_files.map_file(weights)
        if owned or path.name == side_files.SIDECAR:
            member = read_file(path)
            owner = member.metadata.get(side_files.OWNER_KEY)
            if owner == side_files.owner_name(weights) or (owned and not _names_other(path, owner)):
                return member
    return None


def sidecar_owners(sidecar: Path) -> set[str]:
    """The checkpoints beside a file of scales that would be read with it."""
    paths = (sidecar.with_name(name) for name in _checkpoints_in(sidecar.parent))
    found = {path: _side_scales(path, _own_folder(path, path)) for path in paths}
    return {
        shards.set_name(p.name) for p, side in found.items() if side and side.file.path == sidecar
    }


def _names_other(sidecar: Path, owner: str | None) -> bool:
    return owner in [shards.set_name(name) for name in _checkpoints_in(sidecar.parent)]


def _checkpoints_in(folder: Path) -> list[str]:
    """One name for each checkpoint: its index if it has one, else its first file."""
    names = [entry.name for entry in folder.iterdir() if kind_of(entry.name)]
    names = [name for name in names if not name.startswith(".") and not (folder / name).is_dir()]
    names = [name for name in names if not side_files.is_side_file(folder / name)]
    indexed = {shards.set_name(name) for name in names if shards.is_index(name)}
    return [
        name
        for name in shards.one_per_set(names)
        if shards.is_index(name) or shards.set_name(name) not in indexed
    ]


def _main_file(folder: Path) -> Path:
    found = _checkpoints_in(folder)
    for kind in KINDS:
        names = [name for name in found if kind_of(name) == kind]
        standard = [name for name in names if stem_of(folder / name) in STANDARD_STEMS]
        names = standard or [name for name in names if shards.is_index(name)] or names
        if len(names) > 1:
            cause = f"the folder holds several checkpoints: {some(names)}."
            raise WeightpressError(cause, "Name one of them.", folder)
        if names:
            return folder / names[0]
    remedy = "Name a model file, or the subfolder that holds one."
    inner = [path.name for path in sorted(folder.iterdir()) if path.is_dir()]
    cause = "the folder holds no checkpoint" + (
        f", only folders: {some(inner, 8)}." if inner else "."
    )
    raise WeightpressError(cause, remedy, folder)


def _own_folder(path: Path, main: Path) -> Path | None:
    """In a folder of many models, a ``config.json`` is nobody's in particular."""
    if path.is_dir() or stem_of(main) in STANDARD_STEMS:
        return main.parent
    described = any((main.parent / name).is_file() for name in DESCRIPTIONS)
    # What was converted from it lies beside it as X_bf16 and so on, and does not count.
    ours = f"{stem_of(main)}_"
    alone = described and sum(not n.startswith(ours) for n in _checkpoints_in(main.parent)) == 1
    return main.parent if alone else None
