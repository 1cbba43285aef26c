"""What readers of conventions work on: the tensors that no reader has claimed yet."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..containers.base import Container
from ..dtypes import FLOATS, to_float32
from ..files import Reader
from ..formats.base import Format
from ..messages import DOWNLOAD_AGAIN, Message, WeightpressError
from ..tensors import Shape, Tensor
from ..weights import Inputs, Stored


class Evidence:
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
        self.current = ""

    @property
    def quantization_config(self) -> Mapping[str, Any]:
        config = self.container.config.get("quantization_config")
        return config if isinstance(config, dict) else {}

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

    def error(self, name: str, cause: str, remedy: str = DOWNLOAD_AGAIN) -> WeightpressError:
        path = self.stored[name].path if name in self.stored else None
        return WeightpressError(cause, remedy, path or self.container.path, name)

    def take(self, name: str, needed_by: str) -> Tensor:
        if name in self.tensors:
            return self.tensors.pop(name)
        if name in self.layers:
            cause = f"it describes {name}, which has a scale of another convention already."
            raise self.error(needed_by, f"{cause} The two contradict each other.")
        raise self.error(needed_by, f"it needs {name}, which the checkpoint lacks.")

    def take_number(self, name: str) -> float | None:
        """The value of a one-element tensor, if there is one of that name."""
        if (tensor := self.tensors.pop(name, None)) is None:
            return None
        if tensor.dtype not in FLOATS or math.prod(tensor.shape) != 1:
            raise self.error(name, f"it is {describe(tensor)}, but should be one number.")
        return float(to_float32(np.frombuffer(tensor.whole(self.reader), "u1"), tensor.dtype)[0])

    def take_input_scale(self, name: str) -> float | None:
        """A calibrated input scale. Writers store 1 where they have measured nothing."""
        if name in self.tensors and math.prod(self.tensors[name].shape) != 1:
            del self.tensors[name]  # The loader has no use for one per channel.
        scale = self.take_number(name)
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
        self.layers[name], self.conventions[name] = layer, self.current


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
