"""The files that a job reads, writes and removes, checked against each other and the disk."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.errors import WeightpressError, explained
from .reader import identity

_ANOTHER_NAME = "Choose another name for the output."


class JobFiles(NamedTuple):
    reads: Collection[Path]
    """Every file and model folder that the result depends on."""
    writes: Sequence[Path]
    removes: Sequence[Path] = ()
    """Existing files that the job deletes without writing a replacement, such as old shards."""

    def check(self, overwrite: bool) -> None:
        """Raise if the job would replace or delete an input, or any file without ``overwrite``."""
        self.check_not_read([*self.writes, *self.removes])
        self._check_distinct()
        for path in (*self.writes, *self.removes):
            with explained("written", path):
                if path.is_dir():
                    raise WeightpressError("a folder has this name.", _ANOTHER_NAME, path)
                if os.path.lexists(path) and not overwrite:
                    remedy = "Choose another name for the output, or replace it with {overwrite}."
                    raise WeightpressError("it exists already.", remedy, path)

    def check_not_read(self, paths: Collection[Path]) -> None:
        """Raise if any of ``paths`` is an input of the job."""
        inputs = set(map(identity, self.reads))
        for path in paths:
            if os.path.exists(path) and identity(path) in inputs:
                cause = "the output is the input: this job reads it."
                raise WeightpressError(cause, _ANOTHER_NAME, path)

    def _check_distinct(self) -> None:
        """Raise if two outputs are the same file, or if one path must be both file and folder."""
        folders = {folder for path in self.writes for folder in path.parents}
        for folder in folders:
            if os.path.exists(folder) and not os.path.isdir(folder):
                cause = "it is a file, not a folder, so the output cannot be written in it."
                raise WeightpressError(cause, _ANOTHER_NAME, folder)
        taken = set(map(identity, [*folders, *self.removes]))
        for path in self.writes:
            if identity(path) in taken:
                cause = "this job uses that file or folder already."
                raise WeightpressError(cause, _ANOTHER_NAME, path)
            taken.add(identity(path))
