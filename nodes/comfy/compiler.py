"""Switching off ComfyUI's memory compiler while our hooks run inside a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_memory_compiler() -> Iterator[None]:
    """From about 0.35, ComfyUI records a model's GPU allocations and replays them in later calls.

    Hooks and gradients allocate tensors that do not fit that record, which can crash the process.
    """
    from comfy.cli_args import args

    before = getattr(args, "disable_comfy_compiler", False)
    args.disable_comfy_compiler = True
    try:
        yield
    finally:
        args.disable_comfy_compiler = before
