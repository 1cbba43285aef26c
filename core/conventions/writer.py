"""What a convention decides when it is written: tensor names, declarations, and metadata."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ..base.dtypes import Shape
from ..base.errors import Message
from ..disk.tensors import Tensor
from ..formats.base import Format
from ..model.weights import Weight

Layers = Mapping[str, Weight]
"""The quantized weights of a model, by name."""


class Entry(NamedTuple):
    """What one file holds of one weight."""

    name: str
    weight: Weight
    names: Mapping[str, str]
    """The tensor's name for each role of the weight's layout that goes in this file."""
    extras: Mapping[str, Tensor] = MappingProxyType({})
    """Small tensors that go with it, such as its declaration."""

    def tensors(self) -> Iterator[tuple[str, str, Shape]]:
        for role, name in self.names.items():
            yield name, self.weight.layout[role].dtype, self.weight.layout[role].shape
        for name, tensor in self.extras.items():
            yield name, tensor.dtype, tensor.shape

    @property
    def nbytes(self) -> int:
        sizes = [self.weight.layout[role].nbytes for role in self.names]
        return sum(sizes) + sum(tensor.nbytes for tensor in self.extras.values())


class Convention(ABC):
    """A way to name and declare quantized layers, for writing."""

    name: str
    for_comfyui = True
    """The other conventions need files beside the weights, and so go in a folder by default."""
    takes_bare_parameters = False
    """Whether a quantized tensor's name may end in something other than ``.weight``."""
    budget_formats: tuple[str, ...] = ("fp8",)
    """The formats among which a size budget chooses, narrowest first."""
    what_it_holds = ""
    """The formats that it can hold, in words."""

    @abstractmethod
    def holds(self, format: Format) -> bool: ...

    @abstractmethod
    def entry(self, name: str, layer: Weight) -> Entry:
        """The tensors of a quantized layer, whose format the convention holds."""

    def variant(self, format: Format) -> Format:
        """What a layer is encoded in when ``format`` is asked for."""
        return format

    def carried(self, weight: Weight) -> Weight:
        """The weight in a form that the convention holds, if one exists with the same values."""
        return weight

    def markers(self, layers: Layers) -> list[Entry]:
        """Tensors that belong to no layer."""
        return []

    def side_entries(self, entries: Sequence[Entry]) -> list[Entry]:
        """What goes in the file of scales."""
        return []

    def metadata(self, groups: Sequence[Sequence[Entry]]) -> list[dict[str, str]]:
        """What to add to the header of each file, given the entries of each."""
        return [{} for _ in groups]

    def config(self, weights: Mapping[str, Weight]) -> dict[str, Any]:
        """What to add to a folder's ``config.json``."""
        return {}

    def oldest_comfyui(self, layers: Layers) -> str | None:
        """The first release that reads these layers, or None if no release does."""
        return "any" if self.for_comfyui or not layers else None

    def notes(self, layers: Layers) -> list[Message]:
        count = sum(bool(layer.inputs.scale) for layer in layers.values())
        cause = f"The {self.name} convention has no input scales, so {count} are dropped."
        return [Message(cause, "To keep them, set {convention} to comfy.")] if count else []
