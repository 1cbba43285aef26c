"""Which files a save makes, and what goes in each."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import limits
from .checkpoint import CONVERTED, Checkpoint
from .containers import shards, side_files
from .containers.base import Container
from .containers.folders import (
    CONFIG,
    QUANTIZATION_KEYS,
    checkpoints_in,
    is_described,
    read_config,
    stem_of,
)
from .containers.kinds import kind_of
from .containers.safetensors import SUFFIXES, Header, make_header
from .conventions.writer import Entry, Writer
from .files import absolute, identity
from .messages import PathLike, WeightpressError, explained

_FALSE_METADATA = re.compile(
    r"_quantization_metadata|quantization_config|total_size|modelspec\.hash_.*|sshs_.*_hash"
    r"|comfy\.gguf\.quant\..*",
    re.DOTALL,
)
_COMPANION = re.compile(r"[^.].*\.(json|txt|model|py|jinja|tiktoken|md)|licen[sc]e.*", re.I)
_NO_COMPANION = re.compile(r".*(\.index|quant\w*_config|quantization_map)\.json", re.I)
_LARGEST_COMPANION = 200_000_000
OTHER_MODEL_SUFFIXES = (".onnx", ".h5", ".msgpack", ".ot", ".tflite", ".ggml", ".engine")
_OTHER_SUFFIXES = (*OTHER_MODEL_SUFFIXES, ".safetensor", ".pkl", ".npz", ".zip")


@dataclass(frozen=True)
class WeightFile:
    path: Path
    entries: Sequence[Entry]
    header: Header
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Output:
    path: Path
    """The file or folder that was asked for."""
    folder: Path
    files: Sequence[WeightFile]
    documents: Mapping[Path, bytes | Path]
    """Small files, to write or to copy. An index comes last."""
    scales: WeightFile | None
    oldest_comfyui: str | None
    """The first release whose stock loaders read it."""

    @property
    def all_files(self) -> list[WeightFile]:
        return [*filter(None, [self.scales]), *self.files]

    @property
    def paths(self) -> list[Path]:
        return [*(file.path for file in self.all_files), *self.documents]

    @property
    def size(self) -> int:
        return sum(file.header.file_size for file in self.all_files)


def _default_path(checkpoint: Checkpoint, writer: Writer) -> Path:
    ending = SUFFIXES[0] if writer.for_comfyui else f"_{writer.name}"
    return checkpoint.container.path.with_name(default_name(checkpoint) + ending)


def default_name(checkpoint: Checkpoint) -> str:
    source = checkpoint.container
    return "_".join(filter(None, [stem_of(source.path), source.variant, checkpoint.label]))


def plan_output(
    checkpoint: Checkpoint, given: PathLike | None, writer: Writer, shard_size: int | None
) -> Output:
    source = checkpoint.container
    path = _default_path(checkpoint, writer) if given is None else absolute(given)
    in_folder = not path.name.lower().endswith(SUFFIXES)
    if in_folder and not path.is_dir():
        check_container(path)
    folder = path if in_folder else path.parent
    stem = _stem_in_folder(source) if in_folder else path.stem
    entries = writer.entries()
    if in_folder and not shard_size and _can_mirror(source):
        groups = _as_in_source(entries, source, stem)
    elif len(split := _by_size(entries, shard_size)) > 1:
        groups = _numbered(split, stem)
    else:
        groups = {stem + SUFFIXES[0] if in_folder else path.name: entries}
    metadata = {k: v for k, v in checkpoint.metadata.items() if not _FALSE_METADATA.fullmatch(k)}
    files = []
    for name, group in groups.items():
        tensors = (tensor for entry in group for tensor in entry.tensors())
        described = metadata | writer.metadata(group)
        files.append(WeightFile(folder / name, group, make_header(tensors, described), described))
    limits.check(sum(len(file.header.offsets) for file in files), limits.TENSORS, "tensors", path)
    limits.check(len(files), limits.SHARDS, "shards", path)
    documents = _companions(source, folder, writer.config()) if in_folder else {}
    if not in_folder and _leaves_false_config(path, checkpoint):
        documents = _rewritten_config(folder, read_config(folder), {})
    if len(files) > 1 or (in_folder and files[0].path.name != stem + SUFFIXES[0]):
        documents[folder / (stem + SUFFIXES[0] + shards.INDEX_SUFFIX)] = _index(files, metadata)
    scales = _side_file(writer.side_entries(entries), files[0])
    oldest = writer.oldest_comfyui() if len(files) == 1 else None
    return Output(path, folder, files, documents, scales, oldest)


def check_container(path: Path) -> None:
    """Refuse a name that asks for a kind of file that we do not write."""
    if not path.name.lower().endswith(SUFFIXES) and (
        kind_of(path.name) or path.suffix.lower() in _OTHER_SUFFIXES
    ):
        cause = f"weightpress does not write {path.suffix} files."
        raise WeightpressError(cause, "End the name in .safetensors.", path)


def _leaves_false_config(path: Path, checkpoint: Checkpoint) -> bool:
    """Whether a file at ``path`` replaces the model that the config beside it describes."""
    config = path.with_name(CONFIG)
    with explained("read", config):
        if not config.is_file() or identity(config) in map(identity, checkpoint.reads):
            return False
        old = [p for p in checkpoints_in(path.parent) if shards.set_name(p.name) == path.name]
        return any(map(is_described, old))


def _side_file(entries: Sequence[Entry], owner: WeightFile) -> WeightFile | None:
    tensors = (tensor for entry in entries for tensor in entry.tensors())
    metadata = {side_files.OWNER_KEY: side_files.owner_name(owner.path)}
    path = owner.path.with_name(side_files.SIDECAR)
    return WeightFile(path, entries, make_header(tensors, metadata), metadata) if entries else None


def _stem_in_folder(source: Container) -> str:
    stem = stem_of(source.index or (source.members[0].file.path if source.members else source.path))
    keeps_name = _can_mirror(source) or stem == "diffusion_pytorch_model"
    return "model" if stem == "pytorch_model" or not keeps_name else stem


def _can_mirror(source: Container) -> bool:
    return len(source.members) > 1 or source.index is not None


def _as_in_source(entries: Sequence[Entry], source: Container, stem: str) -> dict[str, list[Entry]]:
    """Each weight in the shard that it came from, under that shard's name where that is sound."""
    groups: dict[Path | None, list[Entry]] = {member.file.path: [] for member in source.members}
    for entry in entries:
        groups.get(entry.weight.path, groups[source.members[0].file.path]).append(entry)
    names = [member.file.path.name for member in source.members]
    sound = {name.lower() for name in names if name.lower().endswith(SUFFIXES)}
    if len(sound) == len(names):
        return dict(zip(names, groups.values(), strict=True))
    return _numbered(list(groups.values()), stem)


