"""The state that the readers of conventions share while they group tensors into layers."""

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
from ..base.dtypes import BYTE_VALUES, FLOATS, FP8_VALUES, Shape
from ..base.errors import DOWNLOAD_AGAIN, FROM_ORIGINAL, Message, WeightpressError
from ..containers.base import Container
from ..disk.reader import Reader
from ..disk.tensors import FilledTensor, Tensor, as_float32, scalar
from ..formats.base import Format
from ..weights.plan import Plan
from ..weights.weights import Inputs, Stored, Weight
from .methods import quantization_configs, unknown_method

_PIECE = 1 << 14
"""Under a scale of 0, this many bytes of codes are read at each end and in the middle."""


class TensorClaims:
    """A container's tensors, and the quantized layers that readers have found among them.

    ``stored`` has every tensor, and ``tensors`` those that no reader has taken yet. A reader takes
    a layer's tensors and passes them to ``claim``, which adds the layer to ``layers``.
    """

    def __init__(self, container: Container, reader: Reader) -> None:
        self.container, self.reader = container, reader
        self.stored = {n: t for member in container.members for n, t in member.tensors.items()}
        self.tensors = dict(self.stored)
        self.layers: dict[str, Stored] = {}
        self.conventions: dict[str, str] = {}
        """The convention of each layer."""
        self.problems: list[Message] = []
        self.unscaled: dict[str, Message] = {}
        """The weights whose scale is missing, each with the error to raise if it is used."""
        self.notes = [note for member in container.members for note in member.notes]
        self.quirks: dict[str, list[str]] = defaultdict(list)
        """Irregularities that weightpress reads but ComfyUI does not: the tensors, by kind."""
        self.metadata: dict[str, str] = {}
        """The metadata of all files. Where they differ, the first file wins."""
        for member in container.members:
            for key, value in member.metadata.items():
                self.metadata.setdefault(key, value)
        self.current = ""
        """The name of the convention whose reader is running."""
        self.configs = quantization_configs(container)
        self.unknown_method = unknown_method(self.configs, self.stored)
        if self.unknown_method:
            self.problems.append(self.unknown_method)

    @cached_property
    def quantization_config(self) -> Mapping[str, Any]:
        """All quantization configs merged into one. Where they differ, ``config.json`` wins."""
        return {key: value for _, config in reversed(self.configs) for key, value in config.items()}

    def ending(self, *suffixes: str) -> list[tuple[str, str]]:
        """Return (name without the suffix, name) for each unclaimed tensor with such a suffix."""
        names = [name for name in self.tensors if name.endswith(suffixes)]
        return [(name.removesuffix(next(filter(name.endswith, suffixes))), name) for name in names]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Record an error in the block instead of raising it, so that ``inspect`` can list all."""
        try:
            yield
        except WeightpressError as error:
            self.problems.append(error.message)

    def check(self) -> None:
        if self.problems:
            raise WeightpressError.of(self.problems[0])

    def plan(self) -> Plan:
        """Return the plan that copies every layer and every other tensor unchanged."""
        weights: dict[str, Weight] = {}
        for name, tensor in self.stored.items():
            if name in self.layers:
                weights[name] = self.layers[name]
            elif name in self.tensors:
                weights[name] = Stored.plain(name, tensor)
        notes = *self.notes, *(finding.message for finding in self.container.findings)
        return Plan(self.container, weights, self.metadata, notes=notes, unscaled=self.unscaled)

    def error(self, name: str, cause: str, remedy: str = FROM_ORIGINAL) -> WeightpressError:
        path = self.stored[name].path if name in self.stored else None
        return WeightpressError(cause, remedy, path or self.container.path, name)

    def take(self, name: str, needed_by: str) -> Tensor:
        """Remove and return an unclaimed tensor. If there is none, raise about ``needed_by``."""
        if name in self.tensors:
            return self.tensors.pop(name)
        if name in self.layers:
            cause = f"it describes {name}, which has a scale of another convention already."
            raise self.error(needed_by, f"{cause} The two contradict each other.")
        raise self.error(needed_by, f"it needs {name}, which the checkpoint lacks.", DOWNLOAD_AGAIN)

    def take_number(self, name: str) -> float | None:
        """Take a tensor of one element and return its value, or None if there is no such tensor."""
        if (tensor := self.tensors.pop(name, None)) is None:
            return None
        if math.prod(tensor.shape) != 1:
            raise self.error(name, f"it is {describe(tensor)}, but should be one number.")
        return float(self.numbers(name, tensor)[0])

    def numbers(self, name: str, tensor: Tensor) -> Array:
        """Read a small floating-point tensor as a flat float32 array."""
        return np.frombuffer(self.floats(name, tensor).whole(self.reader), np.float32)

    def floats(self, name: str, tensor: Tensor) -> Tensor:
        """Return a scale as a lazy float32 tensor, or raise if it is not floating point."""
        if tensor.dtype not in {*FLOATS, *BYTE_VALUES}:
            raise self.error(name, f"it is {tensor.dtype}, which is no type for a scale.")
        return as_float32(tensor)

    def take_input_scale(self, name: str) -> float | None:
        """Take an input scale and return its value, or None if it is absent or unusable.

        A scale of 1 counts as absent, because writers store 1 when they have measured nothing.
        """
        if name in self.tensors and math.prod(self.tensors[name].shape) != 1:
            del self.tensors[name]  # ComfyUI cannot use an input scale per channel.
        scale = self.take_number(name)
        if scale == 0:
            self.quirks["zero_scale"].append(name)
        return scale if scale is not None and 0 < scale < math.inf and scale != 1 else None

    def lacks_scale(self, name: str, cause: str) -> None:
        """Record that a weight's scale is missing. That is an error only if the weight is used."""
        remedy = "Get the complete download, or leave such weights in FP8 with {keep_unscaled}."
        self.unscaled.setdefault(name, self.error(name, cause, remedy).message)

    def claim(
        self, name: str, shape: Shape, format: Format, tensors: dict[str, Tensor], inputs: Inputs
    ) -> None:
        """Record a layer, after checking that its tensors have the sizes that its format needs."""
        layer = Stored(name=name, shape=shape, format=format, tensors=tensors, inputs=inputs)
        for role, part in layer.layout.items():
            if tensors[role].nbytes != part.nbytes:
                cause = f"its {role} is {describe(tensors[role])}, but {format.name} of this shape"
                raise self.error(name, f"{cause} needs {part.dtype} {list(part.shape)}.")
        if name in self.tensors:
            raise self.error(
                name, "it is there both quantized and not: the two contradict each other."
            )
        self.layers[name], self.conventions[name] = self._without_zero_scale(layer), self.current
        self.stored.setdefault(name, tensors["weight"])

    def _without_zero_scale(self, layer: Stored) -> Stored:
        """Replace a layer whose single scale is 0 with codes of zero and a scale of 1.

        Such a layer is all zeros, but its writer computed the codes as 0 / 0, so they may be NaN.
        """
        for role, part in layer.layout.items():
            if part.shape or part.stripe:  # Not a scale of the whole layer.
                self._check_first_scales(layer, role)
                continue
            scale = self.numbers(layer.name, layer.tensors[role])[0]
            if not math.isfinite(scale):
                raise self.error(layer.name, f"its {role} is {scale}.", DOWNLOAD_AGAIN)
            if scale == 0:
                self._check_no_values(layer, role, layer.tensors["weight"].nbytes)
                self.quirks["zero_scale"].append(layer.name)
                zeros: dict[str, Tensor] = {
                    other: FilledTensor(part.dtype, part.shape, b"\0", layer.path)
                    for other, part in layer.layout.items()
                }
                return replace(layer, tensors=zeros | {role: scalar(1)})
        return layer

    def _check_first_scales(self, layer: Stored, role: str) -> None:
        """Raise an error if the first row has codes, but all its scales are 0."""
        part, codes, height = layer.layout[role], layer.layout["weight"], layer.matrix[0]
        if role == "weight" or part.dtype != "F32" or not (part.stripe and part.nbytes):
            return
        with self.reader.borrowing():
            if not layer.tensors[role].read(0, part.span(range(1), height)[1], self.reader).any():
                self._check_no_values(layer, role, codes.span(range(1), height)[1])

    def _check_no_values(self, layer: Stored, role: str, size: int) -> None:
        """Raise if the first ``size`` bytes of codes hold real values, although their scale is 0.

        A layer of zeros has only the codes that a writer gets from 0 / 0: zero or NaN.
        """
        tensor, seen = layer.tensors["weight"], np.zeros(256, bool)
        for start in {0, size // 2, max(size - _PIECE, 0)} if size else ():
            with self.reader.borrowing():
                seen[tensor.read(start, min(start + _PIECE, size), self.reader)] = True
        if (values := FP8_VALUES.get(layer.layout["weight"].dtype)) is not None:
            has_values = np.nan_to_num(values[seen]).any()
        else:  # NaN becomes the same integer everywhere, apart from its sign.
            has_values = len(set(np.flatnonzero(seen) & 0x77)) > 1
        if has_values:
            cause = f"its {role} is 0, but its codes are not, so the scale is lost."
            raise self.error(layer.name, cause, DOWNLOAD_AGAIN)


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
