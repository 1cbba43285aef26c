"""What every container gives: named tensors, metadata, and the files that they lie in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import InputFile
from ..messages import Message
from ..tensors import Tensor


@dataclass(frozen=True)
class Member:
    """One file of a container."""

    file: InputFile
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]
    notes: tuple[Message, ...] = ()


@dataclass(frozen=True)
class Container:
    kind: str
    path: Path
    """The file, index or folder that was opened."""
    members: tuple[Member, ...]
    index: Path | None = None
    folder: Path | None = None
    """The model's own folder, whose config and tokenizer belong with the weights."""
    config: Mapping[str, Any] = field(default_factory=dict)
    scales: Member | None = None
    """A file of scales beside the weights."""

    @property
    def files(self) -> list[InputFile]:
        return [member.file for member in (*self.members, self.scales) if member]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()
