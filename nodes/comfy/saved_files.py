"""Naming the files that nodes write, and noticing when one has been deleted."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from ...core.base.errors import WeightpressError
from ...core.base.text import brief
from ...core.containers import shards
from ...core.output.files import numbered_names
from . import folders

_NOT_ON_WINDOWS = re.compile(r'[<>"|?*]|(^|[/\\])(con|prn|aux|nul|com\d|lpt\d)($|[./\\])', re.I)
Key = tuple[str | None, str | None, str | None]


def check_name(stem: str) -> None:
    if not shards.stays_inside(stem) or _NOT_ON_WINDOWS.search(stem) or stem[-1] in "/\\":
        cause = f"{brief(stem)} is not a file name inside the chosen folder."
        raise WeightpressError(cause, "Set filename to a plain name, or subfolder/name.")


def document_paths(name: str, suffixes: Sequence[str], overwrite: bool = False) -> list[Path]:
    """A path in ``output/weightpress`` for each suffix, all with the same stem.

    Unless ``overwrite`` is set, a number is added to the stem if any of the names is taken.
    """
    import folder_paths

    stem = re.sub(r"\.(safetensors|json)$", "", name.strip(), flags=re.I)
    check_name(stem)
    output = Path(folder_paths.get_output_directory()) / "weightpress"
    roots = [] if overwrite else folders.paths_of("weightpress")

    def is_taken(candidate: str) -> bool:
        paths = (folders.below(root, candidate + suffix) for root in roots for suffix in suffixes)
        return any(path.exists() for path in paths)

    free = next(candidate for candidate in numbered_names(stem) if not is_taken(candidate))
    return [folders.below(output, free + suffix) for suffix in suffixes]


class SavedFiles:
    """A mixin that makes ComfyUI run an output node again if its files have been deleted."""

    _saved: ClassVar[dict[Key, Sequence[Path]]] = {}
    _deletions: ClassVar[Counter[Key]] = Counter()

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
        """The number of times that this node's files were found to be missing."""
        deletions = 0
        wanted = unique_id, filename, folder  # A linked input is None here, and matches any value.
        for key, paths in cls._saved.items():
            if all(given in (None, saved) for given, saved in zip(wanted, key, strict=True)):
                if not all(path.exists() for path in paths):
                    cls._saved[key] = ()
                    cls._deletions[key] += 1
                deletions += cls._deletions[key]
        return deletions
