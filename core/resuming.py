"""Telling whether a shard that a killed run finished is the one that this run would write."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import astuple, fields, is_dataclass
from functools import cache, partial
from pathlib import Path, PurePath
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ..kernels.numbers import Loss
from .computed import Survival
from .output import WeightFile
from .stream import Measured

_SIMPLE = (str, int, float, range, PurePath, np.generic, type(None))


class _UnknowableError(Exception):
    """The plan holds something, such as a tensor in memory, whose value no later run can check."""


def keys_of(files: Iterable[WeightFile], backend: str) -> dict[Path, str]:
    """A digest of each file's whole plan, down to its inputs' sizes and times, and of this code."""
    try:
        return {file.path: _digest((_code(), backend, file), {}).hex() for file in files}
    except _UnknowableError:
        return {}


def recorded(measured: Mapping[str, Measured]) -> dict[str, Any]:
    return {name: astuple(figures) for name, figures in measured.items()}


def restored(result: Mapping[str, Any]) -> dict[str, Measured]:
    return {
        name: Measured(Loss(*loss), amax, Survival(*survival))
        for name, (loss, amax, survival) in result.items()
    }


@cache
def _code() -> list[bytes]:
    folders = (Path(__file__).parents[1] / name for name in ("core", "kernels"))
    return [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]


def _digest(value: Any, known: dict[int, tuple[Any, bytes]]) -> bytes:
    if isinstance(value, _SIMPLE):
        return ascii(value).encode() + b","
    if id(value) not in known:
        digest = hashlib.sha256(type(value).__name__.encode())
        if isinstance(value, bytes):
            digest.update(value)
        else:
            digest.update(b"".join([_digest(part, known) for part in _parts(value)]))
        known[id(value)] = value, digest.digest()  # The value stays alive, and so does its id.
    return known[id(value)][1]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | list):
        return value
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value) if field.compare]
    if isinstance(value, Mapping):
        return *value, *value.values()
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__qualname__, value.__code__.co_firstlineno, cells, value.__defaults__
    raise _UnknowableError
