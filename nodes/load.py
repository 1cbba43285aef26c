"""The node that opens a checkpoint."""

from __future__ import annotations

from typing import Any

from ..core.checkpoint import Checkpoint
from ..core.containers import locate, side_files
from ..core.containers.folders import DESCRIPTIONS
from ..core.opening import LoadOptions, load
from .base import InputTypes, Node, choice, graph_errors
from .host import folders
from .inputs import folded, keywords, other_inputs


class LoadCheckpointFP8(Node):
    DESCRIPTION = (
        "Opens a checkpoint: safetensors, shards, a pickle or GGUF, quantized or not. "
        "It reads only the header, so it is instant and takes no memory."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = (
            "A model or a pipeline in ComfyUI's model folders. A set of shards is listed once."
        )
        types: InputTypes = {
            "required": {"ckpt_name": choice(folders.checkpoints(), tooltip)},
            "optional": other_inputs(LoadOptions, ()),
        }
        return folded(types)

    @classmethod
    def IS_CHANGED(cls, ckpt_name: str | None = None, **_: object) -> str | float:
        if not isinstance(ckpt_name, str):
            return float("nan")  # A linked name is not known yet. NaN makes the node run again.
        path = folders.find_checkpoint(ckpt_name)
        if path.is_dir():
            return folders.stamp(sorted(path.glob("*/*")))
        files, index, _map = locate(path)
        beside = [*map(files[0].with_name, DESCRIPTIONS), side_files.map_file(files[0])]
        indexes = [index] if index else []
        return folders.stamp([*files, *indexes, *beside])

    def run(self, ckpt_name: str, **values: Any) -> tuple[Checkpoint]:
        with graph_errors():
            return (load(folders.find_checkpoint(ckpt_name), **keywords(LoadOptions, values)),)
