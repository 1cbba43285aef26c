"""The types that describe an opened checkpoint: its files, their tensors and their metadata."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import Finding, Message
from ..disk.reader import InputFile
from ..disk.tensors import Tensor


class ContainerFile(NamedTuple):
    """One file of a container."""

    file: InputFile
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]
    notes: tuple[Message, ...] = ()
    findings: tuple[Finding, ...] = ()
    joined: tuple[InputFile, ...] = ()
    """Other files that hold some of its tensors, such as a text encoder's vision tower."""


class Header(NamedTuple):
    """The header of an output file, and the layout that it describes."""

    data: bytes
    offsets: dict[str, int]
    """The offset of each tensor's first byte, counted from the start of the file."""
    file_size: int
    padding: int = 0
    """The number of zero bytes that follow the last tensor."""


class Loaded(NamedTuple):
    """What is known about a model that comes from ComfyUI's memory and not from a file."""

    size: int
    model_kind: str
    """The ComfyUI model folder whose loader reads such a model, such as ``diffusion_models``."""


@dataclass(frozen=True)
class Container:
    """An opened checkpoint, before its tensors are grouped into quantized layers."""

    kind: str
    path: Path
    """The file, index or folder that was opened."""
    members: tuple[ContainerFile, ...]
    index: Path | None = None
    folder: Path | None = None
    """The model's own folder, whose config and tokenizer belong with the weights."""
    config: Mapping[str, Any] = field(default_factory=dict)
    quantization_configs: Sequence[tuple[Path, Any]] = ()
    """Each quantization config in the JSON files of ``folder``, with the file that holds it."""
    scales: ContainerFile | None = None
    """A file of scales beside the weights."""
    merged: tuple[InputFile, ...] = ()
    """The other files that go into the model, such as LoRAs and a tokenizer."""
    variant: str = ""
    """A word such as ``lora`` that the output's default name gets if the model was changed."""
    loaded: Loaded | None = None
    """Set for a model in ComfyUI's memory. Then ``members`` is empty and ``path`` may not exist."""
    weights_key: str | None = None
    """The key under which a pickle holds the weights, if the user chose one."""
    source_layout: str | None = None
    """The layout of NVFP4 layers, if the user named one."""
    pipeline: Path | None = None
    """The diffusers pipeline that this is a part of, if any."""
    part: str = ""
    """The name of the part that was taken from a pipeline or from an all-in-one file."""

    @property
    def whole(self) -> Path:
        """The file or folder after which an output is named, and beside which it goes."""
        return self.pipeline if self.part and self.pipeline else self.path

    @property
    def paths(self) -> tuple[Path, ...]:
        """Every file and folder that was read to open the checkpoint."""
        described = [path for path, _ in self.quantization_configs]
        if self.folder:
            described += [self.folder, self.folder / "config.json"]
        index = [self.index] if self.index else []
        return self.path, *index, *described, *(file.path for file in self.files)

    @property
    def sharded(self) -> bool:
        return len(self.members) > 1 or self.index is not None

    @property
    def findings(self) -> list[Finding]:
        return [finding for member in self.members for finding in member.findings]

    @property
    def files(self) -> list[InputFile]:
        return [*self._own_files, *self.merged]

    @property
    def _own_files(self) -> list[InputFile]:
        members = filter(None, (*self.members, self.scales))
        return [file for member in members for file in (member.file, *member.joined)]

    @property
    def size(self) -> int:
        if self.loaded:
            return self.loaded.size
        return sum(file.size for file in self._own_files)

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()
