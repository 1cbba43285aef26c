"""How a kernel is compiled and cached.

A kernel runs in Python only once, on stand-ins for its arguments, and so writes LLVM's vector
instructions itself. That compiles several times as fast as a loop that numba has to type and LLVM
to vectorize, and runs faster too. numba does the rest: machine code, its cache, and the call.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from ... import numbers
from ...numbers import Array
from .memory import Buffer
from .values import BUILDER, Value

_OPTIONS = {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True}

# numba's cache holds the name of the module, which differs between the node pack and the command
# line, and notices edits only to this file. So both go into the cache file's name.
_SOURCES = [Path(numbers.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))]
_EDITION = ascii((__name__, numba.__version__)).encode() + b"".join(map(Path.read_bytes, _SOURCES))


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Takes arrays and integers, and by keyword the constants that it is compiled for.

    Each set of dtypes has a name of its own too. numba numbers the files of one name, and two
    processes that compile at once can give one number to different code.
    """
    variants: dict[tuple[object, ...], Any] = {}

    def call(*arguments: Array | int, **constants: object) -> None:
        arguments = tuple(map(_without_float16, arguments))
        key = (
            *constants.items(),
            *((a.dtype, a.ndim) for a in arguments if isinstance(a, np.ndarray)),
        )
        if key not in variants:
            digest = hashlib.sha256(_EDITION + ascii(key).encode()).hexdigest()
            name = f"{function.__name__}_{digest[:16]}"
            variants.setdefault(key, _compiled(partial(function, **constants), name))
        variants[key](arguments)

    return call


def _without_float16(argument: Array | int) -> Array | int:
    if isinstance(argument, np.ndarray) and argument.dtype == np.float16:
        return argument.view(np.int16)
    return argument


def _shell(arguments: Any) -> None:
    body(arguments)  # type: ignore[name-defined]  # noqa: F821


def _compiled(function: Callable[..., None], name: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        BUILDER.set(builder)
        given = zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        function(*(_stand_in(context, type, code) for type, code in given))
        return context.get_dummy_value()

    # The body is a global of the shell's own copy: numba's cache misses on a closure.
    body = intrinsic(lambda typing_context, arguments: (numba.none(arguments), emit))
    shell = FunctionType(_shell.__code__, {"__name__": __name__, "body": body})
    shell.__qualname__ = name
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(shell)
    except RuntimeError:  # No folder that numba tries is writable.
        return numba.njit(**_OPTIONS)(shell)
    with suppress(AttributeError):
        _harden_cache(compiled._cache)
    return compiled


def _stand_in(context: Any, type: Any, code: Any) -> Buffer | Value:
    if not isinstance(type, numba.types.Array):
        return Value(code, type.name).astype(np.intp)
    if type.layout != "C":
        raise TypeError("A kernel takes only C-contiguous arrays.")
    array = context.make_array(type)(context, BUILDER.get(), code)
    shape = (Value(side, np.intp) for side in cgutils.unpack_tuple(BUILDER.get(), array.shape))
    return Buffer(array.data, type.dtype.name, tuple(shape))


def _harden_cache(cache: Any) -> None:
    """Make numba's cache faster to load, and harmless when it is damaged or cannot be written.

    numba imports its whole compiler before it looks in its cache, which doubles the start-up. The
    kernels use none of its run-time library, so their machine code loads without that.
    """
    usual_load, bare_load, usual_save = (
        cache.load_overload,
        cache._load_overload,
        cache.save_overload,
    )

    def load(signature: Any, context: Any) -> Any:
        with suppress(Exception):
            if (found := bare_load(signature, context)) is not None:
                return found
        try:
            return usual_load(signature, context)
        except Exception:  # A crash can leave a cache file empty or cut short.
            with suppress(OSError):
                cache.flush()
            return None

    def save(signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            usual_save(signature, compiled)

    cache.load_overload, cache.save_overload = load, save


def check_enabled() -> None:
    """Some node packs switch numba off for the whole process."""
    numba.core.config.reload_config()
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
