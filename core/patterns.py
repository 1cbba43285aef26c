"""Matching the names that users type against a checkpoint's."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from itertools import islice

_MOST_CANDIDATES = 5000


def contains(name: str, pattern: str) -> bool:
    """Whether ``name`` contains ``pattern``, in which ``*`` stands for any text."""
    at = 0
    for piece in pattern.split("*"):
        if (at := name.find(piece, at)) < 0:
            return False
        at += len(piece)
    return True


def nearest(wanted: str, names: Iterable[str]) -> str:
    """A sentence that offers the names, or the pieces of names, most like ``wanted``."""
    wanted = wanted.strip("*")[:200]
    length = wanted.count(".") + 1
    pieces = dict.fromkeys(
        ".".join(segments[start : start + length])
        for segments in (name.split(".") for name in names)
        for start in range(max(len(segments) - length, 0) + 1)
    )
    close = difflib.get_close_matches(wanted, list(islice(pieces, _MOST_CANDIDATES)), 3, cutoff=0)
    return f"The nearest names are {', '.join(close)}." if close else ""
