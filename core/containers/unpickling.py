"""Unpickling what ``torch.save`` wrote, without importing or running anything that it names.

A pickle can call only what ``find_class`` returns. For torch's own rebuild functions, ours returns
functions that only describe the tensor. For other names it returns a stand-in class, which does
nothing but store its arguments.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

from ..base.dtypes import TORCH_NAMES

_DTYPES = {name: ours for ours, name in TORCH_NAMES.items()}
_STORAGES = {
    "DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16",
    "LongStorage": "I64", "IntStorage": "I32", "ShortStorage": "I16", "CharStorage": "I8",
    "ByteStorage": "U8", "BoolStorage": "BOOL", "ComplexFloatStorage": "C64",
    "UntypedStorage": "U8",
}  # fmt: skip
_PROGRAM_MODULES = ("os", "posix", "nt", "subprocess", "socket", "sys", "runpy", "shutil")
_PROGRAM_BUILTINS = ("eval", "exec", "execfile", "compile", "open", "__import__")
"""No checkpoint needs these modules and builtins.

A stand-in would make them harmless too, but the file is refused so that the user is warned.
"""


class HoldsCodeError(Exception):
    """The pickle names something that only a harmful file would call."""


class Dtype(NamedTuple):
    name: str


class Storage(NamedTuple):
    key: str
    dtype: str


class View(NamedTuple):
    """A tensor, described by where its elements lie in a storage."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class StandIn:
    """A placeholder for an object whose class is not imported. ``name`` is the class's name."""

    name = ""
    arguments: list[Any]
    """The arguments of the constructor, followed by any state and appended items."""
    entries: dict[Any, Any]
    """The object's items, if its class is a kind of dict."""

    def __new__(cls, *arguments: Any, **options: Any) -> StandIn:
        self = super().__new__(cls)
        self.arguments, self.entries = [*arguments, options], {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.arguments.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __call__(self, *arguments: Any) -> StandIn:
        return type(self)(*arguments)

    def append(self, value: Any) -> None:
        self.arguments.append(value)


class _Dict(dict[Any, Any]):
    """Replaces ``OrderedDict``, and drops the attributes that torch sets on a state dict."""

    def __setstate__(self, state: Any) -> None:
        pass


class Unpickler(pickle.Unpickler):
    """Loads tensors as ``View`` objects, and collects their storages in ``storages``."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.storages: dict[str, Storage] = {}
        self._stand_ins: dict[str, type[StandIn]] = {}

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        full_name = f"{module}.{name}"
        builtin = package in ("builtins", "__builtin__")
        if package in _PROGRAM_MODULES or (builtin and name in _PROGRAM_BUILTINS):
            raise HoldsCodeError(full_name)
        if full_name == "collections.OrderedDict":
            return partial(_Dict)
        if package == "torch" and (dtype := _DTYPES.get(name) or _STORAGES.get(name)):
            return Dtype(dtype)
        if package == "torch" and name in _REBUILDERS:
            # Wrapped, because a pickle can set attributes on the object that it gets.
            return partial(_REBUILDERS[name])
        if full_name not in self._stand_ins:
            self._stand_ins[full_name] = type("StandIn", (StandIn,), {"name": full_name})
        return self._stand_ins[full_name]

    def persistent_load(self, identifier: Any) -> Any:
        kind, described, key, *_ = identifier
        if kind != "storage":
            return described  # Before torch 1.6, a module's class was saved as a persistent id.
        if not isinstance(described, Dtype):
            return described()
        if any(identifier[5:]):
            raise pickle.UnpicklingError("a storage is a view of another, as before torch 0.4")
        return self.storages.setdefault(str(key), Storage(str(key), described.name))


def _stand_in(name: str, *arguments: Any) -> StandIn:
    return type("StandIn", (StandIn,), {"name": name})(*arguments)


def _view(storage: Any, dtype: Any, offset: Any, shape: Any, strides: Any, flags: Any) -> Any:
    for part in (storage, dtype):
        if not isinstance(part, Storage | Dtype):
            return _stand_in(f"tensor of {part.name}")
    if flags and any(flags.values()):
        return _stand_in(f"tensor with the flags {', '.join(flags)}")
    numbers = (offset, *shape, *strides)
    if len(shape) != len(strides) or not all(type(n) is int and 0 <= n < 2**63 for n in numbers):
        raise pickle.UnpicklingError("a tensor's shape is not a list of sizes")
    return View(storage, dtype.name, offset, tuple(shape), tuple(strides))


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    dtype = Dtype(storage.dtype) if isinstance(storage, Storage) else storage
    return _view(storage, dtype, offset, shape, strides, rest[2] if len(rest) > 2 else None)


def _tensor_with_dtype(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _view(storage, rest[2], offset, shape, strides, rest[3] if len(rest) > 3 else None)


def _wrapped(tensor: Any, *rest: Any) -> Any:
    return tensor


def _subclass(rebuild: Any, kind: Any, arguments: Any, state: Any) -> Any:
    """Rebuild a plain tensor. A subclass becomes a stand-in, since its data could mean anything."""
    plain = kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter")
    return rebuild(*arguments) if plain else _stand_in(f"tensor of {kind.name}", arguments, state)


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": _tensor_with_dtype,
    "_rebuild_parameter": _wrapped,
    "_rebuild_parameter_with_state": _wrapped,
    "_rebuild_device_tensor_from_cpu_tensor": _wrapped,
    "_rebuild_from_type_v2": _subclass,
}
