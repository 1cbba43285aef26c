"""Errors and warnings. Their remedies name an option as the user's front end calls it."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .text import command_line, printable

Audience = Literal["cli", "graph", "python"]
PathLike = str | os.PathLike[str]


class Term(NamedTuple):
    """What one option or action is called on the command line, in the nodes and in Python."""

    cli: str
    graph: str
    python: str


TERMS = {
    "keep": Term("--keep", "the keep input", "keep="),
    "target_any": Term("--target any", "target = any", 'target="any"'),
    "fp8_matmul": Term("--fp8-matmul", "the fp8_matmul input", "fp8_matmul=True"),
    "overwrite": Term("--overwrite", "the overwrite input", "overwrite=True"),
    "backend": Term("--backend", "the backend input", "backend="),
    "shard_size": Term("--shard-size", "the shard_size input", "shard_size="),
    "output": Term("-o", "the filename or folder input", "the output path"),
    "dtype": Term("--dtype", "the dtype input", "dtype="),
    "cast": Term(
        "`weightpress convert --dtype`", "the dtype input of Save Model", "convert(dtype=)"
    ),
    "keep_unscaled": Term(
        "`weightpress dequantize --keep-unscaled`",
        "Dequantize to BF16 with keep_unscaled on",
        "dequantize(keep_unscaled=True)",
    ),
    "quantize": Term("`weightpress quantize`", "the node Quantize (weightpress)", "quantize()"),
    "dequantize": Term("`weightpress dequantize`", "the node Dequantize to BF16", "dequantize()"),
    "convert": Term("`weightpress convert`", "the node Save Model", "convert()"),
    "like": Term("--like", "the like input", "like="),
    "like_input_scales": Term(
        "--like-input-scales", "the like_input_scales input", "like_input_scales=True"
    ),
    "convention": Term("--convention", "the convention input", "convention="),
    "source_layout": Term("--source-layout", "the source_layout input", "source_layout="),
    "weights_key": Term("--weights-key", "the weights_key input", "weights_key="),
    "gpu": Term("--gpu", "the gpu input", "gpu="),
    "recommended": Term("--format recommended", "format to recommended", 'format="recommended"'),
    "lora": Term("--lora", "Load LoRA and Model to Checkpoint", "apply_lora()"),
    "part": Term("--part", "the part input", "part="),
    "lora_partial": Term("--lora-partial", "lora_partial=True", "lora_partial=True"),
    "calibration": Term("--calibration", "the calibration input", "calibration="),
    "size": Term("--size or --bits", "the size or bits input", "size= or bits="),
    "exact_inputs": Term("--exact-inputs", "the exact_inputs input", "exact_inputs="),
    "measure": Term(
        "the Measure node or weightpress.measure()", "the Measure Checkpoints node", "measure()"
    ),
    "for_loras": Term("--for-loras", "the for_loras input", "for_loras=True"),
    "prune_modulation": Term("--prune-modulation", "prune_modulation", "prune_modulation="),
    "tables": Term("--tables", "the tables input", "tables="),
    "bundled_encoder": Term("--bundled-encoder", "the bundled_encoder input", "bundled_encoder="),
    "gguf_architecture": Term(
        "--gguf-architecture", "the gguf_architecture input", "gguf_architecture="
    ),
    "comfyui": Term("--comfyui", "comfyui=", "comfyui="),
    "comfyui_python": Term("--comfyui-python", "comfyui_python=", "comfyui_python="),
    "models": Term("--models", "models=", "models="),
    "calibrate": Term("--calibrate", "Calibrate", "calibrate=True"),
    "bake_loras": Term("--bake-loras", "the tick Bake LoRAs", "bake_loras=True"),
    "ask_host": Term(
        "add --comfyui with the folder of your ComfyUI, or use the nodes",
        "run it in a ComfyUI that knows the model",
        "pass comfyui= with the folder of your ComfyUI",
    ),
    "record_first": Term(
        "Run the model first",
        "Wire Calibrate's output to the sampler or encoder and to this node, and change the seed "
        "or the prompt so that it runs again",
        "Run the module inside recording() first",
    ),
    "apply_amax": Term("`weightpress apply-amax`", "the node Apply Amax Artefact", "apply_amax()"),
}

DOWNLOAD_AGAIN = "Download it again, or convert from the original model."
FROM_ORIGINAL = "Convert from the original model."


@dataclass(frozen=True)
class Message:
    """An error, warning or note: what is wrong, where, and what to do about it.

    ``remedy`` is a format string whose fields are keys of ``TERMS``, such as ``{keep}``. It must
    therefore never contain text that comes from a file or from the user.
    """

    cause: str
    remedy: str = ""
    file: PathLike | None = None
    tensor: str | None = None
    command: tuple[str, ...] = ()
    """The arguments of a ``weightpress`` command that would fix the problem."""
    is_note: bool = False
    """True if the message is shown as a note and not as a warning."""
    is_urgent: bool = False
    """True for a warning that is shown before the work, because the work may be pointless."""

    def without_folder(self) -> Message:
        return replace(self, file=os.path.basename(self.file)) if self.file else self

    def text(self, audience: Audience = "python") -> str:
        return " ".join(filter(None, self._sentences(audience)))

    def to_dict(self, audience: Audience) -> dict[str, object]:
        """The message for a JSON report. It has no folder or command, so it can be shared."""
        cause, remedy = replace(self.without_folder(), command=())._sentences(audience)
        return {"warning": not self.is_note, "cause": cause, "remedy": remedy}

    def _sentences(self, audience: Audience) -> tuple[str, str]:
        """Return the cause, preceded by its file and tensor, and the remedy."""
        place = []
        if self.file is not None:
            place.append(os.fspath(self.file))
        if self.tensor is not None:
            place.append(f"tensor '{self.tensor}'")
        remedy = self.remedy.format_map({key: getattr(t, audience) for key, t in TERMS.items()})
        run = f"Run: {command_line(self.command)}" if self.command and audience == "cli" else ""
        return printable(": ".join([*place, self.cause])), printable(f"{remedy} {run}".strip())


class Finding(NamedTuple):
    """One thing that is wrong with a file. ``kind`` is public, as ``inspect`` prints it in JSON."""

    kind: str
    message: Message
    blocks_loading: bool = True
    """False if the model may load correctly despite it."""


class WeightpressError(Exception):
    """The input is bad, or a read or a write failed. No partly written output is left behind."""

    def __init__(
        self, cause: str, remedy: str = "", file: PathLike | None = None, tensor: str | None = None
    ) -> None:
        super().__init__(cause, remedy, file, tensor)
        self.message = Message(cause, remedy, file, tensor)

    @classmethod
    def of(cls, message: Message) -> WeightpressError:
        error = cls(message.cause, message.remedy, message.file, message.tensor)
        error.message = message
        return error

    def __str__(self) -> str:
        return self.message.text()


@contextmanager
def explained(action: Literal["read", "written"], file: PathLike) -> Iterator[None]:
    """Turn an ``OSError`` in the block into a ``WeightpressError`` with the file and a remedy."""
    try:
        yield
    except OSError as error:
        raise explanation(error, action, file) from error


def explanation(
    error: OSError, action: Literal["read", "written"], file: PathLike
) -> WeightpressError:
    """The error that ``explained`` raises, for code that runs too often to afford a ``with``."""
    if error.errno in (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC), errno.EFBIG):
        remedy = "Free some space, or choose another disk with {output}: FAT32 stops at 4 GB."
    elif isinstance(error, PermissionError) or error.errno == errno.EROFS:
        remedy = "Check its permissions, and close any program that has it open."
        if action == "written":
            remedy += " Or choose another folder with {output}."
    else:
        remedy = "Check the path and the disk."
    return WeightpressError(f"it cannot be {action}: {error.strerror or error}.", remedy, file)


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise WeightpressError(f"{value!r} is not a known {option}. Choose {', '.join(allowed)}.")
