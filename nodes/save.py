"""The node that runs a conversion and writes the result."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..core.analysis.html_page import report_bytes
from ..core.analysis.repairs import with_repair_notes
from ..core.base.errors import Message, WeightpressError, check_choice, explained
from ..core.checkpoint import Checkpoint
from ..core.comfyui.verdict import TITLES
from ..core.containers import shards
from ..core.model.plan import Plan
from ..core.output.destination import Destination, output_kind_of
from ..core.output.files import default_name, place
from ..core.output.layout import lay_out
from ..core.planning.convert import convert
from ..core.planning.recipes import recipe_text
from ..core.saving.report import Report
from ..core.saving.save import Extra, SaveOptions, write_output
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
from .host import capabilities, folders
from .host.node_cache import clear_cache_if_replacing
from .host.saved_files import SavedFiles, check_name, document_paths, numbered_names
from .inputs import folded, inputs_for, keywords

_AUTO = "auto"
_GGUF_KIND = "diffusion_models"
_LISTS = {
    "UNETLoader": "diffusion_models",
    "UnetLoaderGGUF": "diffusion_models",
    "CheckpointLoaderSimple": "checkpoints",
    "CLIPLoader": "text_encoders",
    "DualCLIPLoader": "text_encoders",
    "VAELoader": "vae",
    "ControlNetLoader": "controlnet",
    "CLIPVisionLoader": "clip_vision",
}
"""For each loader, the kind of folder whose files it lists."""


class SaveSafetensors(SavedFiles, Node):
    DESCRIPTION = (
        "Runs the conversion and streams it to disk, in a few hundred MB of memory. The file "
        "appears only when it is complete, and the report has a button that adds its loader."
    )
    SEARCH_ALIASES = ("save gguf", "convert", "repair")
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("Sizes, time, error, and what was kept and why.",)

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        places = [_AUTO, *folders.save_folders()]
        types: InputTypes = {
            "required": {
                "checkpoint": CHECKPOINT_INPUT,
                "filename": text(
                    "May start with a subfolder. Empty: the source's name and format. A GGUF "
                    "format, or a name that ends in .gguf, gives a GGUF file."
                ),
                "folder": choice(places, "auto is the kind of folder that the source is in."),
                "overwrite": switch("Replace a file of that name. Off: take the next free number."),
            },
            "optional": {
                **inputs_for(SaveOptions, "shard_size", "backend", "convention"),
                "save_recipe": switch("Also write the layer plan to output/weightpress, to share."),
                "save_report": switch("Also write the report to output/weightpress, as HTML."),
                **inputs_for(SaveOptions, "gguf_architecture"),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }
        return folded(types)

    def run(
        self,
        checkpoint: Checkpoint,
        filename: str = "",
        folder: str = _AUTO,
        save_recipe: bool = False,
        save_report: bool = False,
        unique_id: str | None = None,
        **values: Any,
    ) -> dict[str, Any]:
        with graph_errors():
            options = SaveOptions(**keywords(SaveOptions, values), progress=progress_bar())
            if not checkpoint.steps:
                repair = convert(with_repair_notes(checkpoint))
                checkpoint = replace(repair, measured=checkpoint.measured)
            loader = capabilities.loader(checkpoint.opened.container)
            destination = options.destination(checkpoint, _typed_path(filename, options), loader)
            plan = checkpoint.plan(destination, options.progress)
            path, notes = _output_path(plan, filename, folder, options.overwrite, destination)
            if options.convention == "comfy":
                notes += capabilities.unloadable(plan.formats)
            if destination.is_gguf:
                notes += capabilities.gguf_pack_notes()
            extras: list[Extra] = []
            if save_recipe:
                (recipe_path,) = document_paths(path.stem, [".yaml"])
                recipe = recipe_text(plan, recipe_path).encode()
                extras.append((recipe_path, lambda report: recipe))
                notes.append(_written("recipe", recipe_path))
            if save_report:
                (page_path,) = document_paths(path.stem, [".html"])
                extras.append((page_path, partial(report_bytes, page_path)))
                notes.append(_written("report", page_path))
            output = place(lay_out(plan, destination), path, checkpoint.reads)
            capabilities.make_room(plan, options.backend)
            notes += clear_cache_if_replacing(path)
            report = write_output(output, options, extras)
        self.remember(report.files, unique_id, filename, folder)
        report = replace(report, notes=list(dict.fromkeys([*notes, *report.notes])))
        logging.info("weightpress:\n%s", report.text("graph"))
        return with_panel(report.to_dict("graph") | {"saved": _saved(report)}, report.text("graph"))


def _saved(report: Report) -> dict[str, str | None]:
    """The output's folder, its name in the loader's list, and that loader's id and title.

    For a model that is not verified, the loader is the usual one for its folder.
    """
    kind, base = folders.holding(report.output)
    verdict = report.loader
    node = next((node for node, listed in _LISTS.items() if listed == kind), None)
    if report.output.suffix == ".gguf":
        node = "UnetLoaderGGUF"
    elif verdict and verdict.identity:
        node = verdict.identity.node
    if not verdict or verdict.verdict == "wrong" or _LISTS.get(node or "") != kind:
        node = None
    return {
        "folder": f"{base.parent.name}/{report.output.parent.relative_to(base.parent).as_posix()}",
        "name": str(report.output.relative_to(base)),
        "node": node,
        "title": TITLES.get(node or ""),
    }


def _typed_path(filename: str, options: SaveOptions) -> str | None:
    """The file name, if its extension says which kind of file to write."""
    endings = (".gguf", ".safetensors") if options.convention == "comfy" else (".gguf",)
    return filename.strip() if filename.strip().lower().endswith(endings) else None


def _written(what: str, path: Path) -> Message:
    return Message(f"The {what} is output/weightpress/{path.name}.", advice=True)


def _output_path(
    plan: Plan, filename: str, folder: str, overwrite: bool, destination: Destination
) -> tuple[Path, list[Message]]:
    """The path to save to, and a warning for each file that would hide it from the loader."""
    places = folders.save_folders()
    check_choice("folder", folder, [_AUTO, *places])
    if folder == _AUTO:
        source = plan.container
        kind = source.loaded.model_kind if source.loaded else folders.kind_for(source)
        kind = _GGUF_KIND if destination.is_gguf else kind
        kind, base = places.get(kind) or (kind, folders.paths_of(kind)[0])
    else:
        kind, base = places[folder]
    if destination.is_gguf and kind != _GGUF_KIND:
        cause = f"ComfyUI-GGUF looks for diffusion models only in {_GGUF_KIND}."
        raise WeightpressError(cause, "Set the folder input to auto.")
    ending = destination.kind.suffixes[0]
    stem = re.sub(f"{re.escape(ending)}$", "", filename.strip(), flags=re.I) or default_name(plan)
    suffix = "" if destination.folder else ending
    check_name(stem)
    output_kind_of(Path(stem))  # This refuses a name such as x.ckpt.
    # The loader lists all folders of a kind together. If two files share a name, it uses the first.
    roots = folders.paths_of(kind)
    if overwrite:
        name = stem + suffix
        hiding = (folders.below(root, name) for root in roots[: roots.index(base)])
        cause = "it has the same name, and hides the new file from the loader."
        notes = [Message(cause, "Rename one of them.", path) for path in hiding if path.exists()]
        return folders.below(base, name), notes
    taken = {name for root in roots for name in _names_in(folders.below(root, stem).parent)}
    paths = (folders.below(base, name + suffix) for name in numbered_names(stem))
    return next(path for path in paths if path.name.casefold() not in taken), []


def _names_in(folder: Path) -> set[str]:
    """The case-folded names in a folder, and the name of each set of shards there."""
    with explained("read", folder):
        names = os.listdir(folder) if folder.is_dir() else []
    return {form.casefold() for name in names for form in (name, shards.unsharded_name(name))}
