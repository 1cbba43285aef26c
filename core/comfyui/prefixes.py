"""The prefixes that files put before a model's tensor names, and matching names across them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

LOADER_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")
"""ComfyUI's diffusion-model loader strips one of these from every name."""
PREFIXES = (*LOADER_PREFIXES, "diffusion_model.", "transformer.")
"""These also include the prefixes that only trainers and other tools use."""
BUNDLED_ENCODERS = ("text_encoders.", "cond_stage_model.", "conditioner.")
"""An all-in-one file keeps its text encoders under these."""
_WRAPPERS = {*"".join(PREFIXES).split(".")[:-1], "module", "unet", "_orig_mod"}
"""The words that wrap a model without naming a layer of it."""
_MOST_SEGMENTS = 4


def without_prefix(name: str) -> str:
    return name.removeprefix(next(filter(name.startswith, PREFIXES), ""))


def loader_prefix(name: str) -> str:
    """Where a loader looks for the legacy marker of this layer's part of the file."""
    bundled = re.match(r"text_encoders\.\w+\.transformer\.|model\.(?=(double|single)_layers)", name)
    return next(filter(name.startswith, LOADER_PREFIXES), bundled[0] if bundled else "")


def align(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Each name's counterpart in ``others``, under the one change of prefix that matches most."""
    prefixes_of = defaultdict(list)
    for other in others:
        for prefix, rest in _splits(other):
            prefixes_of[rest].append(prefix)
    votes = Counter(
        (ours, theirs)
        for name in names
        for ours, rest in _splits(name)
        for theirs in prefixes_of.get(rest, ())
        if _convincing(ours, theirs, rest)
    )
    if not votes:
        return {}
    old, new = max(votes, key=lambda pair: (votes[pair], *_plainness("".join(pair))))
    moved = {name: new + name[len(old) :] for name in names if name.startswith(old)}
    known = set(others)
    unmoved = {name: name for name in names if name in known}
    return unmoved | {name: other for name, other in moved.items() if other in known}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Every way to take off a prefix that lies outside the numbered blocks."""
    prefix, rest = "", name
    for _ in range(_MOST_SEGMENTS + 1):
        yield prefix, rest
        head, dot, rest = rest.partition(".")
        if not dot or head.isdecimal() or rest.partition(".")[0].isdecimal():
            return
        prefix += head + dot


def _convincing(ours: str, theirs: str, rest: str) -> bool:
    """``a.proj`` and ``b.proj`` are two layers; ``a.blocks.0.proj`` and ``b.blocks.0.proj`` one."""
    return _plainness(ours + theirs)[0] or any(part.isdecimal() for part in rest.split("."))


def _plainness(prefix: str) -> tuple[bool, int]:
    return _WRAPPERS.issuperset(prefix.split(".")[:-1]), -len(prefix)
