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
) -> tuple[Checkpoint, Destination]:
    """The settled checkpoint, and its destination.

    The path's extension decides or, with no path, the formats and the convention.
    """
    kind = None if path is None else output_kind_of(absolute(path))
    convention = CONVENTIONS[options.convention]
    is_plain = options.convention == "comfy" and options.shard_size is None
    both = {
        True: Destination.for_gguf(comfyui, options.gguf_architecture),
        False: Destination(
            comfyui,
            kind or SAFETENSORS,
            convention,
            folder=not convention.for_comfyui if path is None else kind is None,
            shard_size=None if options.shard_size is None else parse_size(options.shard_size),
        ),
    }
    is_open = path is None and is_plain
    checkpoint = checkpoint.settled(both if is_open else {kind is GGUF: both[kind is GGUF]})
    goal = checkpoint.goal or RequestedFormat()
    if path is None:
        is_gguf = bool(goal.gguf) or (checkpoint.is_gguf and is_plain)
    elif goal.gguf not in (None, is_gguf := kind is GGUF):
        raise _other_container(checkpoint, goal, Path(path), is_gguf)
    if is_gguf and not is_plain:
        cause = "A GGUF output is one file, and has a convention of its own."
        raise WeightpressError(cause, "Leave {convention} and {shard_size} at their defaults.")
    if options.gguf_architecture and not is_gguf:
        raise WeightpressError("The output is not GGUF.", "Leave {gguf_architecture} out.")
    return checkpoint, both[is_gguf]


def _other_container(
    checkpoint: Checkpoint, goal: RequestedFormat, path: Path, is_gguf: bool
) -> WeightpressError:
    """The error if the path is for one kind of file, and the formats are for the other."""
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
    return WeightpressError.of(Message(cause, remedy, path, command=command))
