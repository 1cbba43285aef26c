"""What readers of conventions work on: the tensors that no reader has claimed yet."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import BYTE_VALUES, FLOATS, Shape
from ..base.errors import DOWNLOAD_AGAIN, FROM_ORIGINAL, Message, WeightpressError
from ..containers.base import Container
from ..disk.reader import Reader
from ..disk.tensors import FilledTensor, Tensor, as_float32, scalar
from ..formats.base import Format
from ..model.plan import Plan
from ..model.weights import Inputs, Stored, Weight
from .methods import quantization_configs, unknown_method


class TensorClaims:
    def __init__(self, container: Container, reader: Reader) -> None:
        self.container, self.reader = container, reader
        self.stored = {n: t for member in container.members for n, t in member.tensors.items()}
        self.tensors = dict(self.stored)
        self.layers: dict[str, Stored] = {}
        self.conventions: dict[str, str] = {}
        """The convention of each layer."""
        self.problems: list[Message] = []
        self.unscaled: dict[str, Message] = {}
        """Weights whose scale is missing."""
        self.notes = [note for member in container.members for note in member.notes]
        self.quirks: dict[str, list[str]] = defaultdict(list)
        """What was read past that ComfyUI would stumble on, with the weights concerned."""
        self.current = ""
        self.configs = quantization_configs(container)
        self.unknown_method = unknown_method(self.configs, self.stored)
        self.problems += [self.unknown_method] if self.unknown_method else []

    @cached_property
    def quantization_config(self) -> Mapping[str, Any]:
        """All descriptions as one, in which ``config.json`` has the last word."""
        return {key: value for _, one in reversed(self.configs) for key, value in one.items()}

    def ending(self, *suffixes: str) -> list[tuple[str, str]]:
        """Each unclaimed name that ends so, as what comes before the suffix and the name."""
        names = [name for name in self.tensors if name.endswith(suffixes)]
        return [(name.removesuffix(next(filter(name.endswith, suffixes))), name) for name in names]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Record a layer's error and go on, so that ``inspect`` can list them all."""
        try:
            yield
        except WeightpressError as error:
            self.problems.append(error.message)

    def check(self) -> None:
        if self.problems:
            raise WeightpressError.of(self.problems[0])

    def plan(self) -> Plan:
        """The plan that copies every layer and every other tensor as it is."""
        weights: dict[str, Weight] = {}
        for name, tensor in self.stored.items():
            if name in self.layers:
                weights[name] = self.layers[name]
            elif name in self.tensors:
                weights[name] = Stored.plain(name, tensor)
        metadata: dict[str, str] = {}
        for member in self.container.members:
            for key, value in member.metadata.items():
                metadata.setdefault(key, value)
        notes = *self.notes, *(flaw.message for flaw in self.container.flaws)
        return Plan(self.container, weights, metadata, notes=notes, unscaled=self.unscaled)

    def error(self, name: str, cause: str, remedy: str = FROM_ORIGINAL) -> WeightpressError:
        path = self.stored[name].path if name in self.stored else None
        return WeightpressError(cause, remedy, path or self.container.path, name)

    def take(self, name: str, needed_by: str) -> Tensor:
        if name in self.tensors:
            return self.tensors.pop(name)
        if name in self.layers:
            cause = f"it describes {name}, which has a scale of another convention already."
            raise self.error(needed_by, f"{cause} The two contradict each other.")
        raise self.error(needed_by, f"it needs {name}, which the checkpoint lacks.", DOWNLOAD_AGAIN)

    def take_number(self, name: str) -> float | None:
        """The value of a one-element tensor, if there is one of that name."""
        if (tensor := self.tensors.pop(name, None)) is None:
            return None
        if math.prod(tensor.shape) != 1:
            raise self.error(name, f"it is {describe(tensor)}, but should be one number.")
        return float(self.numbers(name, tensor)[0])

    def numbers(self, name: str, tensor: Tensor) -> Array:
        """A small floating-point tensor's values, flat."""
        return np.frombuffer(self.floats(name, tensor).whole(self.reader), np.float32)

    def floats(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype not in {*FLOATS, *BYTE_VALUES}:
            raise self.error(name, f"it is {tensor.dtype}, which is no type for a scale.")
        return as_float32(tensor)

    def take_input_scale(self, name: str) -> float | None:
        """A calibrated input scale. Writers store 1 where they have measured nothing."""
        if name in self.tensors and math.prod(self.tensors[name].shape) != 1:
            del self.tensors[name]  # The loader has no use for one per channel.
        if (scale := self.take_number(name)) == 0:
            self.quirks["zero_scale"].append(name)
        return scale if scale is not None and 0 < scale < math.inf and scale != 1 else None

    def lacks_scale(self, name: str, cause: str) -> None:
        remedy = "Get the complete download, or leave such weights in FP8 with {keep_unscaled}."
        self.unscaled.setdefault(name, self.error(name, cause, remedy).message)

    def claim(
        self, name: str, shape: Shape, format: Format, tensors: dict[str, Tensor], inputs: Inputs
    ) -> None:
        """Record a layer, whose tensors must have the bytes that its format lays out."""
        layer = Stored(name=name, shape=shape, format=format, tensors=tensors, inputs=inputs)
        for role, part in layer.layout.items():
            if tensors[role].nbytes != part.nbytes:
                cause = f"its {role} is {describe(tensors[role])}, but {format.name} of this shape"
                raise self.error(name, f"{cause} needs {part.dtype} {list(part.shape)}.")
        if name in self.tensors:
            raise self.error(
                name, "it is there both quantized and not: the two contradict each other."
            )
        self.layers[name], self.conventions[name] = self._unzeroed(layer), self.current
        self.stored.setdefault(name, tensors["weight"])

    def _unzeroed(self, layer: Stored) -> Stored:
        """A layer with a scale of 0 is all zeros, though its codes are 0 / 0."""
        for role, part in layer.layout.items():
            scale = (
                1 if part.shape or part.stripe else self.numbers(layer.name, layer.tensors[role])[0]
            )
            if not math.isfinite(scale):
                raise self.error(layer.name, f"its {role} is {scale}.", DOWNLOAD_AGAIN)
            if scale == 0:
                self.quirks["zero_scale"].append(layer.name)
                zeros: dict[str, Tensor] = {
                    other: FilledTensor(part.dtype, part.shape, b"\0", layer.path)
                    for other, part in layer.layout.items()
                }
                return replace(layer, tensors=zeros | {role: scalar(1)})
        return layer


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
