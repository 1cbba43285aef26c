"""Arithmetic on arrays, in three backends that give the same bytes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .backend import Backend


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


def choose_backend(name: str) -> tuple[Backend, list[str]]:
    """The named backend, or for ``auto`` the first that runs and why those before it did not."""
    failures: list[str] = []
    for candidate in _preference() if name == "auto" else [name]:
        try:
            return BACKENDS[candidate](), failures
        except Exception as error:  # A broken install raises anything, not only ImportError.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            failures.append(f"{candidate} does not run here ({reason})")
    raise BackendUnavailableError("; ".join(failures))


def _preference() -> list[str]:
    # Starting torch and CUDA takes longer than the GPU saves, so it is used only where torch is
    # loaded already, as in ComfyUI.
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        return ["triton", "numba", "torch"]
    return ["numba", "torch"]
