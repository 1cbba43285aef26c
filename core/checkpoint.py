"""The lazy, immutable checkpoint, and opening one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import MappingProxyType

from .containers import open_container
from .containers.base import Container
from .conventions import read_layers
from .conventions.evidence import Evidence
from .files import absolute
from .messages import Message, PathLike, WeightpressError
from .weights import Stored, Weight

CONVERTED = "converted"
"""The metadata key under which DeepSeek's own script marks a cast from FP8."""


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """Names, shapes, formats and metadata, and a way to get rows. It holds no weights and no
    open file, so it is cheap to keep. Its fields, except ``metadata``, are private."""

    container: Container
    weights: Mapping[str, Weight]
    metadata: Mapping[str, str]
    conventions: frozenset[str] = frozenset()
    """Those that it was stored in."""
    target: str = "comfy"
    base_dtype: str | None = None
    """What tensors that are not quantized become; None leaves them."""
    label: str = "converted"
    """What the last step made of it, for the output's default name."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why a weight was kept, or given another format than the one asked for."""
    notes: tuple[Message, ...] = ()
    unscaled: Mapping[str, Message] = field(default_factory=dict)
    """Weights whose scale is missing, each with the error to raise if it is used."""
    size_limit: int | None = None
    """What it was fitted to, as one file."""
    layout: str | None = None
    """The NVFP4 layout that it was opened with."""
    other_inputs: tuple[Path, ...] = ()
    """The files that its steps read besides the container, such as a recipe."""

    def __post_init__(self) -> None:
        for name in (item.name for item in fields(self)):
            if isinstance(value := getattr(self, name), dict):
                object.__setattr__(self, name, MappingProxyType(value))

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self.weights)} tensors from {self.container.path.name!r}>"

    @property
    def reads(self) -> tuple[Path, ...]:
        """Everything that the result depends on, and that saving must therefore not replace."""
        return *self.container.paths, *self.other_inputs

    def also_reading(self, *paths: PathLike | None) -> Checkpoint:
        added = (absolute(path) for path in paths if path is not None)
        return replace(self, other_inputs=(*self.other_inputs, *added))

    def check_scales(self) -> None:
        for message in self.unscaled.values():
            raise WeightpressError.of(message)


def load(
    path: PathLike, *, source_layout: str | None = None, weights_key: str | None = None
) -> Checkpoint:
    """Open a file, any one of a set of shards, an index or a folder. No weights are read.

    ``source_layout`` says how NVFP4 is laid out, for a file that does not say so itself.
    ``weights_key`` says which dict holds the weights, for a pickle that has several.
    """
    return assemble(read_layers(open_container(path, weights_key), source_layout).checked())


def assemble(found: Evidence) -> Checkpoint:
    weights: dict[str, Weight] = {}
    for name, tensor in found.stored.items():
        if name in found.layers:
            weights[name] = found.layers[name]
        elif name in found.tensors:
            weights[name] = Stored.plain(name, tensor)
    metadata: dict[str, str] = {}
    for member in found.container.members:
        for key, value in member.metadata.items():
            metadata.setdefault(key, value)
    conventions = frozenset(found.conventions.values())
    notes = *found.notes, *(flaw.message for flaw in found.container.flaws)
    return Checkpoint(
        found.container,
        weights,
        metadata,
        conventions,
        notes=notes,
        unscaled=found.unscaled,
        layout=found.layout,
    )
