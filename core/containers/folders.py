"""Which checkpoints a folder holds, and which of them its config and its scales describe."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base.dtypes import BITS
from ..base.errors import WeightpressError
from ..base.text import some
from ..disk.documents import read_json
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
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.\w+")


def stem_of(path: Path) -> str:
    """A checkpoint's name, without shard numbers or extension."""
    return path.name if path.is_dir() else Path(shards.set_name(path.name)).stem


def checkpoints_in(folder: Path) -> list[Path]:
    """One path for each checkpoint: its index if it has one, else its first file."""
    names = [entry.name for entry in folder.iterdir() if kind_of(entry.name)]
    names = [name for name in names if not name.startswith(".") and not (folder / name).is_dir()]
    names = [name for name in names if not side_files.is_side_file(folder / name)]
    names = [name for name in names if not _TRAINER_STATE.fullmatch(name)]
    indexes = [folder / name for name in sorted(names) if shards.is_index(name)]
    indexed = {shards.set_name(index.name) for index in indexes}
    others = [folder / n for n in shards.one_per_set(names) if shards.set_name(n) not in indexed]
    listed = {path for index in indexes for path in files_of(index)} if others else set()
    return [*indexes, *(path for path in others if path not in listed)]


def files_of(main: Path) -> set[Path]:
    """The files of weights that an index lists, or that are numbered like ``main``."""
    try:
        if shards.is_index(main.name):
            return set(shards.read_weight_map(main).values())
        return set(shards.numbered_set(main))
    except WeightpressError:
        return set()


def main_file(folder: Path) -> Path:
    """The checkpoint that is meant when a folder is opened."""
    found = checkpoints_in(folder)
    for kind in KINDS:
        paths = [path for path in found if kind_of(path.name) == kind]
        standard = [path for path in paths if stem_of(path) in STANDARD_STEMS]
        paths = standard or [path for path in paths if shards.is_index(path.name)] or paths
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
    if stem_of(main) in STANDARD_STEMS:
        return True
    if not any((main.parent / name).is_file() for name in DESCRIPTIONS):
        return False
    return not _neighbours(main) or is_described(main)


def is_described(main: Path) -> bool:
    """Whether what the folder says of a quantization, or its foreign scales, are for ``main``.

    They are for a checkpoint with a standard name, or for the only one in the folder. But one that
    is complete without them has no claim against one that is not. So a model stays readable when
    our outputs are saved beside it.
    """
    if not describes_quantization(main.parent):
        return False
    neighbours = _neighbours(main)
    has_rival = not all(map(is_self_contained, neighbours))
    if stem_of(main) in STANDARD_STEMS or not neighbours:
        return not (has_rival and is_self_contained(main))
    return not has_rival and not is_self_contained(main)


def _neighbours(main: Path) -> list[Path]:
    return [
        path
        for path in checkpoints_in(main.parent)
        if shards.set_name(path.name) != shards.set_name(main.name)
        # What was converted from X is by default named X_bf16 and so on.
        and not path.name.startswith(f"{stem_of(main)}_")
    ]


def describes_quantization(folder: Path) -> bool:
    if any((folder / name).is_file() for name in (*QUANTIZATION_CONFIGS, *side_files.SIDECARS)):
        return True
    with suppress(WeightpressError):  # A broken config is an error only for its own model.
        return bool(quantization_configs(folder))
    return False


def needs_description(dtypes: dict[str, str], metadata_keys: list[str]) -> bool:
    """Whether tensors of these names and dtypes hold codes that their file does not declare."""
    declared = "_quantization_metadata" in metadata_keys or any(
        name.endswith((".comfy_quant", "scaled_fp8")) for name in dtypes
    )
    return not declared and any(
        ("weight" in name or name.endswith("blocks"))
        and (BITS[dtype] <= 8 or dtype in ("I32", "U32"))
        for name, dtype in dtypes.items()
    )


def is_self_contained(main: Path) -> bool:
    """Whether a checkpoint can be read with no config or sidecar, or else not at all."""
    if kind_of(main.name) == "gguf":
        return True
    try:
        members = [read_file(file) for file in files_of(main)]
    except WeightpressError:
        return True
    dtypes = {name: t.dtype for member in members for name, t in member.tensors.items()}
    return not needs_description(dtypes, [key for member in members for key in member.metadata])


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG, "the config") if (folder / CONFIG).is_file() else {}


def quantization_configs(folder: Path) -> list[tuple[Path, Any]]:
    """Everything in the folder's JSON files that describes a quantization, each with its file."""
    config = read_config(folder)
    # A model with several parts may have the description under "text_config" or the like.
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    found = [
        (folder / CONFIG, section[key])
        for section in sections
        for key in QUANTIZATION_KEYS
        if section.get(key)
    ]
    modelopt, other = (folder / name for name in QUANTIZATION_CONFIGS)
    if modelopt.is_file():
        found.append((modelopt, {"quant_method": "modelopt"} | read_json(modelopt, "the config")))
    if other.is_file():
        found.append((other, read_json(other, "the config")))
    return found


def side_scales(weights: Path, owns: bool) -> ContainerFile | None:
    """The file of scales for these weights. ``owns`` says whether foreign scales are theirs."""
    for path in side_files.candidates(weights):
        owned = owns or path == side_files.map_file(weights)
        if owned or path.name == side_files.SIDECAR:
            member = read_file(path)
            owner = member.metadata.get(side_files.OWNER_KEY)
            present = [shards.set_name(other.name) for other in checkpoints_in(path.parent)]
            if owner == side_files.owner_name(weights) or (owned and owner not in present):
                return member
    return None


def sidecar_owners(sidecar: Path) -> set[str]:
    """The checkpoints beside a file of scales that would be read with it."""
    found = {path: side_scales(path, is_described(path)) for path in checkpoints_in(sidecar.parent)}
    return {
        shards.set_name(path.name)
        for path, scales in found.items()
        if scales and scales.file.path == sidecar
    }
