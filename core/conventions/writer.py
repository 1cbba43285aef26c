"""The base class for writing a convention: its tensor names, declarations and metadata."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ..base.dtypes import Shape
from ..base.errors import Message
from ..disk.tensors import Tensor
from ..formats.base import Format
from ..loaders.releases import Release
from ..weights.plan import Plan
from ..weights.weights import Weight

Layers = Mapping[str, Weight]
"""The quantized weights of a model, by name."""


class Entry(NamedTuple):
    """The tensors of one weight that go in one output file."""

    name: str
    weight: Weight
    names: Mapping[str, str]
    """The tensor's name for each role of the weight's layout that goes in this file."""
    extras: Mapping[str, Tensor] = MappingProxyType({})
    """Small tensors that are written with the weight, such as its declaration."""
    type_name: str | None = None
    """In GGUF, the header gives this type and the weight's shape, and not those of its bytes."""

    def tensors(self) -> Iterator[tuple[str, str, Shape]]:
        for role, name in self.names.items():
            if self.type_name:
                yield name, self.type_name, self.weight.shape
            else:
                yield name, self.weight.layout[role].dtype, self.weight.layout[role].shape
        for name, tensor in self.extras.items():
            yield name, tensor.dtype, tensor.shape

    @property
    def nbytes(self) -> int:
        size = 0
        for role in self.names:
            size += self.weight.layout[role].nbytes
        for tensor in self.extras.values():
            size += tensor.nbytes
        return size


class Convention(ABC):
    """A way to name and declare quantized layers, for writing."""

    name: str
    for_comfyui = True
    """Whether ComfyUI reads it. If not, it has extra files, and the default output is a folder."""
    takes_exact_inputs = False
    """Whether it can declare that the input of a single layer is not to be rounded."""
    takes_banks = False
    """Whether it has a form for a quantized bank of experts."""
    takes_bare_parameters = False
    """Whether a quantized tensor's name may end in something other than ``.weight``."""
    usual_format = "fp8"
    """The format for a user who names none."""
    budget_formats: tuple[str, ...] = ("fp8",)
    """The formats among which a size budget chooses, narrowest first."""
    what_it_holds = ""
    """The formats that the convention can store, in words for an error message."""
    other_format_remedy = "Choose fp8, or change {convention}."

    @abstractmethod
    def holds(self, format: Format) -> bool:
        """Whether the convention can store a layer in this format."""

    @abstractmethod
    def entry(self, name: str, layer: Weight) -> Entry:
        """Name the tensors of a quantized layer. The convention must hold the layer's format."""

    def variant(self, format: Format) -> Format:
        """Return the form of ``format`` that layers are encoded in for this convention."""
        return format

    def prepared(self, plan: Plan) -> Plan:
        """Return the plan with the metadata and the dtypes that the convention needs."""
        return plan

    def losslessly_converted(self, weight: Weight) -> Weight:
        """Return the weight in a form that the convention holds, if one has the same values.

        Otherwise the weight is returned unchanged.
        """
        return weight

    def markers(self, layers: Layers) -> list[Entry]:
        """Return the tensors that mark the file as quantized and belong to no layer."""
        return []

    def side_entries(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the entries for the sidecar file of scales."""
        return []

    def metadata(self, groups: Sequence[Sequence[Entry]]) -> list[dict[str, str]]:
        """Return the metadata to add to each file. ``groups`` has the entries of each file."""
        return [{} for _ in groups]

    def config(self, weights: Mapping[str, Weight]) -> dict[str, Any]:
        """Return the keys to add to the output folder's ``config.json``."""
        return {}

    def oldest_comfyui(self, layers: Layers) -> str | None:
        """Return the first release of ComfyUI that reads these layers, or None if none does."""
        return "any" if self.for_comfyui or not layers else None

    def needed_release(self, layers: Layers) -> Release | None:
        """Return the release before which ComfyUI misreads these layers, if there is one."""
        return None

    def notes(self, layers: Layers) -> list[Message]:
        """Return the warnings and notes to report when these layers are written."""
        count = sum(bool(layer.inputs.scale) for layer in layers.values())
        cause = f"The {self.name} convention has no input scales, so {count} are dropped."
        return [Message(cause, "To keep them, set {convention} to comfy.")] if count else []
