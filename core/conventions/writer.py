"""What a convention's writer decides: tensor names, declarations, and metadata."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import loader
from ..messages import Message, WeightpressError, counted
from ..tensors import Shape, Tensor
from ..weights import Weight

if TYPE_CHECKING:
    from ..checkpoint import Checkpoint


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


class Writer(ABC):
    """Made for one checkpoint; raises for a layer that the convention cannot hold."""

    name: str
    for_comfyui = True
    """The others need files beside the weights, and so go in a folder by default."""
    takes_bare_parameters = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.source, self.target = checkpoint.container.path, checkpoint.target
        self.base_dtype = checkpoint.base_dtype
        self.reasons: dict[str, str] = {}
        self.weights = {
            name: self.adapted(name, weight) for name, weight in checkpoint.weights.items()
        }
        self.layers = {n: weight for n, weight in self.weights.items() if weight.format.quantized}

    def entries(self) -> list[Entry]:
        if self.for_comfyui and self.target == "comfy":
            for fault in loader.faults(self.weights):
                raise WeightpressError.of(fault.message(self.source, self.name))
        for name in self.layers:
            if not name.endswith(".weight") and not self.takes_bare_parameters:
                raise self.cannot_hold(name, "a scale on a bare parameter")
        return [
            self.entry(name, weight)
            if name in self.layers
            else Entry(name, weight, {"weight": name})
            for name, weight in self.weights.items()
        ]

    def adapted(self, name: str, weight: Weight) -> Weight:
        """The weight in a form that this convention holds, where that loses nothing."""
        return weight

    @abstractmethod
    def entry(self, name: str, layer: Weight) -> Entry: ...

    def side_entries(self, entries: Sequence[Entry]) -> list[Entry]:
        """What goes in the file of scales."""
        return []

    def metadata(self, entries: Sequence[Entry]) -> dict[str, str]:
        """What to add to the header of the file that holds ``entries``."""
        return {}

    def config(self) -> dict[str, Any]:
        """What to add to a folder's ``config.json``."""
        return {}

    def oldest_comfyui(self) -> str | None:
        """None if no stock loader would read the file correctly."""
        misread = self.target != "comfy" and any(loader.faults(self.weights))
        return "any" if not self.layers or (self.for_comfyui and not misread) else None

    def notes(self) -> list[Message]:
        count = sum(bool(layer.inputs.scale) for layer in self.layers.values())
        cause = f"The {self.name} convention has no input scales, so {count} are dropped."
        return [Message(cause, "To keep them, set {convention} to comfy.")] if count else []

    def cannot_hold(self, name: str, what: str) -> WeightpressError:
        layer = self.layers[name]
        cause = f"the {self.name} convention cannot hold {what}."
        if layer is not layer.original:
            return WeightpressError(cause, "Choose fp8, or change {convention}.", layer.path, name)
        remedy = "It cannot move there unchanged: put it through {quantize} or {dequantize}."
        command = loader.requantize_command(self.source, self.name, "fp8")
        return WeightpressError.of(Message(cause, remedy, layer.path, name, command))


def matmul_notes(layers: Mapping[str, Weight]) -> list[Message]:
    uncalibrated = [layer for layer in layers.values() if loader.would_clip(layer)]
    safe = sum(map(loader.full_precision, uncalibrated))
    notes = []
    if safe:
        cause = (
            f"With no input scale, {counted(safe, 'FP8 layer')} will multiply in full precision so "
            "that large inputs do not clip. This saves memory but not time."
        )
        remedy = (
            "Input scales from {calibration} or {apply_amax}, or {fp8_matmul}, bring the speed."
        )
        notes.append(Message(cause, remedy, advice=True))
    if fast := len(uncalibrated) - safe:
        cause = f"FP8 matmul is on for {counted(fast, 'layer')} with no input scale"
        remedy = "If results look wrong, leave {fp8_matmul} off."
        notes.append(Message(f"{cause}: inputs beyond the FP8 range will clip.", remedy))
    return notes
