"""Choosing the kind of output from its name, the options and the model's formats."""

from __future__ import annotations

from pathlib import Path

from ..base.errors import Message, PathLike, WeightpressError
from ..base.sizes import parse_size
from ..checkpoint import Checkpoint
from ..containers.kinds import GGUF, SAFETENSORS
from ..conventions import CONVENTIONS
from ..disk.reader import absolute
from ..loaders.comfyui import ComfyUI
from ..output.destination import Destination, output_kind_of
from ..weights.plan import RequestedFormat
from .options import SaveOptions


def choose_destination(
    checkpoint: Checkpoint, options: SaveOptions, comfyui: ComfyUI, path: PathLike | None = None
) -> Destination:
    """The path's extension decides or, with no path, the formats and the convention."""
    is_plain = options.convention == "comfy" and options.shard_size is None
    if _is_gguf_output(checkpoint, path, is_plain):
        if not is_plain:
            cause = "A GGUF output is one file, and has a convention of its own."
            raise WeightpressError(cause, "Leave {convention} and {shard_size} at their defaults.")
        return Destination.for_gguf(comfyui, options.gguf_architecture)
    if options.gguf_architecture:
        raise WeightpressError("The output is not GGUF.", "Leave {gguf_architecture} out.")
    convention = CONVENTIONS[options.convention]
    kind = None if path is None else output_kind_of(absolute(path))
    return Destination(
        comfyui,
        kind or SAFETENSORS,
        convention,
        folder=not convention.for_comfyui if path is None else kind is None,
        shard_size=None if options.shard_size is None else parse_size(options.shard_size),
    )


def _is_gguf_output(checkpoint: Checkpoint, given: PathLike | None, can_be_gguf: bool) -> bool:
    """Raises an error if the path is for one kind of file and the formats are for the other."""
    goal = checkpoint.goal or RequestedFormat()
    if given is None:
        return bool(goal.gguf) or (checkpoint.is_gguf and can_be_gguf)
    path = Path(given)
    is_gguf = output_kind_of(absolute(path)) is GGUF
    if goal.gguf in (None, is_gguf):
        return is_gguf
    asked = goal.format or "the format of these layers"
    source = str(checkpoint.opened.container.path)
    if is_gguf:
        cause = f"a GGUF file cannot hold {asked}."
        remedy = "Choose a GGUF format such as q8_0 or q4_k_m, or end the name in .safetensors."
        command: tuple[str, ...] = "quantize", source, "--format", "q8_0", "-o", str(path)
    else:
        cause, remedy = f"only a GGUF file can hold {asked}.", "End the name in .gguf."
        right = path.with_suffix(".gguf") if output_kind_of(absolute(path)) else f"{path}.gguf"
        command = ("quantize", source, "--format", asked, "-o", str(right)) if goal.format else ()
    raise WeightpressError.of(Message(cause, remedy, path, command=command))
