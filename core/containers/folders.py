"""Finding the checkpoints in a folder, and deciding which one its config and scales belong to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..base.dtypes import BITS
from ..base.errors import WeightpressError
from ..base.text import some
from ..disk.documents import read_json
from ..disk.reader import InputFile
from . import shards, side_files
from .base import ContainerFile
from .kinds import KINDS, kind_of, read_file

STANDARD_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")
CONFIG = "config.json"
QUANTIZATION_CONFIGS = ("hf_quant_config.json", "quantization_config.json")
"""The files in which ModelOpt and SDNQ describe a quantization."""
DESCRIPTIONS = (CONFIG, *QUANTIZATION_CONFIGS, *side_files.SIDECARS)
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
"""The keys of ``config.json`` that describe a quantization."""
_REMEMBERED = 4096
"""The size of the caches, which let a batch examine each folder once and not once per input."""
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.\w+")


def stem_of(path: Path) -> str:
    """A checkpoint's name, without shard numbers or extension."""
    return path.name if path.is_dir() else Path(shards.unsharded_name(path.name)).stem


def standard_stem(path: Path) -> str | None:
    """The name that a library gave the checkpoint, without a variant such as ``.fp16``, or None."""
    stem = stem_of(path).partition(".")[0]
    return stem if stem in STANDARD_STEMS else None


def checkpoints_in(folder: Path, named: str | None = None) -> list[Path]:
    """List one path for each checkpoint in the folder: its index, or else its first file.

    With ``named``, only the checkpoints that have this name without shard numbers are listed.
    """
    found = {name: whole for name, whole in _weight_files(folder) if named in (None, whole)}
    indexes = sorted(n for n, whole in found.items() if n != whole and shards.is_index(n))
    indexed = {found[index] for index in indexes}
    single = [name for name, whole in found.items() if name == whole]
    numbered = shards.one_per_set(name for name, whole in found.items() if name != whole)
    others = [folder / name for name in sorted(single + numbered) if found[name] not in indexed]
    if indexes and others:
        listed = {path for index in indexes for path in files_of(folder / index)}
        others = [path for path in others if path not in listed]
    return [*(folder / index for index in indexes), *others]


