"""Finding the checkpoints in a tree of folders."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ..base.errors import WeightpressError, explained
from ..disk.reader import identity
from . import pipelines, shards
from .folders import CONFIG, checkpoints_in, standard_stem


def is_tree(path: Path) -> bool:
    """Whether this is a folder of several models, and not one checkpoint or one pipeline."""
    with explained("read", path):
        if not path.is_dir() or pipelines.is_pipeline(path):
            return False
        own = checkpoints_in(path)
        has_main = any(standard_stem(one) or shards.is_index(one.name) for one in own)
        if has_main and (path / CONFIG).is_file():
            return False
    below = (found for found in checkpoints_below(path, set()) if found not in own)
    return (len(own) > 1 and not has_main) or any(isinstance(found, Path) for found in below)


def checkpoints_below(root: Path, visited: set[object]) -> Iterator[Path | WeightpressError]:
    """Yield one path for each checkpoint, and an error for each folder that cannot be listed.

    Links are followed, but no folder is entered twice: ``visited`` gathers their identities. Hidden
    folders, such as ``.git``, are left out.
    """
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        if (key := identity(folder)) in visited:
            continue
        visited.add(key)
        try:
            with explained("read", folder):
                found = checkpoints_in(folder)
                names = sorted(os.listdir(folder), reverse=True)
        except WeightpressError as error:
            yield error
            continue
        yield from found
        inner = [folder / n for n in names if not n.startswith(".") and os.path.isdir(folder / n)]
        # Links wait until the end, so that a folder is listed under its own name if it has one.
        waiting[:0] = filter(os.path.islink, inner)
        waiting += (path for path in inner if not os.path.islink(path))
