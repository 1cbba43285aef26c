"""Assigning a path to each file of a layout, and adding the index, config and tokenizer."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..base import limits
from ..base.errors import PathLike, explained
from ..containers import shards, side_files
from ..containers.base import Container, Header
from ..containers.folders import (
    CONFIG,
    QUANTIZATION_KEYS,
    checkpoints_in,
    is_described,
    read_config,
    standard_stem,
    stem_of,
)
from ..containers.row_order import ORDER_KEY, STACKED
from ..conventions.comfy import DIFFUSERS_CONFIG, declares_for_diffusers
from ..conventions.writer import Entry
from ..disk.reader import absolute, identity
from ..weights.plan import Plan
from .layout import Layout, json_bytes

_COMPANION = re.compile(r"[^.].*\.(json|txt|model|py|jinja|tiktoken|md)|licen[sc]e.*", re.I)
_NO_COMPANION = re.compile(r".*(\.index(\.\w+)?|quant\w*_config|quantization_map)\.json", re.I)
_LARGEST_COMPANION = 200_000_000


class WeightFile(NamedTuple):
    path: Path
    entries: Sequence[Entry]
    header: Header
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Output:
    """All the files that a job will write, with their paths."""

    layout: Layout
    path: Path
    """The file or folder that was asked for."""
    folder: Path
    files: Sequence[WeightFile]
    documents: Mapping[Path, bytes | Path]
    """Small files, each with its bytes or the path to copy it from. An index comes last."""
    scales: WeightFile | None
    """The sidecar file of scales, if the convention has one."""
    reads: Sequence[Path]
    """The input files. The output must not replace any of them."""

    @property
    def all_files(self) -> list[WeightFile]:
        return [self.scales, *self.files] if self.scales else list(self.files)

    @property
    def paths(self) -> list[Path]:
        return [*(file.path for file in self.all_files), *self.documents]

    @property
    def size(self) -> int:
        """The total size in bytes of the files of weights and scales, including their headers."""
        return sum(file.header.file_size for file in self.all_files)

    @property
    def tensor_bytes(self) -> int:
        """The size without the headers, by which progress is counted."""
        return sum(entry.nbytes for file in self.all_files for entry in file.entries)


def default_name(plan: Plan) -> str:
    source = plan.container
    return "_".join(filter(None, [stem_of(source.whole), source.part, source.variant, plan.label]))


def numbered_names(stem: str) -> Iterator[str]:
    """Yield ``stem``, then ``stem_00001``, ``stem_00002`` and so on."""
    yield stem
    for number in itertools.count(1):
        yield f"{stem}_{number:05}"


def default_path(layout: Layout) -> Path:
    destination = layout.destination
    suffix = destination.kind.suffixes[0]
    ending = f"_{destination.convention.name}" if destination.folder else suffix
    return layout.plan.container.whole.with_name(default_name(layout.plan) + ending)


def place(layout: Layout, given: PathLike | None, reads: Sequence[Path]) -> Output:
    """Assign paths to the files of a layout. If ``given`` is None, they go beside the source."""
    destination, source = layout.destination, layout.plan.container
    suffix = destination.kind.suffixes[0]
    path = default_path(layout) if given is None else absolute(given)
    main = path / (_stem_in_folder(source) + suffix) if destination.folder else path
    folder = main.parent
    names = _file_names(layout, main)
    files = [WeightFile(folder / n, *file) for n, file in zip(names, layout.files, strict=True)]
    limits.check(sum(len(file.header.offsets) for file in files), limits.TENSORS, "tensors", path)
    limits.check(len(files), limits.SHARDS, "shards", path)
    documents: dict[Path, bytes | Path] = {}
    if destination.folder:
        documents = _companions(layout, folder)
    elif _leaves_false_config(path, reads):
        documents = _rewritten_config(folder, read_config(folder), {})
    if len(files) > 1 or names != [main.name]:
        documents[folder / (main.stem + suffix + shards.INDEX_SUFFIX)] = layout.index(names)
    side_file = layout.side_file(side_files.owner_name(files[0].path))
    scales = WeightFile(folder / side_files.SIDECAR, *side_file) if side_file else None
    copied = [content for content in documents.values() if isinstance(content, Path)]
    reads = [*reads, *copied, *(file.path for file in source.merged)]
    return Output(layout, path, folder, files, documents, scales, reads)


def _file_names(layout: Layout, main: Path) -> list[str]:
    """The name of each file of weights. ``main`` is the path to use if there is only one."""
    count, suffixes = len(layout.files), layout.destination.kind.suffixes
    if layout.mirrors_source:
        names = [member.file.path.name for member in layout.plan.container.members]
        # The shards of a variant get plain names, since the index and the config name no variant.
        is_variant = stem_of(layout.plan.container.members[0].file.path).startswith(f"{main.stem}.")
        usable = {name.lower() for name in names if name.lower().endswith(suffixes)}
        if len(usable) == count and not is_variant:
            return names
    elif count == 1:
        return [main.name]
    return [shards.shard_name(main.stem, number + 1, count, suffixes[0]) for number in range(count)]


def _stem_in_folder(source: Container) -> str:
    """The name under which transformers or diffusers looks for the weights."""
    first_file = source.members[0].file.path if source.members else source.path
    main = source.index or first_file
    stem = standard_stem(main) or stem_of(main)
    keeps_name = source.sharded or stem == "diffusion_pytorch_model"
    return stem if keeps_name and stem != "pytorch_model" else "model"


def _leaves_false_config(path: Path, reads: Sequence[Path]) -> bool:
    """Whether a file at ``path`` replaces the model that the config beside it describes."""
    config = path.with_name(CONFIG)
    with explained("read", config):
        if not config.is_file() or identity(config) in map(identity, reads):
            return False
        return any(map(is_described, checkpoints_in(path.parent, path.name)))


def _companions(layout: Layout, folder: Path) -> dict[Path, bytes | Path]:
    """The source's config and tokenizer files, for copying to ``folder``.

    The config is changed so that it describes the new weights.
    """
    source = layout.plan.container
    documents: dict[Path, bytes | Path] = {}
    if source.folder and (source.config or source.path == source.folder):
        with explained("read", source.folder):
            for path in sorted(source.folder.iterdir()):
                wanted = _COMPANION.fullmatch(path.name) and not _NO_COMPANION.fullmatch(path.name)
                if wanted and path.is_file() and path.stat().st_size <= _LARGEST_COMPANION:
                    documents[folder / path.name] = path
    with explained("read", folder):
        # If the folder has a config already, it must stop describing the weights it had before.
        config = source.config if folder / CONFIG in documents else read_config(folder)
    added = dict(layout.config)
    if declares_for_diffusers(layout.plan, layout.destination.convention):
        added |= DIFFUSERS_CONFIG
    # The maker's class would tell other readers that the rows have the maker's order.
    is_reordered = layout.plan.metadata.get(ORDER_KEY) == STACKED
    dropped = ["_class_name"] if is_reordered else []
    return documents | _rewritten_config(folder, config, added, dropped)


def _rewritten_config(
    folder: Path, config: Mapping[str, Any], added: Mapping[str, Any], dropped: Sequence[str] = ()
) -> dict[Path, bytes | Path]:
    """The new ``config.json``, with ``added`` in place of its quantization settings.

    The keys in ``dropped`` are left out. The result is empty if that changes nothing.
    """

    def without_quantization(section: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if key not in QUANTIZATION_KEYS}

    result = {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in without_quantization(config).items()
        if key not in dropped
    }
    result |= added
    return {folder / CONFIG: json_bytes(result)} if result != config else {}
