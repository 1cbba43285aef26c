"""Arithmetic on arrays, in three backends that give the same bytes."""

from __future__ import annotations

import sys
from collections.abc import Callable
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


def choose_backend(name: str, searching: bool = False) -> tuple[Backend, list[str]]:
    """Return the named backend, or for ``auto`` the first one that runs here.

    The second result says why each backend that was tried before it failed. ``auto`` tries Triton
    only if the job is ``searching`` for scales, since the GPU gains little on other work.
    """
    if name != "auto":
        order = [name]
    elif searching and gpu_is_started():
        order = ["triton", "numba", "torch"]
    else:
        order = ["numba", "torch"]
    failures: list[str] = []
    for candidate in order:
        try:
            return BACKENDS[candidate](), failures
        except Exception as error:  # A broken install raises anything, not only ImportError.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            failures.append(f"{candidate} does not run here ({reason})")
    raise BackendUnavailableError("; ".join(failures))


def gpu_is_started() -> bool:
    """Whether torch is already imported and has a GPU, as in ComfyUI.

    Starting torch and CUDA only for one job takes longer than the GPU saves.
    """
    torch = sys.modules.get("torch")
    return torch is not None and torch.cuda.is_available()
