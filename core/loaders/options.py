"""The options that say which ComfyUI a file is for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..base.errors import PathLike, WeightpressError
from ..base.options import Kind, Options, option
from ..disk.reader import absolute
from .comfyui import ComfyUI
from .releases import parse_release


@dataclass(frozen=True, kw_only=True)
class HostOptions(Options):
    comfyui: PathLike | None = option(
        None,
        Kind.FOLDER,
        "Ask the ComfyUI in this folder what the model is, and whether the file loads.",
    )
    comfyui_python: PathLike | None = option(
        None, Kind.FILE, "The Python of that ComfyUI, if it is not the one that is running."
    )
    comfyui_release: str | None = option(
        None,
        Kind.TEXT,
        "The release of ComfyUI that the file is for, such as 0.45. A size is fitted with the "
        "formats that it loads.",
    )

    @contextmanager
    def opened(self, surrounding: Path | None = None) -> Iterator[ComfyUI]:
        """Yield the ComfyUI to plan for. A ``surrounding`` one answers what the table cannot."""
        release = None if self.comfyui_release is None else parse_release(self.comfyui_release)
        folder = surrounding if self.comfyui is None else absolute(self.comfyui)
        if folder is None:
            if self.comfyui_python is not None:
                raise WeightpressError("No ComfyUI is named.", "Give its folder in {comfyui}.")
            yield ComfyUI(release=release)
            return
        from .host_process import host_in

        python = None if self.comfyui_python is None else os.fspath(self.comfyui_python)
        with host_in(folder, python, optional=self.comfyui is None) as host:
            yield ComfyUI(host=host, release=release)
