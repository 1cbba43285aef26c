"""The options of saving."""

from __future__ import annotations

from dataclasses import dataclass

from ...kernels import BACKENDS
from ..base.options import Kind, option
from ..conventions import CONVENTIONS
from ..loaders.options import HostOptions
from ..weights.workers import Progress


@dataclass(frozen=True, kw_only=True)
class SaveOptions(HostOptions):
    convention: str = option(
        "comfy",
        Kind.CHOICE,
        "comfy is for today's ComfyUI, and legacy also for releases before 0.3.68. deepseek and "
        "sidecar are for other tools, and are saved as a folder.",
        choices=CONVENTIONS,
    )
    shard_size: str | int | None = option(
        None,
        Kind.SIZE,
        "Split the output into files of this size, such as 5GB. Stock loaders cannot open those.",
    )
    overwrite: bool = option(False, Kind.SWITCH, "Replace an output that exists already.")
    backend: str = option(
        "auto",
        Kind.CHOICE,
        "What computes. auto takes the GPU only where it is expected to win.",
        choices=("auto", *BACKENDS),
    )
    dry_run: bool = option(
        False, Kind.SWITCH, "Show the plan and its exact size, and write no model."
    )
    gguf_architecture: str | None = option(
        None,
        Kind.TEXT,
        "The label in a GGUF file, such as flux, for a family that ComfyUI-GGUF does not list.",
    )
    skip_existing: bool = option(
        False,
        Kind.SWITCH,
        "Skip an output that was already made from the same weights with the same options.",
    )
    progress: Progress | None = None
