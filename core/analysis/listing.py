"""Inspecting many models at once, and the public ``inspect``, which takes one or many."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..base.errors import Audience, Finding, PathLike, WeightpressError
from ..base.options import keywords_from
from ..base.sizes import format_size
from ..base.text import command_line, counted, printable
from ..containers import locate
from ..containers.trees import checkpoints_below, is_tree
from ..disk.reader import identity
from ..hardware.gpus import Gpu
from ..hardware.machine import Machine
from ..loaders.comfyui import ComfyUI
from ..loaders.options import HostOptions
from ..opening import LoadOptions, model_path
from ..weights.workers import Progress
from .copies import Files, groups_of_copies
from .inspection import Inspection, inspect_with, problem_as_dict, with_values_checked
from .savings import Saving

Source = tuple[Path, LoadOptions]
_LONGEST_METADATA = 1000
"""Longer values are cut, since a trainer may store megabytes of them in each LoRA."""
_MOST_PROBLEMS = 20


@dataclass(eq=False)
class Listed:
    """One model of a listing. It keeps nothing for each tensor, so that thousands fit in memory."""

    path: Path
    problems: Sequence[Finding]
    document: dict[str, Any]
    """Its JSON, but for ``copies`` and ``savings``."""
    what: str = "cannot be opened"
    files: Files = ()
    savings: Sequence[Saving] = ()
    """Largest first. They are alternatives, so only the first counts towards a total."""
    copies: Sequence[Listed] = field(default=(), repr=False)
    """All the models with these bytes, this one included. The first counts as the original."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def repair(self) -> tuple[str, ...]:
        return next(filter(None, (problem.message.command for problem in self.problems)), ())

    def problems_in_words(self, audience: Audience) -> list[str]:
        """The first few. On the command line, the repair takes the place of their remedies."""
        messages = [problem.message for problem in self.problems[:3]]
        if audience == "cli":
            messages = [replace(m, remedy="") if m.command else m for m in messages]
        lines = [replace(message, file=None, command=()).text(audience) for message in messages]
        return lines + ([f"and {len(self.problems) - 3} more"] if self.problems[3:] else [])

    def to_dict(self) -> dict[str, Any]:
        return self.document | {
            "savings": [saving.to_dict() for saving in self.savings],
            "copy_of": str(self.copies[0].path) if self in self.copies[1:] else None,
        }


@dataclass(frozen=True, repr=False)
class Listing:
    """The result of ``inspect`` for several models. ``str()`` gives a table."""

    models: Sequence[Listed]
    has_read_values: bool

    @property
    def size(self) -> int:
        """A file that belongs to two models, as a vision tower can, counts once."""
        return sum(file.size for file in {file for model in self.models for file in model.files})

    @property
    def bytes_to_save(self) -> int:
        return sum(model.savings[0].bytes for model in self.models if model.savings)

    def to_dict(self) -> dict[str, Any]:
        groups = (model.copies for model in self.models if model.copies[:1] == [model])
        return {
            "version": 1,
            "kind": "listing",
            "bytes": self.size,
            "bytes_to_save": self.bytes_to_save,
            "copies": [[str(model.path) for model in group] for group in groups],
            "files": [model.to_dict() for model in self.models],
        }

    def summary(self) -> str:
        size = format_size(self.size)
        faulty = sum(bool(model.problems) for model in self.models)
        copies = sum(model in model.copies[1:] for model in self.models)
        read = "" if self.has_read_values else " The values were not checked."
        return (
            f"{counted(len(self.models), 'model')} in {size}. With problems: {faulty}. Copies: "
            f"{copies}. Could be saved: {format_size(self.bytes_to_save)}.{read}"
        )

    def text(self, audience: Audience) -> str:
        lines, folder = [], None
        width = min(max((len(model.path.name) for model in self.models), default=0), 48)
        for model in self.models:
            if model.path.parent != folder:
                lines += ["", str(folder := model.path.parent)]
            size = format_size(model.size) if model.files else ""
            lines.append(f"  {model.path.name:{width}}  {size:>10}  {model.what}")
            lines += [f"      Problem: {text}" for text in model.problems_in_words(audience)]
            if model.repair and audience == "cli":
                lines.append(f"      Repair: {command_line(model.repair)}")
            for saving in model.savings[:1]:
                command = f": {command_line(saving.command)}" if saving.command else ""
                lines.append(f"      Could save {saving}{command}")
        return "\n".join(map(printable, [*lines[1:], "", self.summary()]))

    def __str__(self) -> str:
        return self.text("python")


