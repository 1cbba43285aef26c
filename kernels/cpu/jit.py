"""How the loops are compiled and cached."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

# Without numpy's error model every division checks for zero, and no loop is vectorized.
# The loops allocate nothing, so they need no reference counts on the rows that they slice.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# numba's cache holds the name of the module, which differs between the node pack and the command
# line, and notices edits only to a function's own file. So both go into the cache file's name.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_CACHE_TAG = f"{zlib.crc32(ascii(__name__).encode() + _SOURCES):08x}"


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled functions call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function on its first call, and keep the result on disk where that is possible."""
    function.__qualname__ += f"_{_CACHE_TAG}"
    try:
        compiled = numba.njit(cache=True, **OPTIONS)(function)
    except RuntimeError:  # No folder that numba tries is writable.
        return numba.njit(**OPTIONS)(function)
    with suppress(AttributeError):
        _load_without_compiler(compiled._cache)
    return compiled


def _load_without_compiler(cache: Any) -> None:
    """numba imports its whole compiler before it looks in its cache, which doubles the start-up.

    These loops use none of its run-time library, so their machine code loads without that.
    """
    usual, bare = cache.load_overload, cache._load_overload

    def load(signature: Any, context: Any) -> Any:
        with suppress(Exception):
            if (found := bare(signature, context)) is not None:
                return found
        return usual(signature, context)

    cache.load_overload = load
