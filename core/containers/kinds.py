"""The kinds of file that hold tensors, and reading one file of any kind."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .. import limits
from ..messages import WeightpressError, explained
from . import ggufs, pickles, safetensors, shards
from .base import Member


class Kind(NamedTuple):
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    read: Callable[[Path], Member]


KINDS = {
    "safetensors": Kind(safetensors.SUFFIXES, (), safetensors.read_member),
    "gguf": Kind(ggufs.SUFFIXES, (b"GGUF",), ggufs.read_member),
    "pickle": Kind(pickles.SUFFIXES, (b"PK\3\4", b"\x80\2\x8a\n"), pickles.read_member),
}
"""In order of preference, for a folder that holds one model in several kinds of file."""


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


def read_file(path: Path, weights_key: str | None = None) -> Member:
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