@keywords_from(HostOptions)
def inspect(
    path: PathLike | Iterable[PathLike],
    *,
    source_layout: str | None = None,
    gpu: Gpu | str | None = None,
    weights_key: str | None = None,
    part: str | None = None,
    ram: str | int | None = None,
    check: bool = False,
    **keywords: Any,
) -> Inspection | Listing:
    """Describe a checkpoint. A layer that cannot be decoded is listed as a problem, not raised.

    Several paths, or a folder of several models, give a listing of them all. There, a file that
    cannot be opened is a problem too. ``check`` also reads every value.

    ``gpu`` and ``ram`` describe the PC that one model's table of formats is for, by default this
    one. With ``comfyui``, that ComfyUI is asked whether the file loads.
    """
    options = LoadOptions(source_layout=source_layout, weights_key=weights_key, part=part)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    sources = [(model_path(one), options) for one in paths]
    with HostOptions(**keywords).opened() as comfyui:
        if isinstance(path, str | os.PathLike) and not is_tree(sources[0][0]):
            inspection = inspect_with(comfyui, path, options, Machine.of(gpu, ram))
            return with_values_checked(inspection, None) if check else inspection
        return listing_of(sources, comfyui, check)


def listing_of(
    sources: Iterable[Source],
    comfyui: ComfyUI,
    check: bool = False,
    progress: Progress | None = None,
    are_trees: bool = False,
) -> Listing:
    """Each source is a checkpoint or a tree. ``progress`` counts bytes, anew for each long read.

    With ``are_trees``, even a folder of one model, or of none, is only searched.
    """
    models = [
        _unopened(found)
        if isinstance(found, WeightpressError)
        else _listed(found, comfyui, check, progress)
        for found in _distinct(sources, are_trees)
    ]
    # An unfinished download is mostly zeros, and is to be fetched again whatever it equals.
    whole = (m for m in models if m.files and all(p.kind != "zero_filled" for p in m.problems))
    by_files = {model.files: model for model in whole}
    for group in groups_of_copies(by_files, progress):
        copies = [by_files[files] for files in group]
        for model in copies:
            model.copies = copies
        for model in copies[1:]:
            size = sum(file.size for file in model.files if file not in copies[0].files)
            model.savings = [Saving("copy", size, f"as it is a copy of {copies[0].path}")]
    return Listing(models, check)


def _distinct(sources: Iterable[Source], are_trees: bool) -> Iterator[Source | WeightpressError]:
    """Each checkpoint once, however many links, shards or folders lead to it."""
    visited: set[object] = set()
    seen: set[object] = set()
    for given, options in sources:
        try:
            is_searched = are_trees or is_tree(given)
        except WeightpressError:  # Opening it gives the reason.
            is_searched = False
        for path in checkpoints_below(given, visited) if is_searched else [given]:
            if isinstance(path, WeightpressError):
                yield path
            elif (key := (_identity_of(path), options.part)) not in seen:
                seen.add(key)
                yield path, options


def _identity_of(path: Path) -> object:
    with suppress(WeightpressError, OSError):
        return identity(locate(path).files[0])
    return identity(path)


def _listed(source: Source, comfyui: ComfyUI, check: bool, progress: Progress | None) -> Listed:
    path, options = source
    try:
        inspection = inspect_with(comfyui, path, options, None)
        if check:
            inspection = with_values_checked(inspection, progress)
    except WeightpressError as error:
        return _unopened(error, path)
    inspection = replace(inspection, problems=inspection.problems[:_MOST_PROBLEMS])
    document = inspection.to_dict()
    document["metadata"] = {k: v[:_LONGEST_METADATA] for k, v in document["metadata"].items()}
    files, savings = tuple(inspection.files), inspection.savings
    return Listed(inspection.path, inspection.problems, document, inspection.what, files, savings)


def _unopened(error: WeightpressError, path: Path | None = None) -> Listed:
    path = path or Path(error.message.file or "")
    problem = Finding("unreadable", error.message)
    return Listed(path, [problem], {"path": str(path), "problems": [problem_as_dict(problem)]})
