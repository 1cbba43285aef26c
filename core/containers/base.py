"""What every container gives: named tensors, metadata, and the files that they lie in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import Message
from ..disk.reader import InputFile
from ..disk.tensors import Tensor


class Flaw(NamedTuple):
    """Something wrong with a file that does not stop it from being read."""

    kind: str
    message: Message


class ContainerFile(NamedTuple):
    """One file of a container."""

    file: InputFile
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]
    notes: tuple[Message, ...] = ()
    flaws: tuple[Flaw, ...] = ()


class Header(NamedTuple):
    data: bytes
    offsets: dict[str, int]
    """Where each tensor starts, from the start of the file."""
    file_size: int


class Loaded(NamedTuple):
    size: int
    model_kind: str
    """The kind of model folder whose loader would read it back."""


@dataclass(frozen=True)
class Container:
    kind: str
    path: Path
    """The file, index or folder that was opened."""
    members: tuple[ContainerFile, ...]
    index: Path | None = None
    folder: Path | None = None
    """The model's own folder, whose config and tokenizer belong with the weights."""
    config: Mapping[str, Any] = field(default_factory=dict)
    quantization_configs: Sequence[tuple[Path, Any]] = ()
    """What the JSON files of ``folder`` say of the quantization, each with its file."""
    scales: ContainerFile | None = None
    """A file of scales beside the weights."""
    loras: tuple[InputFile, ...] = ()
    """The files that are merged into it."""
    variant: str = ""
    """What sets it apart from the file at ``path``, for the output's default name."""
    loaded: Loaded | None = None
    """Set for a model that a host has loaded. It has no members, and ``path`` may not exist."""
    weights_key: str | None = None
    """The dict of a pickle that the user chose."""
    source_layout: str | None = None
    """How the user says that NVFP4 is laid out."""

    @property
    def paths(self) -> tuple[Path, ...]:
        """Every file and folder that was read to open it."""
        described = [path for path, _ in self.quantization_configs]
        described += [self.folder, self.folder / "config.json"] if self.folder else []
        index = [self.index] if self.index else []
        return self.path, *index, *described, *(file.path for file in self.files)

    @property
    def sharded(self) -> bool:
        return len(self.members) > 1 or self.index is not None

    @property
    def flaws(self) -> list[Flaw]:
        return [flaw for member in self.members for flaw in member.flaws]

    @property
    def files(self) -> list[InputFile]:
        return [*(member.file for member in (*self.members, self.scales) if member), *self.loras]

    @property
    def size(self) -> int:
        if self.loaded:
            return self.loaded.size
        return sum(member.file.size for member in (*self.members, self.scales) if member)

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()