def _weight_files(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the name of each file of weights and each index, with the name of its checkpoint."""
    with os.scandir(folder) as entries:
        for entry in entries:
            whole = _checkpoint_name(entry.name)
            if whole and not entry.is_dir() and not side_files.is_side_file(folder, entry.name):
                yield entry.name, whole


@lru_cache(maxsize=_REMEMBERED)
def _checkpoint_name(name: str) -> str | None:
    """Return the file's checkpoint name, or None if the file is neither weights nor an index."""
    if not kind_of(name) or name.startswith(".") or _TRAINER_STATE.fullmatch(name):
        return None
    return shards.unsharded_name(name)


def files_of(main: Path) -> set[Path]:
    """Return the weight files of the checkpoint at ``main``, or none if they cannot be listed."""
    try:
        if shards.is_index(main.name):
            return set(shards.read_weight_map(main).values())
        return set(shards.numbered_set(main))
    except WeightpressError:
        return set()


def main_file(folder: Path) -> Path:
    """Choose the checkpoint to open when the user names a folder. Raise if that is ambiguous."""
    checkpoints = checkpoints_in(folder)
    for kind in KINDS:
        paths = [path for path in checkpoints if kind_of(path.name) == kind]
        standard = [path for path in paths if stem_of(path) in STANDARD_STEMS]
        indexes = [path for path in paths if shards.is_index(path.name)]
        paths = standard or indexes or paths
        if len(paths) > 1:
            cause = f"the folder holds several checkpoints: {some(path.name for path in paths)}."
            raise WeightpressError(cause, "Name one of them.", folder)
        if paths:
            return paths[0]
    inner = [path.name for path in sorted(folder.iterdir()) if path.is_dir()]
    holds = f"no checkpoint, only folders: {some(inner, 8)}" if inner else "no checkpoint"
    remedy = "Name a model file, or the subfolder that holds one."
    raise WeightpressError(f"the folder holds {holds}.", remedy, folder)


def owns_folder(main: Path) -> bool:
    """Whether the folder's config and tokenizer belong to the checkpoint at ``main``."""
    if standard_stem(main):
        return True
    if not any((main.parent / name).is_file() for name in DESCRIPTIONS):
        return False
    return not any(_neighbours(main)) or is_described(main)


def is_described(main: Path) -> bool:
    """Whether the folder's quantization config and file of scales apply to ``main``.

    A self-contained checkpoint needs neither. If ``main`` has a standard name or is alone, they
    apply unless it is self-contained and a neighbour is not. Otherwise they apply only if ``main``
    is the one checkpoint that needs them. This keeps a model readable when outputs are saved beside
    it.
    """
    if not describes_quantization(main.parent):
        return False
    # The neighbours come last in each test, because reading all their headers takes long.
    if stem_of(main) in STANDARD_STEMS or not any(_neighbours(main)):
        return not is_self_contained(main) or all(map(is_self_contained, _neighbours(main)))
    return not is_self_contained(main) and all(map(is_self_contained, _neighbours(main)))


def _neighbours(main: Path) -> Iterator[Path]:
    """Yield a file of each other checkpoint in the folder, except conversions of ``main``."""
    seen = {shards.unsharded_name(main.name)}
    own = {path.name for path in files_of(main)}
    # By default, a file converted from X is named X_bf16, X_nvfp4 and so on.
    conversion = f"{stem_of(main)}_"
    for name, whole in _weight_files(main.parent):
        if whole not in seen and name not in own and not name.startswith(conversion):
            seen.add(whole)
            yield main.with_name(name)


def describes_quantization(folder: Path) -> bool:
    """Whether the folder holds a quantization config or a file of scales."""
    if any((folder / name).is_file() for name in (*QUANTIZATION_CONFIGS, *side_files.SIDECARS)):
        return True
    with suppress(WeightpressError):  # A broken config is an error only for its own model.
        return bool(quantization_configs(folder))
    return False


def needs_description(dtypes: dict[str, str], metadata_keys: list[str]) -> bool:
    """Whether a file with these tensors has quantized weights but does not declare their format."""
    declared = "_quantization_metadata" in metadata_keys or any(
        name.endswith((".comfy_quant", "scaled_fp8")) for name in dtypes
    )
    return not declared and any(
        ("weight" in name or name.endswith("blocks"))
        and (BITS[dtype] <= 8 or dtype in ("I32", "U32"))
        for name, dtype in dtypes.items()
    )


def is_self_contained(main: Path) -> bool:
    """Whether a checkpoint needs no config or sidecar. An unreadable one counts as needing none."""
    if kind_of(main.name) == "gguf":
        return True
    try:
        return _are_self_contained(frozenset(map(InputFile.at, files_of(main))))
    except WeightpressError:
        return True


@lru_cache(maxsize=_REMEMBERED)
def _are_self_contained(files: frozenset[InputFile]) -> bool:
    members = [read_file(file.path) for file in files]
    dtypes = {name: t.dtype for member in members for name, t in member.tensors.items()}
    return not needs_description(dtypes, [key for member in members for key in member.metadata])


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG, "the config") if (folder / CONFIG).is_file() else {}


def quantization_configs(folder: Path) -> list[tuple[Path, Any]]:
    """List the quantization configs in the folder's JSON files, each with its file."""
    config = read_config(folder)
    # A model with several parts may have the description under "text_config" or the like.
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    configs = [
        (folder / CONFIG, section[key])
        for section in sections
        for key in QUANTIZATION_KEYS
        if section.get(key)
    ]
    modelopt, sdnq = (folder / name for name in QUANTIZATION_CONFIGS)
    if modelopt.is_file():
        configs.append((modelopt, {"quant_method": "modelopt"} | read_json(modelopt, "the config")))
    if sdnq.is_file():
        configs.append((sdnq, read_json(sdnq, "the config")))
    return configs


def side_scales(weights: Path, described: bool) -> ContainerFile | None:
    """Open the file of scales that belongs to these weights, if there is one.

    A sidecar that weightpress wrote names its weights, and belongs to those. A sidecar that names
    no checkpoint in the folder is used if ``described`` is true (see ``is_described``), or if it is
    named after the weights, as HunyuanVideo's is.
    """
    for path in side_files.candidates(weights):
        owned = described or path == side_files.map_file(weights)
        if owned or path.name == side_files.SIDECAR:
            member = read_file(path)
            owner = member.metadata.get(side_files.OWNER_KEY)
            if owner == side_files.owner_name(weights):
                return member
            if owned and not (owner and checkpoints_in(path.parent, owner)):
                return member
    return None


def sidecar_owners(sidecar: Path) -> set[str]:
    """Return the names of the checkpoints in the folder that would be read with this sidecar."""
    scales_of = {
        path: side_scales(path, is_described(path)) for path in checkpoints_in(sidecar.parent)
    }
    return {
        shards.unsharded_name(path.name)
        for path, scales in scales_of.items()
        if scales and scales.file.path == sidecar
    }
