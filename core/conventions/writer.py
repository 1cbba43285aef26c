"""What a convention's writer decides: tensor names, declarations, and metadata."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..messages import Message
from ..tensors import Shape, Tensor
from ..weights import Weight


@dataclass(frozen=True)
class Entry:
    """One weight as it will be stored. Its tensors stay together in one file."""

    weight: Weight
    names: Mapping[str, str]
    """The tensor's name for each role of the weight's layout."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """Small tensors that go with it, such as its declaration."""

    def tensors(self) -> Iterator[tuple[str, str, Shape]]:
        for role, part in self.weight.layout.items():
            yield self.names[role], part.dtype, part.shape
        for name, tensor in self.extras.items():
            yield name, tensor.dtype, tensor.shape

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + sum(tensor.nbytes for tensor in self.extras.values())


class Writer(ABC):
    """Made for one checkpoint; raises for a layer that the convention cannot hold."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self.weights = weights
        self.layers = {name: weight for name, weight in weights.items() if weight.format.quantized}

    def entries(self) -> list[Entry]:
        return [
            self.entry(name, weight) if name in self.layers else Entry(weight, {"weight": name})
            for name, weight in self.weights.items()
        ]

    @abstractmethod
    def entry(self, name: str, layer: Weight) -> Entry: ...

    def metadata(self, entries: Sequence[Entry]) -> dict[str, str]:
        """What to add to the header of the file that holds ``entries``."""
        return {}

    def notes(self) -> list[Message]:
        return []


def would_clip(layer: Weight) -> bool:
    """Whether the native matmul would clip this layer's inputs: NVFP4 measures its own."""
    return bool(layer.format.input_range) and not layer.format.packed and not layer.inputs.scale


def full_precision(layer: Weight) -> bool:
    native = layer.inputs.native_matmul
    return would_clip(layer) if native is None else not native
