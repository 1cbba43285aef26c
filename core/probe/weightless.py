"""Building and loading a torch model without memory, and tracing where each tensor ends up.

A torch function mode does both. It affects only the thread that enters it, and patches nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LARGEST_REAL_TENSOR = 1 << 20
"""Constructors compute with small tensors, so those stay real. Larger ones are meta tensors."""
_FILLING_FACTORIES = {torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_INITIALISERS = {"normal_", "uniform_", "kaiming_uniform_", "constant_", "erfinv_", "fill_"}
_RANDOM = {
    "rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "normal_",
    "uniform_", "kaiming_uniform_", "bernoulli_", "random_", "exponential_",
}  # fmt: skip
"""These get a private generator, because a sampler in another thread may use the global one."""
_RANDOM_LIKE: dict[object, str] = {torch.rand_like: "uniform_", torch.randn_like: "normal_"}
"""In most releases of torch these take no generator, so an empty tensor is filled instead."""
_STAND_IN_VALUES: dict[object, object] = {
    torch.Tensor.item: 0,
    torch.Tensor.__bool__: False,
    torch.Tensor.__int__: 0,
    torch.Tensor.__float__: 0.0,
}
"""A few loaders look at a weight's values to choose between variants with the same layers."""


class Weightless(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.widths_read: set[str] = set()
        self.has_built = False
        """Whether a parameter was made, which shows that a loader recognised the file."""
        self._generator = torch.Generator()
        self._has_marked_real_tensors = False
        self._sources: dict[int, tuple[object, frozenset[str]]] = {}
        self._matrices: dict[int, tuple[torch.Tensor, str]] = {}

    def follow(self, name: str, tensor: torch.Tensor) -> None:
        """Trace a tensor of the file under this name."""
        self._mark(tensor, frozenset([name]))
        if tensor.ndim > 1:
            self._matrices[id(tensor)] = tensor, name

    def sources(self, tensor: torch.Tensor) -> frozenset[str]:
        """The tensors of the file that this one was made from."""
        sources: frozenset[str] = frozenset()
        for storage in _storages(tensor):
            if id(storage) in self._sources:
                sources |= self._sources[id(storage)][1]
        return sources

    def _mark(self, tensor: torch.Tensor, sources: frozenset[str]) -> None:
        # Views and parameters share their tensor's storage. Holding it keeps its id from reuse.
        for storage in _storages(tensor):
            self._sources[id(storage)] = storage, sources

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.__name__ in ("__get__", "__set__", "size", "dim", "numel", "nelement"):
            return self._attribute(function, args, kwargs)
        if function in _RANDOM_LIKE:
            fill = getattr(torch.empty_like(*args, **kwargs), _RANDOM_LIKE[function])
            return fill(generator=self._generator)
        if function.__name__ in _RANDOM and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        if function is torch.empty or function in _FILLING_FACTORIES:
            self.has_built = True
            tensor = function(*args, **kwargs | {"device": "meta"})
            if function is torch.empty or tensor.numel() > _LARGEST_REAL_TENSOR:
                return tensor
            return function(*args, **kwargs | {"device": "cpu"})
        inputs = list(_tensors([*args, *kwargs.values()] if kwargs else args))
        if any(tensor.is_meta for tensor in inputs):
            result = _without_values(function, args, kwargs, inputs[0])
        else:
            result = function(*args, **kwargs)
            if type(result) is torch.Tensor and result.numel() > _LARGEST_REAL_TENSOR:
                result = result.to("meta")
            if not self._has_marked_real_tensors:  # This saves much time in some constructors.
                return result
        read = inputs[1:] if function is torch.Tensor.copy_ else inputs
        if sources := frozenset().union(*map(self.sources, read)):
            for tensor in _tensors([args[0] if function is torch.Tensor.__setitem__ else result]):
                self._mark(tensor, sources)
                self._has_marked_real_tensors |= not tensor.is_meta
        return result

    def _attribute(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if id(args[0]) not in self._matrices:
            return result
        tensor, name = self._matrices[id(args[0])]
        if isinstance(result, torch.Size):
            return _WatchedShape(result, lambda: self.widths_read.add(name))
        if function is torch.Tensor.size and args[1:] in ((-1,), (tensor.ndim - 1,)):
            self.widths_read.add(name)
        return result


class _WatchedShape(tuple[int, ...]):
    """A shape that reports when its last side is read."""

    _report: Callable[[], None]

    def __new__(cls, shape: torch.Size, report: Callable[[], None]) -> _WatchedShape:
        watched = super().__new__(cls, shape)
        watched._report = report
        return watched

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or index in (-1, len(self) - 1):
            self._report()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[int]:
        self._report()
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(torch.Size(self))

    def numel(self) -> int:
        return torch.Size(self).numel()


def is_quantized(tensor: torch.Tensor) -> bool:
    """ComfyUI's quantized weight is a tensor subclass that wraps its codes and its scales."""
    return hasattr(tensor, "__tensor_flatten__")


def _storages(tensor: Any) -> list[object]:
    if is_quantized(tensor):
        return [getattr(tensor, name).untyped_storage() for name in tensor.__tensor_flatten__()[0]]
    return [tensor.untyped_storage()]


def _tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors(value)


def _without_values(function: Any, args: Sequence[Any], kwargs: Any, first: torch.Tensor) -> Any:
    """Carry out an operation of which at least one input is a meta tensor."""
    if function in _STAND_IN_VALUES:
        return _STAND_IN_VALUES[function]
    if function in (torch.Tensor.copy_, torch.Tensor.cpu) or function.__name__ in _INITIALISERS:
        return first
    if function is torch.Tensor.to:
        wanted = (getattr(value, "dtype", value) for value in (*args[1:], *kwargs.values()))
        dtype = next((value for value in wanted if isinstance(value, torch.dtype)), first.dtype)
        return first.to(dtype)
    return function(*_on_meta(args), **{key: _on_meta(value) for key, value in kwargs.items()})


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_meta else value.to("meta")
    return type(value)(map(_on_meta, value)) if type(value) in (list, tuple) else value