def _by_size(entries: Sequence[Entry], limit: int | None) -> list[list[Entry]]:
    groups: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if limit and groups[-1] and size + entry.nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    return groups


def _numbered(groups: Sequence[list[Entry]], stem: str) -> dict[str, list[Entry]]:
    return {shards.shard_name(stem, n, len(groups)): group for n, group in enumerate(groups, 1)}


def _index(files: Sequence[WeightFile], metadata: Mapping[str, str]) -> bytes:
    weight_map = {name: file.path.name for file in files for name in file.header.offsets}
    total = sum(file.header.file_size - len(file.header.data) for file in files)
    stamp = {"conversion": metadata[CONVERTED]} if CONVERTED in metadata else {}
    described = {"total_size": total, **stamp}
    return _json({"metadata": described, "weight_map": dict(sorted(weight_map.items()))})


def _companions(
    source: Container, folder: Path, added: Mapping[str, Any]
) -> dict[Path, bytes | Path]:
    """The model's config and tokenizer, without what describes the source's quantization."""
    found: dict[Path, bytes | Path] = {}
    if source.folder and (source.config or source.path == source.folder):
        with explained("read", source.folder):
            for path in sorted(source.folder.iterdir()):
                wanted = _COMPANION.fullmatch(path.name) and not _NO_COMPANION.fullmatch(path.name)
                if wanted and path.is_file() and path.stat().st_size <= _LARGEST_COMPANION:
                    found[folder / path.name] = path
    with explained("read", folder):
        # A config that is there already must not go on describing the earlier weights.
        config = source.config if folder / CONFIG in found else read_config(folder)
    return found | _rewritten_config(folder, config, added)


def _rewritten_config(
    folder: Path, config: Mapping[str, Any], added: Mapping[str, Any]
) -> dict[Path, bytes | Path]:
    """The folder's config with ``added`` in place of its quantization, if that is a change."""

    def plain(section: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if key not in QUANTIZATION_KEYS}

    result = {k: plain(v) if isinstance(v, dict) else v for k, v in plain(config).items()}
    result |= added
    return {folder / CONFIG: _json(result)} if result != config else {}


def _json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
