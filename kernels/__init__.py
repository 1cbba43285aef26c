"""Arithmetic on arrays, in three backends that give the same bytes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .backend import Backend

GPU_BYTES = 500_000_000
"""The most VRAM that a job takes."""


class BackendUnavailableError(Exception):
    """A backend cannot run here; the message says why."""


def _torch() -> Backend:
    from .reference import TorchBackend

    return TorchBackend()


def _numba() -> Backend:
    from .cpu import NumbaBackend

    return NumbaBackend()


def _triton() -> Backend:
    from .gpu import TritonBackend

    return TritonBackend()


BACKENDS: dict[str, Callable[[], Backend]] = {"torch": _torch, "numba": _numba, "triton": _triton}
"""Each backend is imported only when it is created, since numba and torch are slow to import."""


def choose_backend(
    name: str, searching: bool = False, faulty: Collection[str] = ()
) -> tuple[Backend, list[str]]:
    """Return the named backend, or for ``auto`` the first one that runs here and is not ``faulty``.

    The second result says why each backend that was tried before it failed. ``auto`` tries Triton
    only if the job is ``searching`` for scales, since the GPU gains little on other work.
    """
    if name != "auto":
        order = [name]
    elif searching and gpu_is_started() and find_spec("triton"):
        order = ["triton", "numba", "torch"]
    else:
        order = ["numba", "torch"]
    order = [candidate for candidate in order if candidate not in faulty]
    failures: list[str] = []
    for candidate in order:
        try:
            return BACKENDS[candidate](), failures
        except Exception as error:  # A broken install raises anything, not only ImportError.
            failures.append(f"{candidate} does not run here ({first_line(error)})")
    raise BackendUnavailableError("; ".join(failures))


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def gpu_is_started() -> bool:
    """Whether torch is already imported and has a GPU, as in ComfyUI.

    Starting torch and CUDA only for one job takes longer than the GPU saves.
    """
    torch = sys.modules.get("torch")
    return torch is not None and torch.cuda.is_available()
