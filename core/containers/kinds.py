"""The kinds of file that hold tensors, and reading one file of any kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..base import limits
from ..base.dtypes import Shape
from ..base.errors import WeightpressError, explained
from . import gguf, gguf_writer, pickles, safetensors, shards
from .base import ContainerFile, Header


class InputKind(NamedTuple):
    """A kind of file that can be read: its extensions, its first bytes, and its reader."""

    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    read: Callable[[Path], ContainerFile]


KINDS = {
    "safetensors": InputKind(safetensors.SUFFIXES, (), safetensors.read_member),
    "gguf": InputKind(gguf.SUFFIXES, (b"GGUF",), gguf.read_member),
    "pickle": InputKind(pickles.SUFFIXES, (b"PK\3\4", b"\x80\2\x8a\n"), pickles.read_member),
}
"""The kinds that can be read. If a folder holds several kinds, the first one here is opened."""
OTHER_MODEL_SUFFIXES = (".onnx", ".h5", ".msgpack", ".ot", ".tflite", ".ggml", ".engine")
"""Kinds of model file that we neither read nor write."""


class OutputKind(NamedTuple):
    """A kind of file that can be written: a header, and then each tensor at a known offset."""

    suffixes: tuple[str, ...]
    make_header: Callable[[Iterable[tuple[str, str, Shape]], Mapping[str, str]], Header]
    """Builds the header from each tensor's (name, dtype, shape). It must hold the metadata."""
    verify: Callable[[Path, Path, Header], None]
    """Checks that another library can open the file. Takes its staged path, then its final one."""


SAFETENSORS = OutputKind(safetensors.SUFFIXES, safetensors.make_header, safetensors.verify)
GGUF = OutputKind(gguf.SUFFIXES, gguf_writer.make_header, gguf_writer.verify)
OUTPUT_KINDS = (SAFETENSORS, GGUF)


def kind_of(name: str) -> str | None:
    """Return the key in ``KINDS`` that a file name's extension stands for, or None."""
    whole = shards.unsharded_name(name).lower()
    return next((key for key, kind in KINDS.items() if whole.endswith(kind.suffixes)), None)


def kind_by_content(path: Path) -> str:
    """Tell a file's kind by its first bytes, and only then by its extension, which may be wrong."""
    with path.open("rb") as handle:
        opening = handle.read(9)
    for name, kind in KINDS.items():
        if opening.startswith(kind.magic):
            return name
    if opening[4:] == b"\0\0\0\0{":  # The end of a 64-bit length, and the start of JSON.
        return "safetensors"
    return kind_of(path.name) or "safetensors"


def read_file(path: Path, weights_key: str | None = None) -> ContainerFile:
    """Read one file's header. ``weights_key`` says which dict of a pickle holds the weights."""
    with explained("read", path):
        kind = kind_by_content(path)
        if weights_key is None:
            member = KINDS[kind].read(path)
        elif kind == "pickle":
            member = pickles.read_member(path, weights_key)
        else:
            cause = f"it is a {kind} file, which has only one set of weights."
            raise WeightpressError(cause, "Leave out {weights_key}.", path)
    limits.check(len(member.tensors), limits.TENSORS, "tensors", path)
    longest = max(member.tensors, key=len, default="")
    limits.check(len(longest), limits.NAME_LENGTH, "characters", path, f"{longest[:60]}...")
    return member
