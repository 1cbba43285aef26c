"""Containers: finding the files of a checkpoint, reading their headers, and writing new headers.

``kinds.py`` lists the kinds of file that can be read, and those that can be written.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ..base import limits
from ..base.errors import Message, PathLike, WeightpressError, explained
from ..base.text import some
from ..disk.reader import absolute
from . import folders, pipelines, row_order, shards
from .base import Container, ContainerFile
from .kinds import kind_by_content, read_file
from .zero_runs import with_zero_runs


class Location(NamedTuple):
    """The files of one checkpoint, with its index and the index's map from tensor to file."""

    files: list[Path]
    index_file: Path | None
    weight_map: dict[str, Path]


def locate(path: Path) -> Location:
    """Find the files of the checkpoint at ``path``: a file, a shard, an index or a folder."""
    if not path.exists():
        raise WeightpressError("there is no such file or folder.", "Check the path.", path)
    if path.is_dir():
        path = folders.main_file(path)
    elif not path.is_file():
        raise WeightpressError("it is a pipe or a device.", "Give a file.", path)
    names = [path.name] if shards.is_index(path.name) else shards.index_names(path.name)
    for index in filter(Path.is_file, map(path.with_name, names)):
        weight_map = shards.read_weight_map(index)
        files = sorted(set(weight_map.values()))
        if path == index or path in files:
            return Location(files, index, weight_map)
    return Location(shards.numbered_set(path), None, {})


def open_container(
    given: PathLike, source_layout: str | None = None, weights_key: str | None = None
) -> Container:
    """Read the headers of a checkpoint's files, and the configs and scales that belong to it."""
    path = absolute(given)
    with explained("read", path):
        files, index, weight_map = locate(path)
        if missing := [file.name for file in files if not file.is_file()]:
            cause = f"{len(missing)} of its {len(files)} shards are missing: {some(missing)}."
            raise WeightpressError(cause, "Download them into the same folder.", path)
        members = _read_members(files, weights_key)
        shards.check_set(members, weight_map, index)
        main = index or files[0]
        owns_folder = path.is_dir() or folders.owns_folder(main)
        described = folders.is_described(main)
        warnings = [] if described else _unused_configs(main)
        members[0] = members[0]._replace(notes=(*members[0].notes, *warnings))
        in_pipeline = pipelines.is_pipeline(main.parent.parent)
        container = Container(
            kind_by_content(files[0]),
            path,
            with_zero_runs(members),
            index,
            folder=main.parent if owns_folder else None,
            config=folders.read_config(main.parent) if owns_folder else {},
            quantization_configs=folders.quantization_configs(main.parent) if described else (),
            scales=folders.side_scales(files[0], described),
            weights_key=weights_key,
            source_layout=source_layout,
            pipeline=main.parent.parent if owns_folder and in_pipeline else None,
        )
        return row_order.with_findings(container)


def _unused_configs(main: Path) -> list[Message]:
    """Warn if ``main`` may need the folder's quantization config, which is not applied to it."""
    try:
        configs = folders.quantization_configs(main.parent)
    except WeightpressError:
        return []
    if not configs or folders.is_self_contained(main):
        return []
    cause = f"it is not applied to {main.name}, since it could describe other models beside it too."
    remedy = "If it is for this model, put the two in a folder of their own."
    return [Message(cause, remedy, configs[0][0])]


def _read_members(files: list[Path], weights_key: str | None) -> list[ContainerFile]:
    members, count = [], 0
    for file in files:
        members.append(read_file(file, weights_key))
        count += len(members[-1].tensors)
        limits.check(count, limits.TENSORS, "tensors", file)
    return members
