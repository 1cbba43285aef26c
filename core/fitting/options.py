"""The options of ``fit``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..base.errors import PathLike
from ..base.options import Kind, option, same_as
from ..hardware.gpus import Gpu
from ..loaders.options import HostOptions
from ..planning.options import QuantizeOptions
from ..saving.options import SaveOptions
from ..weights.workers import Progress


@dataclass(frozen=True, kw_only=True)
class FitOptions(HostOptions):
    comfyui: PathLike | None = option(
        None, Kind.FOLDER, "The ComfyUI whose model folders to use, and to calibrate in."
    )
    models: PathLike | None = option(
        None, Kind.FOLDER, "A bare models folder, with diffusion_models and the others in it."
    )
    gpu: Gpu | str | None = option(
        None, Kind.TEXT, "The GPU of the PC, such as 'RTX 3060'. The default is this machine's."
    )
    ram: str | int | None = same_as(QuantizeOptions, "ram")
    size: str | int | None = option(
        None, Kind.SIZE, "A bound on all the workflow's models together, such as 30GB."
    )
    bake_loras: bool = option(
        False, Kind.SWITCH, "Merge the LoRAs that are on into their models, and remove their nodes."
    )
    calibrate: bool = option(
        False,
        Kind.SWITCH,
        "Run the workflow in that ComfyUI, for less error and for pictures of before and after.",
    )
    prompts: PathLike | None = option(
        None, Kind.FILE, "Your own prompts to calibrate on, one to a line."
    )
    dry_run: bool = same_as(SaveOptions, "dry_run")
    overwrite: bool = option(
        False, Kind.SWITCH, "Replace the new workflow or the report, if it exists. Never a model."
    )
    backend: str = same_as(SaveOptions, "backend")
    report: PathLike | None = None
    progress: Progress | None = None
    announce: Callable[[str], None] | None = None
    """It is told what the job is about to do."""
