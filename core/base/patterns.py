"""Matching the patterns that users type against the tensor names of a checkpoint."""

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
    """Return, for each pattern, the names that it matches.

    A pattern that is a tensor's full name matches only that tensor. Any other pattern matches the
    tensors whose present or old name contains it, where ``*`` stands for any text.
    """
    spellings = {old: name for name in names for old in old_names.get(name, ())}
    spellings |= {name: name for name in names}
    partial_names = [pattern for pattern in patterns if pattern not in names]
    candidates = possible_matches(
        [pattern.split("*") for pattern in partial_names], spellings, file
    )
    matches = {
        pattern: list(dict.fromkeys(spellings[n] for n in tried if _contains(n, pattern)))
        for pattern, tried in zip(partial_names, candidates, strict=True)
    }
    return [matches.get(pattern, [pattern]) for pattern in patterns]


def possible_matches(
    literals: Sequence[Sequence[str]], names: Collection[str], file: PathLike | None
) -> list[Collection[str]]:
    """Return, for each list of literal substrings, the names that contain all of them.

    The names are searched once for all the literals together, so the time stays linear even if
    there is one pattern for each layer.
    """
    containing = _names_containing({text for group in literals for text in group if text}, names)
    matches: list[Collection[str]] = []
    trials = 0
    for group in literals:
        name_sets = sorted((containing[text] for text in group if text), key=len)
        smallest, *others = name_sets if name_sets else [names]
        trials += len(smallest)
        limits.check(trials, limits.PATTERN_TRIALS, "pairs of a pattern and a tensor", file)
        matches.append([name for name in smallest if all(name in other for other in others)])
    return matches


def _names_containing(literals: set[str], names: Collection[str]) -> dict[str, Collection[str]]:
    """Map each literal to the names that contain it, in the order of ``names``."""
    by_length: dict[int, set[str]] = defaultdict(set)
    for literal in literals:
        by_length[len(literal)].add(literal)
    containing: dict[str, dict[str, None]] = {literal: {} for literal in literals}
    for length, group in by_length.items():
        for name in names:
            if len(group) < len(name):
                contained = {literal for literal in group if literal in name}
            else:
                contained = group & {name[start : start + length] for start in range(len(name))}
            for literal in contained:
                containing[literal][name] = None
    return dict(containing)


def _contains(name: str, pattern: str) -> bool:
    """Whether ``name`` contains ``pattern``, in which ``*`` stands for any text."""
    position = 0
    for piece in pattern.split("*"):
        position = name.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return True


def nearest(wanted: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests the names, or parts of names, most similar to ``wanted``."""
    wanted = wanted.strip("*")[:200]
    length = wanted.count(".") + 1
    pieces = dict.fromkeys(
        ".".join(segments[start : start + length])
        for segments in (name.split(".") for name in names)
        for start in range(max(len(segments) - length, 0) + 1)
    )
    close = difflib.get_close_matches(wanted, list(islice(pieces, _MOST_CANDIDATES)), 3, cutoff=0)
    return f"The nearest names are {', '.join(close)}." if close else ""
