"""Everything about where a model is going that limits what may be written."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..base.errors import PathLike, WeightpressError
from ..base.sizes import parse_size
from ..comfyui.gpus import Gpu
from ..comfyui.loader import Loader, StockLoader
from ..containers.kinds import OTHER_MODEL_SUFFIXES, OUTPUT_KINDS, SAFETENSORS, OutputKind, kind_of
from ..conventions import CONVENTIONS
from ..conventions.writer import Convention
from ..disk.reader import absolute

_OTHER_SUFFIXES = (*OTHER_MODEL_SUFFIXES, ".safetensor", ".pkl", ".npz", ".zip")


@dataclass(frozen=True)
class Destination:
    """It has no path, because the default name depends on the plan."""

    kind: OutputKind = SAFETENSORS
    convention: Convention = CONVENTIONS["comfy"]
    loader: Loader = field(default_factory=StockLoader)
    folder: bool = False
    """Whether the output is a model folder, with the source's config and tokenizer."""
    shard_size: int | None = None
    gpu: Gpu | None = None

    @classmethod
    def of(
        cls, path: PathLike | None, convention: str, shard_size: str | int | None = None
    ) -> Destination:
        """The destination that a path asks for. With no path, the convention decides."""
        chosen = CONVENTIONS[convention]
        kind = None if path is None else output_kind_of(absolute(path))
        return cls(
            kind or SAFETENSORS,
            chosen,
            StockLoader(scales_tables=convention != "legacy") if chosen.for_comfyui else Loader(),
            folder=not chosen.for_comfyui if path is None else kind is None,
            shard_size=None if shard_size is None else parse_size(shard_size),
        )

    def for_target(self, target: str) -> Destination:
        """The target ``any`` lifts the loader's limits."""
        return replace(self, loader=Loader()) if target == "any" else self


def output_kind_of(path: Path) -> OutputKind | None:
    """The kind of file that a name asks for, or None for a folder."""
    for kind in OUTPUT_KINDS:
        if path.name.lower().endswith(kind.suffixes):
            return kind
    if (kind_of(path.name) or path.suffix.lower() in _OTHER_SUFFIXES) and not path.is_dir():
        cause = f"weightpress does not write {path.suffix} files."
        raise WeightpressError(cause, "End the name in .safetensors.", path)
    return None
