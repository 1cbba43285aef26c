"""The kinds of file that hold tensors, and reading one file of any kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..base import limits
from ..base.dtypes import Shape
from ..base.errors import WeightpressError, explained
from . import gguf, pickles, safetensors, shards
from .base import ContainerFile, Header


class InputKind(NamedTuple):
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    read: Callable[[Path], ContainerFile]


KINDS = {
    "safetensors": InputKind(safetensors.SUFFIXES, (), safetensors.read_member),
    "gguf": InputKind(gguf.SUFFIXES, (b"GGUF",), gguf.read_member),
    "pickle": InputKind(pickles.SUFFIXES, (b"PK\3\4", b"\x80\2\x8a\n"), pickles.read_member),
}
"""In order of preference, for a folder that holds one model in several kinds of file."""
OTHER_MODEL_SUFFIXES = (".onnx", ".h5", ".msgpack", ".ot", ".tflite", ".ggml", ".engine")
"""Kinds of model file that we neither read nor write."""


class OutputKind(NamedTuple):
    """A kind of file that can be written: a header, and then each tensor at a known offset."""

    suffixes: tuple[str, ...]
    make_header: Callable[[Iterable[tuple[str, str, Shape]], Mapping[str, str]], Header]
    """Lays out tensors, given as name, dtype and shape, together with the metadata."""
    verify: Callable[[Path, Path, Header], None]
    """Has an outside reader open the finished file, given its staged and its final path."""


SAFETENSORS = OutputKind(safetensors.SUFFIXES, safetensors.make_header, safetensors.verify)
OUTPUT_KINDS = (SAFETENSORS,)


def kind_of(name: str) -> str | None:
    whole = shards.set_name(name).lower()
    return next((key for key, kind in KINDS.items() if whole.endswith(kind.suffixes)), None)


def kind_by_content(path: Path) -> str:
    """Files get renamed, so the first bytes count for more than the extension."""
    with path.open("rb") as handle:
        opening = handle.read(9)
    by_magic = (name for name, kind in KINDS.items() if opening.startswith(kind.magic))
    by_name = None if opening[4:] == b"\0\0\0\0{" else kind_of(path.name)
    return next(by_magic, by_name or "safetensors")


def read_file(path: Path, weights_key: str | None = None) -> ContainerFile:
    """``weights_key`` says which dict of a pickle holds the weights."""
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
