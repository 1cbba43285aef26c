"""Matching the names that users type against a checkpoint's."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice

from . import limits
from .errors import PathLike

OldNames = Mapping[str, Sequence[str]]
"""For a tensor that was renamed or fused, the names that it had in the file."""
_MOST_CANDIDATES = 5000


def matching(
    patterns: Sequence[str], names: Collection[str], old_names: OldNames, file: PathLike | None
) -> list[list[str]]:
    """The names that each pattern matches. A tensor's whole name matches only that tensor."""
    spellings = {old: name for name in names for old in old_names.get(name, ())}
    spellings |= {name: name for name in names}
    loose = [pattern for pattern in patterns if pattern not in names]
    candidates = possible_matches([pattern.split("*") for pattern in loose], spellings, file)
    found = {
        pattern: list(dict.fromkeys(spellings[n] for n in tried if _contains(n, pattern)))
        for pattern, tried in zip(loose, candidates, strict=True)
    }
    return [found.get(pattern, [pattern]) for pattern in patterns]


def possible_matches(
    literals: Sequence[Sequence[str]], names: Collection[str], file: PathLike | None
) -> list[Collection[str]]:
    """For each list of literals, the names that contain all of them.

    The names are searched once for all literals, so that one pattern a layer takes linear time.
    """
    holders = _holders({literal for some in literals for literal in some if literal}, names)
    found: list[Collection[str]] = []
    trials = 0
    for some in literals:
        rarest, *others = sorted((holders[text] for text in some if text), key=len) or [names]
        trials += len(rarest)
        limits.check(trials, limits.PATTERN_TRIALS, "pairs of a pattern and a tensor", file)
        found.append([name for name in rarest if all(name in other for other in others)])
    return found


def _holders(literals: set[str], names: Collection[str]) -> dict[str, Collection[str]]:
    """The names that contain each literal, in their given order."""
    by_length: dict[int, set[str]] = defaultdict(set)
    for literal in literals:
        by_length[len(literal)].add(literal)
    found: dict[str, dict[str, None]] = {literal: {} for literal in literals}
    for length, group in by_length.items():
        for name in names:
            if len(group) < len(name):
                contained = {literal for literal in group if literal in name}
            else:
                contained = group & {name[at : at + length] for at in range(len(name))}
            for literal in contained:
                found[literal][name] = None
    return dict(found)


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
