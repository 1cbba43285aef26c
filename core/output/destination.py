"""The properties of an output that limit what can be written to it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..base.errors import WeightpressError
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
from ..loaders.comfyui import ComfyUI
from ..loaders.gguf import only_diffusion_model
from ..loaders.profile import LoaderProfile, for_any, for_gguf
from ..renaming.for_comfyui import for_comfyui
from ..weights.plan import Plan

_OTHER_SUFFIXES = (*OTHER_MODEL_SUFFIXES, ".safetensor", ".pkl", ".npz", ".zip")


@dataclass(frozen=True)
class Destination:
    """The kind of file, the convention and the ComfyUI that a model is planned for.

    It has no path, because the default path depends on the plan.
    """

    comfyui: ComfyUI = field(default_factory=ComfyUI)
    kind: OutputKind = SAFETENSORS
    convention: Convention = CONVENTIONS["comfy"]
    folder: bool = False
    """Whether the output is a model folder, with the source's config and tokenizer."""
    shard_size: int | None = None

    @classmethod
    def for_gguf(cls, comfyui: ComfyUI, architecture: str | None = None) -> Destination:
        return cls(comfyui, GGUF, Gguf(architecture))

    @property
    def is_gguf(self) -> bool:
        return self.kind is GGUF

    def is_for_comfyui(self, plan: Plan) -> bool:
        """Whether ComfyUI's limits apply. The target ``any`` and some conventions lift them."""
        return self.convention.for_comfyui and plan.target == "comfy"

    def renamed(self, plan: Plan) -> Plan:
        """The plan under the names that the loader needs to find its layers' scales."""
        if not self.is_for_comfyui(plan):
            return plan
        return for_comfyui(only_diffusion_model(plan) if self.is_gguf else plan)

    def profile(self, plan: Plan, earlier: LoaderProfile | None = None) -> LoaderProfile:
        """The profile that limits this plan. An ``earlier`` one is kept while it still applies."""
        is_for_comfyui = self.is_for_comfyui(plan)
        is_same_loader = earlier and (earlier.loader != "any") == is_for_comfyui
        if earlier and is_same_loader and earlier.describes(plan.weights):
            return earlier
        if is_for_comfyui:
            return self.comfyui_profile(plan)
        return for_any(plan.weights, self.comfyui.release, self.convention.takes_banks)

    def comfyui_profile(self, plan: Plan) -> LoaderProfile:
        """What ComfyUI does with the model in such a file, whatever the plan's target."""
        stock = self.comfyui.profile(plan)
        if self.is_gguf:
            return for_gguf(stock)
        is_legacy = self.convention.name == "legacy"
        return replace(stock, legacy=is_legacy, takes_banks=self.convention.takes_banks)


def any_one_file(comfyui: ComfyUI) -> dict[bool, Destination]:
    """The destinations of a file that has no name yet, by whether each is GGUF."""
    return {False: Destination(comfyui), True: Destination.for_gguf(comfyui)}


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
