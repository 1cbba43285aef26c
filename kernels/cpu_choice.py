"""Choosing a backend for work that has to run on the CPU."""

from __future__ import annotations

from .backend import Backend


def cpu_backend() -> Backend:
    try:
        from .cpu import NumbaBackend

        return NumbaBackend()
    except Exception:  # A broken install of numba can raise anything.
        from .reference import TorchBackend

        return TorchBackend("cpu")
