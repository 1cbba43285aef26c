"""Files that nodes write: where small ones go, and noticing that one has gone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import ClassVar

from ...core.base.errors import WeightpressError
from ...core.base.text import brief
from ...core.containers import shards
from . import folders

_NOT_ON_WINDOWS = re.compile(r'[<>"|?*]|(^|[/\\])(con|prn|aux|nul|com\d|lpt\d)($|[./\\])', re.I)
Key = tuple[str | None, str | None, str | None]


def check_name(stem: str) -> None:
    if not shards.stays_inside(stem) or _NOT_ON_WINDOWS.search(stem) or stem[-1] in "/\\":
        cause = f"{brief(stem)} is not a file name inside the chosen folder."
        raise WeightpressError(cause, "Set filename to a plain name, or subfolder/name.")


def document_paths(name: str, suffixes: Sequence[str], overwrite: bool = False) -> list[Path]:
    """A path in ``output/weightpress`` for each suffix, all under one name."""
    import folder_paths

    stem = re.sub(r"\.(safetensors|json)$", "", name.strip(), flags=re.I)
    check_name(stem)
    ours = Path(folder_paths.get_output_directory()) / "weightpress"
    roots = [] if overwrite else folders.paths_of("weightpress")
    sets = ([stem + f"_{n:05}" * (n > 0) + suffix for suffix in suffixes] for n in count())
    free = (s for s in sets if not any(folders.below(r, n).exists() for r in roots for n in s))
    return [folders.below(ours, name) for name in next(free)]


class SavedFiles:
    """For an output node that is to run again when its files have gone, and only then."""

    _saved: ClassVar[dict[Key, Sequence[Path]]] = {}
    _losses: ClassVar[Counter[Key]] = Counter()

    def remember(
        self, paths: Sequence[Path], unique_id: str | None, filename: str, folder: str = ""
    ) -> None:
        self._saved[unique_id, filename, folder] = paths

    @classmethod
    def IS_CHANGED(
        cls,
        filename: str | None = None,
        folder: str | None = None,
        unique_id: str | None = None,
        **_: object,
    ) -> int:
        losses = 0
        for key, paths in cls._saved.items():  # A linked input is None here, and matches any.
            if all(a in (None, b) for a, b in zip((unique_id, filename, folder), key, strict=True)):
                if not all(path.exists() for path in paths):
                    cls._saved[key] = ()
                    cls._losses[key] += 1
                losses += cls._losses[key]
        return losses
