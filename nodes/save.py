"""The node that runs a conversion and writes the result."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.architectures.families import is_text_encoder
from ..core.base.errors import Message, WeightpressError, check_choice, explained
from ..core.checkpoint import Checkpoint
from ..core.containers import shards
from ..core.job import MENDED, Job, first_finished, prepare, run
from ..core.loaders.verdict import TITLES
from ..core.output.destination import output_kind_of
from ..core.output.files import default_name, numbered_names
from ..core.planning.convert import cast, convert
from ..core.planning.drop_unused import without_unused
from ..core.planning.options import CastOptions
from ..core.reports.extras import recipe_extra, report_extra
from ..core.reports.report import Report
from ..core.saving.options import SaveOptions
from ..core.weights.not_finite import find_not_finite, not_finite_warning
from .base import (
    CHECKPOINT_INPUT,
    NEW_FILES,
    InputTypes,
    Node,
    choice,
    graph_errors,
    progress_bar,
    switch,
    text,
    with_panel,
)
from .comfy import folders, this_comfyui
from .comfy.node_cache import clear_cache_if_replacing
from .comfy.saved_files import SavedFiles, check_name, document_paths
from .files import inspected
from .inputs import folded, inputs_for, keywords

_AUTO = "auto"
_LISTS = {
    "UNETLoader": "diffusion_models",
    "UnetLoaderGGUF": "diffusion_models",
    "CheckpointLoaderSimple": "checkpoints",
    "CLIPLoader": "text_encoders",
    "CLIPLoaderGGUF": "text_encoders",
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
    SEARCH_ALIASES = ("save safetensors", "save gguf", "convert", "repair", "fp16", "prune")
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
                **inputs_for(CastOptions, "dtype", "drop_unused"),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }
        return folded(types, "filename", "overwrite")

    def run(
        self,
        checkpoint: Checkpoint,
        filename: str = "",
        folder: str = _AUTO,
        save_recipe: bool = False,
        save_report: bool = False,
        unique_id: str | None = None,
        dtype: str = "unchanged",
        drop_unused: bool = False,
        **values: Any,
    ) -> dict[str, Any]:
        with graph_errors():
            options = SaveOptions(**keywords(SaveOptions, values), progress=progress_bar())
            is_repair = not checkpoint.steps
            if is_repair:
                checkpoint = replace(convert(checkpoint), measured=checkpoint.measured)
            checkpoint = without_unused(checkpoint, drop_unused)
            if cast_to := CastOptions(**keywords(CastOptions, {"dtype": dtype})).dtype:
                checkpoint = cast(checkpoint, cast_to)
            comfyui = this_comfyui.asked_about(checkpoint.opened.container)
            job = prepare(checkpoint, options, comfyui, _typed_path(filename, options))
            stays = folder == _AUTO and not filename.strip()
            if is_repair and stays and job.is_mere_copy and _is_in_its_folder(job):
                return _nothing_to_mend(checkpoint, job)
            notes: list[Message] = []
            if not (stays and job.keeps_source):
                job, notes = _named(job, filename, folder)
            notes += _add_extras(job, save_recipe, save_report)
            if job.report is None and not job.keeps_source:
                for warning in (note for note in job.plan.notes if note.is_urgent):
                    logging.warning("weightpress: %s", warning.text("graph"))
                this_comfyui.make_room(job.plan, options.backend)
                notes += clear_cache_if_replacing(job.output.path)
            (report,) = run([job])
        self.remember(report.files, unique_id, filename, folder)
        notes += _unlisted_notes(report)
        report = replace(report, notes=list(dict.fromkeys([*notes, *report.notes])))
        logging.info("weightpress:\n%s", report.text("graph"))
        shown = with_panel(
            report.to_dict("graph") | {"saved": _saved(report)}, report.text("graph")
        )
        if not (report.kept or report.skipped):
            shown["ui"] |= NEW_FILES
        return shown


def _saved(report: Report) -> dict[str, object]:
    """The output's folder, its name in the loader's list, and that loader's id and title.

    For a model that is not verified, the loader is the usual one for its folder.
    """
    kind, base = folders.holding(report.output)
    verdict = report.loader
    node = next((node for node, listed in _LISTS.items() if listed == kind), None)
    if report.output.suffix == ".gguf":
        node = "CLIPLoaderGGUF" if kind == "text_encoders" else "UnetLoaderGGUF"
    elif verdict and verdict.identity:
        node = verdict.identity.node
    if not verdict or verdict.verdict == "wrong" or _LISTS.get(node or "") != kind:
        node = None
    return {
        "folder": f"{base.parent.name}/{report.output.parent.relative_to(base.parent).as_posix()}",
        "name": str(report.output.relative_to(base)),
        "node": node,
        "title": TITLES.get(node or ""),
        "clip_type": verdict.identity.clip_type if verdict and verdict.identity else None,
        "is_repair": any(note.cause.startswith(MENDED) for note in report.notes),
    }


def _unlisted_notes(report: Report) -> list[Message]:
    """A warning if the file lies where its loader does not look."""
    identity = report.loader and report.loader.identity
    wanted = _LISTS.get(identity.node) if identity else None
    if not (identity and wanted) or folders.holding(report.output)[0] == wanted:
        return []
    cause = f"{identity.title} will not list it, because that looks only in {wanted}."
    return [Message(cause, "Move the file there.")]


def _typed_path(filename: str, options: SaveOptions) -> str | None:
    """The file name, if its extension says which kind of file to write."""
    endings = (".gguf", ".safetensors") if options.convention == "comfy" else (".gguf",)
    return filename.strip() if filename.strip().lower().endswith(endings) else None


def _is_in_its_folder(job: Job) -> bool:
    """Whether the source lies where its loader looks, unlike a part of a pipeline."""
    source = job.plan.container
    return any(map(source.path.is_relative_to, folders.paths_of(folders.kind_for(source))))


def _nothing_to_mend(checkpoint: Checkpoint, job: Job) -> dict[str, Any]:
    """The diagnosis of a file that saving would only copy. Its values are read for it too."""
    inspection = inspected(checkpoint)
    found = find_not_finite(job.plan.weights, job.options.backend, job.options.progress)
    notes = [not_finite_warning(found, inspection.path)] if found else []
    cause = "There is nothing in it that saving would mend, so no file was written."
    notes.append(Message(cause, "To copy it even so, give a filename.", is_note=True))
    inspection = replace(
        inspection,
        notes=[*inspection.notes, *notes],
        is_clean=inspection.is_clean and not found,
        has_read_values=True,
    )
    return with_panel(inspection.view("graph"), inspection.text("graph"))


def _add_extras(job: Job, with_recipe: bool, with_report: bool) -> list[Message]:
    """Add the recipe and the report to the job, and return a note on where each one goes."""
    notes, stem = [], job.output.path.stem
    for what, suffix, is_wanted in (
        ("recipe", ".yaml", with_recipe),
        ("report", ".html", with_report),
    ):
        if not is_wanted:
            continue
        (path,) = document_paths(stem, [suffix], overwrite=True)
        if not (job.report and path.exists()):  # A model that is already saved keeps its files.
            (path,) = document_paths(stem, [suffix])
            job.extras.append(
                recipe_extra(path, job.plan) if what == "recipe" else report_extra(path)
            )
        notes.append(Message(f"The {what} is output/weightpress/{path.name}.", is_note=True))
    return notes


def _named(job: Job, filename: str, folder: str) -> tuple[Job, list[Message]]:
    """The job with its path, and a warning for each file that would hide it from the loader.

    If an earlier run has saved the same output, the job has that path and its report already.
    """
    destination = job.layout.destination
    kind, base = _folder_for(job, folder)
    ending = destination.kind.suffixes[0]
    stem = re.sub(f"{re.escape(ending)}$", "", filename.strip(), flags=re.I)
    stem = stem or default_name(job.plan)
    suffix = "" if destination.folder else ending
    check_name(stem)
    output_kind_of(Path(stem))  # This refuses a name such as x.ckpt.
    # The loader lists all folders of a kind together. If two files share a name, it uses the first.
    roots = folders.paths_of(kind)
    path = folders.below(base, stem + suffix)
    if job.options.overwrite:
        hiding = (folders.below(root, stem + suffix) for root in roots[: roots.index(base)])
        cause = "it has the same name, and hides the new file from the loader."
        notes = [Message(cause, "Rename one of them.", other) for other in hiding if other.exists()]
        return first_finished([job.at(path)]) or job.at(path), notes
    numbered = re.compile(re.escape(path.name.removesuffix(suffix)) + rf"(_\d{{5}})?{suffix}", re.I)
    earlier = (
        job.at(path.with_name(n)) for n in sorted(_names_in(path.parent)) if numbered.fullmatch(n)
    )
    if finished := first_finished(earlier):
        return finished, []
    taken = {n.casefold() for root in roots for n in _names_in(folders.below(root, stem).parent)}
    paths = (folders.below(base, name + suffix) for name in numbered_names(stem))
    return job.at(next(path for path in paths if path.name.casefold() not in taken)), []


def _folder_for(job: Job, label: str) -> tuple[str, Path]:
    """The kind and the path of the folder that the ``folder`` input stands for."""
    places, source, is_gguf = (
        folders.save_folders(),
        job.plan.container,
        job.layout.destination.is_gguf,
    )
    check_choice("folder", label, [_AUTO, *places])
    gguf_kind = "text_encoders" if is_text_encoder(job.plan.weights) else "diffusion_models"
    if label == _AUTO:
        kind = source.loaded.model_kind if source.loaded else folders.kind_for(source)
        kind = gguf_kind if is_gguf else kind
        return places.get(kind) or (kind, folders.paths_of(kind)[0])
    if is_gguf and places[label][0] != gguf_kind:
        cause = f"ComfyUI-GGUF looks for such a model only in {gguf_kind}."
        raise WeightpressError(cause, "Set the folder input to auto.")
    return places[label]


def _names_in(folder: Path) -> set[str]:
    """The names in a folder, and the name of each set of shards there."""
    with explained("read", folder):
        names = os.listdir(folder) if folder.is_dir() else []
    return {form for name in names for form in (name, shards.unsharded_name(name))}
