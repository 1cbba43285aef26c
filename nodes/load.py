"""The node that opens a checkpoint."""

from __future__ import annotations

from ..core.checkpoint import Checkpoint, load
from ..core.containers import locate
from . import folders
from .base import InputTypes, Node, choice, graph_errors


class LoadCheckpointFP8(Node):
    DESCRIPTION = (
        "Opens a checkpoint for conversion: one file or a set of shards, quantized or not. "
        "It reads only the header, so it is instant and takes no memory."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = "A model in one of ComfyUI's model folders. A set of shards is listed once."
        return {"required": {"ckpt_name": choice(folders.checkpoints(), tooltip)}}

    @classmethod
    def IS_CHANGED(cls, ckpt_name: str | None = None, **_: object) -> str | float:
        if not isinstance(ckpt_name, str):
            return float("nan")  # A linked name is not known yet, and NaN never equals itself.
        files, index, _map = locate(folders.find_checkpoint(ckpt_name))
        return folders.stamp([*files, *filter(None, [index]), files[0].with_name("config.json")])

    def run(self, ckpt_name: str) -> tuple[Checkpoint]:
        with graph_errors():
            return (load(folders.find_checkpoint(ckpt_name)),)
