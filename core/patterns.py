"""Matching the names that users type against a checkpoint's."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice

OldNames = Mapping[str, Sequence[str]]
"""For a tensor that was renamed or fused, the names that it had in the file."""
_MOST_CANDIDATES = 5000


def matching(names: Collection[str], pattern: str, old_names: OldNames) -> list[str]:
    """A tensor's whole name matches only that tensor."""
    if pattern in names:
        return [pattern]
    return [
        n for n in names if any(_contains(known, pattern) for known in (n, *old_names.get(n, ())))
    ]


def _contains(name: str, pattern: str) -> bool:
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
