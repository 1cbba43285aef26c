"""The node that opens a checkpoint."""

from __future__ import annotations

from ..core.checkpoint import Checkpoint, load
from ..core.containers import locate, side_files
from ..core.containers.folders import DESCRIPTIONS
from ..core.conventions.fp4 import LAYOUTS
from . import folders
from .base import InputTypes, Node, choice, graph_errors, text

_WEIGHTS_KEY = "For a pickle with several sets of weights: which to take, such as params_ema."


class LoadCheckpointFP8(Node):
    DESCRIPTION = (
        "Opens a checkpoint: safetensors, shards, a pickle or GGUF, quantized or not. "
        "It reads only the header, so it is instant and takes no memory."
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = "A model in one of ComfyUI's model folders. A set of shards is listed once."
        layouts = choice(["auto", *LAYOUTS], "How NVFP4 is laid out, if the file does not say.")
        return {
            "required": {"ckpt_name": choice(folders.checkpoints(), tooltip)},
            "optional": {"source_layout": layouts, "weights_key": text(_WEIGHTS_KEY)},
        }

    @classmethod
    def IS_CHANGED(cls, ckpt_name: str | None = None, **_: object) -> str | float:
        if not isinstance(ckpt_name, str):
            return float("nan")  # A linked name is not known yet, and NaN never equals itself.
        files, index, _map = locate(folders.find_checkpoint(ckpt_name))
        beside = [*map(files[0].with_name, DESCRIPTIONS), side_files.map_file(files[0])]
        return folders.stamp([*files, *filter(None, [index]), *beside])

    def run(
        self, ckpt_name: str, source_layout: str = "auto", weights_key: str = ""
    ) -> tuple[Checkpoint]:
        with graph_errors():
            layout = None if source_layout == "auto" else source_layout
            path = folders.find_checkpoint(ckpt_name)
            return (load(path, source_layout=layout, weights_key=weights_key.strip() or None),)
