"""The node that carries out a conversion."""

from __future__ import annotations

import itertools
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.checkpoint import Checkpoint
from ..core.containers import shards
from ..core.conventions import WRITERS
from ..core.messages import Message, check_choice, explained
from ..core.output import check_container, default_name
from ..core.page import document_bytes
from ..core.recipes import recipe_text
from ..core.save import save
from ..core.staging import write_file
from ..kernels import BACKENDS
from . import folders, host
from .base import (
    CHECKPOINT_INPUT,
    InputTypes,
    Node,
    choice,
    graph_errors,
    progress_bar,
    switch,
    text,
    with_panel,
)
from .documents import SavedFiles, check_name, document_paths

_AUTO, _SUFFIX = "auto", ".safetensors"


class SaveSafetensors(SavedFiles, Node):
    DESCRIPTION = (
        "Runs the conversion and streams it to disk, in a few hundred MB of memory. The file "
        "appears only when it is complete, and is then in the stock loader's list (press R)."
    )
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("Sizes, time, error, and what was kept and why.",)

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        places = [_AUTO, *folders.save_folders()]
        return {
            "required": {
                "checkpoint": CHECKPOINT_INPUT,
                "filename": text(
                    "May start with a subfolder. Empty: the source's name and format."
                ),
                "folder": choice(places, "auto is the kind of folder that the source is in."),
                "overwrite": switch("Replace a file of that name. Off: take the next free number."),
            },
            "optional": {
                "shard_size": text(
                    "Such as 5GB. Stock loaders cannot open shards: leave it empty."
                ),
                "backend": choice(
                    [_AUTO, *BACKENDS], "What computes. auto takes the GPU only where it wins."
                ),
                "convention": choice(
                    WRITERS,
                    "comfy is for today's ComfyUI, legacy also for releases before 0.3.68. "
                    "deepseek and sidecar are for other tools, and are saved as a folder.",
                ),
                "save_recipe": switch("Also write the layer plan to output/weightpress, to share."),
                "save_report": switch("Also write the report to output/weightpress, as HTML."),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def run(
        self,
        checkpoint: Checkpoint,
        filename: str = "",
        folder: str = _AUTO,
        overwrite: bool = False,
        shard_size: str = "",
        backend: str = _AUTO,
        convention: str = "comfy",
        save_recipe: bool = False,
        save_report: bool = False,
        unique_id: str | None = None,
    ) -> dict[str, Any]:
        with graph_errors():
            check_choice("convention", convention, WRITERS)
            suffix = _SUFFIX if WRITERS[convention].for_comfyui else ""
            path, notes = _destination(checkpoint, filename, folder, overwrite, suffix)
            notes += host.unloadable(checkpoint) if convention == "comfy" else []
            recipe = document_paths(path.stem, [".yaml"])[0]
            plan = recipe_text(checkpoint, recipe).encode() if save_recipe else b""
            host.make_room(checkpoint, backend)
            report = save(
                checkpoint,
                path,
                convention=convention,
                shard_size=shard_size.strip() or None,
                overwrite=overwrite,
                backend=backend,
                progress=progress_bar(),
            )
            if save_recipe:
                notes.append(_write_document("recipe", recipe, plan))
            if save_report:
                (page,) = document_paths(path.stem, [".html"])
                content = document_bytes(report.to_dict(), page, path.name)
                notes.append(_write_document("report", page, content))
        self.remember(report.files, unique_id, filename, folder)
        report = replace(report, notes=[*notes, *report.notes])
        logging.info("weightpress:\n%s", report.text("graph"))
        return with_panel(report.to_dict("graph"), report.text("graph"))


def _write_document(what: str, path: Path, content: bytes) -> Message:
    with write_file(path) as sink:
        sink.write(0, content)
    return Message(f"The {what} is output/weightpress/{path.name}.", advice=True)


def _destination(
    checkpoint: Checkpoint, filename: str, folder: str, overwrite: bool, suffix: str
) -> tuple[Path, list[Message]]:
    places = folders.save_folders()
    check_choice("folder", folder, [_AUTO, *places])
    if folder == _AUTO:
        source = checkpoint.container
        kind = source.loaded.model_kind if source.loaded else folders.kind_for(source.path)
        kind, base = places.get(kind) or (kind, folders.paths_of(kind)[0])
    else:
        kind, base = places[folder]
    stem = re.sub(r"\.safetensors$", "", filename.strip(), flags=re.I) or default_name(checkpoint)
    check_name(stem)
    check_container(Path(stem))
    # The loader's list merges all folders of a kind, and the first file of a name hides the rest.
    roots = folders.paths_of(kind)
    if overwrite:
        name = stem + suffix
        hiding = (folders.below(root, name) for root in roots[: roots.index(base)])
        cause = "it has the same name, and hides the new file from the loader."
        notes = [Message(cause, "Rename one of them.", path) for path in hiding if path.exists()]
        return folders.below(base, name), notes
    taken = {name for root in roots for name in _names_in(folders.below(root, stem).parent)}
    names = (stem + f"_{number:05}" * (number > 0) + suffix for number in itertools.count())
    paths = (folders.below(base, name) for name in names)
    return next(path for path in paths if path.name.casefold() not in taken), []


def _names_in(folder: Path) -> set[str]:
    with explained("read", folder):
        names = os.listdir(folder) if folder.is_dir() else []
    return {form.casefold() for name in names for form in (name, shards.set_name(name))}
