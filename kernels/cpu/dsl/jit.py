"""Compiling and caching the CPU kernels.

A kernel's Python function runs only at compile time, with stand-ins for its arguments, and each
operation on them emits an LLVM vector instruction. That compiles several times faster than a loop
that numba must type and LLVM must vectorize, and it runs faster too. numba does the rest: it
generates the machine code, caches it and calls it.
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
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from ... import numbers
from ...numbers import Array
from .memory import Buffer
from .values import BUILDER, Value

_OPTIONS = {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True}

# numba's cache stores the module's name, which differs between the node pack and the command line.
# It also notices edits to this file only. So the module's name and all the kernels' sources are
# hashed into the name of each cache file.
_SOURCES = [Path(numbers.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))]
_EDITION = ascii((__name__, numba.__version__)).encode() + b"".join(map(Path.read_bytes, _SOURCES))


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make a function a kernel, which is compiled on its first call.

    Its positional arguments are arrays and integers. Its keyword arguments are compile-time
    constants. Each combination of constants and dtypes is cached under its own name. With a shared
    name, numba would number the cache files, and two processes that compile at the same time could
    give the same number to different code.

    If one kernel calls another, the other's code becomes part of it.
    """
    variants: dict[tuple[object, ...], Any] = {}

    def call(*arguments: Any, **constants: object) -> None:
        if isinstance(arguments[0], Buffer):
            function(*arguments, **constants)
            return
        kinds = [(a.dtype, a.ndim) for a in arguments if isinstance(a, np.ndarray)]
        key = (*constants.items(), *kinds)
        if (variant := variants.get(key)) is None:
            digest = hashlib.sha256(_EDITION + ascii(key).encode()).hexdigest()
            name = f"{function.__name__}_{digest[:16]}"
            variant = _compiled(partial(function, **constants), name)
            if any(dtype == np.float16 for dtype, _ in kinds):
                variant = partial(_call_without_float16, variant)
            variant = variants.setdefault(key, variant)
        variant(arguments)

    return call


def _call_without_float16(compiled: Any, arguments: tuple[Array | int, ...]) -> None:
    """numba has no float16, so a kernel gets the bits of such an array as int16."""
    compiled(tuple(map(_without_float16, arguments)))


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

    # Each kernel gets a copy of _shell with ``body`` as a global. A closure would miss the cache.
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

    numba imports its whole compiler before it looks in its cache, which doubles the start-up time.
    The kernels do not use numba's run-time library, so their machine code loads without it.
    """
    usual_load = cache.load_overload
    bare_load = cache._load_overload
    usual_save = cache.save_overload

    def load(signature: Any, context: Any) -> Any:
        with suppress(Exception):
            cached = bare_load(signature, context)
            if cached is not None:
                return cached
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


def has_wide_registers() -> bool:
    """Whether one register holds a whole vector, as with AVX-512."""
    return "+avx512f" in get_host_cpu_features()


def check_enabled() -> None:
    """Raise if numba's compiler is switched off, which some node packs do for the whole process."""
    numba.core.config.reload_config()
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
