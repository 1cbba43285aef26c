"""The properties of an output that limit what can be written to it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..base.errors import WeightpressError
from ..comfyui.gguf_loader import GgufLoader
from ..comfyui.gpus import Gpu
from ..comfyui.loader import Loader, StockLoader
from ..containers.kinds import (
    GGUF,
    OTHER_MODEL_SUFFIXES,
    OUTPUT_KINDS,
    SAFETENSORS,
    OutputKind,
    kind_of,
)
from ..conventions import CONVENTIONS
from ..conventions.ggml import Gguf
from ..conventions.writer import Convention
from ..model.plan import Plan
from ..renaming.heads import for_makers_folder

_OTHER_SUFFIXES = (*OTHER_MODEL_SUFFIXES, ".safetensor", ".pkl", ".npz", ".zip")


@dataclass(frozen=True)
class Destination:
    """The kind of file, the convention, the loader and the GPU that a model is planned for.

    It has no path, because the default path depends on the plan.
    """

    kind: OutputKind = SAFETENSORS
    convention: Convention = CONVENTIONS["comfy"]
    loader: Loader = field(default_factory=StockLoader)
    folder: bool = False
    """Whether the output is a model folder, with the source's config and tokenizer."""
    shard_size: int | None = None
    gpu: Gpu | None = None
    stock: StockLoader = field(default_factory=StockLoader)
    """Gives the verdict on an output for another program, if ComfyUI could open that too."""

    @classmethod
    def for_gguf(cls, stock: StockLoader, architecture: str | None = None) -> Destination:
        return cls(GGUF, Gguf(architecture), GgufLoader(stock=stock), stock=stock)

    @property
    def is_gguf(self) -> bool:
        return self.kind is GGUF

    def prepared(self, plan: Plan) -> Plan:
        """The plan with what the convention and the loader need of any file. It may be repeated."""
        plan.check_scales()
        plan = for_makers_folder(plan) if self.folder else plan
        return self.for_target(plan.target).loader.prepared(self.convention.prepared(plan))

    def for_target(self, target: str) -> Destination:
        """This destination, but without the loader's limits if the target is ``any``."""
        return replace(self, loader=Loader(self.loader.takes_banks)) if target == "any" else self

    def for_model(self, plan: Plan) -> Destination:
        return replace(self, loader=self.loader.for_model(plan))


def output_kind_of(path: Path) -> OutputKind | None:
    """The kind of file that the path's extension selects, or None if the path means a folder."""
    for kind in OUTPUT_KINDS:
        if path.name.lower().endswith(kind.suffixes):
            return kind
    if (kind_of(path.name) or path.suffix.lower() in _OTHER_SUFFIXES) and not path.is_dir():
        cause = f"weightpress does not write {path.suffix} files."
        endings = " or ".join(kind.suffixes[0] for kind in OUTPUT_KINDS)
        raise WeightpressError(cause, f"End the name in {endings}.", path)
    return None
