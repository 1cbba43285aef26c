"""Sharded checkpoints, whose files are listed in an index or named like ``X-00001-of-00004``."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from ..base import limits
from ..base.errors import DOWNLOAD_AGAIN, WeightpressError
from ..base.text import brief
from ..disk.documents import normalize_keys, read_json
from .base import ContainerFile

INDEX_SUFFIX = ".index.json"
_VARIANT_INDEX = re.compile(
    r"(?P<stem>.*)(?P<suffix>\.safetensors|\.bin)"
    r"(?:\.index(?P<after>\.\w+)|(?P<before>\.\w+)\.index)\.json"
)
"""The two names that diffusers has given to the index of a variant such as ``fp16``."""
_NUMBERED = re.compile(
    r"(?P<stem>.*?)(?P<number>\d{1,6})(?:-of-|_of_)(?P<count>\d{1,6})"
    r"(?P<suffix>(?:\.\w+)+|(?<=\d{5})\D.*\.\w+)"
)
"""A shard's name, such as ``X-1-of-4.bin``. After a five-digit count, more text may follow."""


def is_index(name: str) -> bool:
    return name.lower().endswith(INDEX_SUFFIX) or bool(_VARIANT_INDEX.fullmatch(name))


def index_names(shard: str) -> list[str]:
    """The names that the index of this shard may have. Empty if the name is not a shard's."""
    whole = unsharded_name(shard)
    if whole == shard:
        return []
    names = [whole + INDEX_SUFFIX]
    if match := re.fullmatch(r"(.*)(\.\w+)(\.\w+)", whole):
        stem, variant, suffix = match.groups()
        names += [f"{stem}{suffix}.index{variant}.json", f"{stem}{suffix}{variant}.index.json"]
    return names


def shard_name(stem: str, number: int, count: int, suffix: str) -> str:
    return f"{stem}-{number:05}-of-{count:05}{suffix}"


def unsharded_name(name: str) -> str:
    """Remove shard numbers or the index suffix: ``X-00001-of-00004.bin`` gives ``X.bin``."""
    if variant := _VARIANT_INDEX.fullmatch(name):
        return variant["stem"] + (variant["before"] or variant["after"]) + variant["suffix"]
    if is_index(name):
        return name[: -len(INDEX_SUFFIX)]
    match = _NUMBERED.fullmatch(name)
    if not match:
        return name
    return (match["stem"].rstrip("-_.") or "model") + match["suffix"]


def one_per_set(names: Iterable[str]) -> list[str]:
    """Sort ``names``, and keep only the first file of each numbered set."""
    firsts: dict[object, str] = {}
    for name in sorted(names):
        match = _NUMBERED.fullmatch(name)
        firsts.setdefault(match.group("stem", "count", "suffix") if match else name, name)
    return list(firsts.values())


def numbered_set(path: Path) -> list[Path]:
    """Every file of the set that ``path`` belongs to; only ``path`` if it is not numbered."""
    match = _NUMBERED.fullmatch(path.name)
    if not match:
        return [path]

    def sibling(number: int) -> Path:
        digits = str(number).zfill(len(match["number"]))
        return path.with_name(f"{match['stem']}{digits}{path.name[match.end('number') :]}")

    count = int(match["count"])
    limits.check(max(count, int(match["number"])), limits.SHARDS, "shards", path)
    if sibling(0).exists():
        # Some sets count from 0. In some of those, "of-N" is the last number and not the count.
        last = count if sibling(count).exists() else count - 1
        return [sibling(number) for number in range(last + 1)]
    return [sibling(number) for number in range(1, max(count, int(match["number"])) + 1)]


def read_weight_map(index: Path) -> dict[str, Path]:
    """Read an index, and return the path of the shard that holds each tensor."""
    weight_map = normalize_keys(read_json(index, "the index"), "the index", index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise WeightpressError("the index has no weight_map.", DOWNLOAD_AGAIN, index)
    limits.check(len(weight_map), limits.TENSORS, "tensors", index)
    files: dict[str, Path] = {}
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or (name not in files and not stays_inside(name)):
            cause = f"the index puts it in {brief(name)}, which is not a file in its own folder."
            raise WeightpressError(cause, DOWNLOAD_AGAIN, index, tensor)
        if name not in files:
            files[name] = index.parent.joinpath(*PureWindowsPath(name).parts)
            limits.check(len(files), limits.SHARDS, "shards", index)
    return {tensor: files[name] for tensor, name in weight_map.items()}


def stays_inside(name: str) -> bool:
    """Whether a relative path stays inside its folder, by the rules of both Windows and POSIX."""
    path = PureWindowsPath(name)
    plain = name.isprintable() and ":" not in name and not path.anchor
    return plain and bool(path.parts) and all(part.strip(". ") for part in path.parts)


def check_set(
    members: Sequence[ContainerFile], weight_map: dict[str, Path], index: Path | None
) -> None:
    """Raise if a tensor is in two shards, or if the index lists one that is in no shard."""
    holders: dict[str, Path] = {}
    for member in members:
        for name in member.tensors:
            if holders.setdefault(name, member.file.path) != member.file.path:
                cause = f"it is also in {holders[name].name}: the shards are not of one set."
                raise WeightpressError(cause, DOWNLOAD_AGAIN, member.file.path, name)
    for name, path in weight_map.items():
        if name not in holders:
            cause = f"the index puts it in {path.name}, but no shard holds it."
            raise WeightpressError(cause, DOWNLOAD_AGAIN, index, name)
