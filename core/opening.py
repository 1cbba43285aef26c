"""Opening a checkpoint, or one part of a pipeline folder or an all-in-one file."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from .architectures.parts import DIFFUSION_MODEL, parts_in
from .base.errors import PathLike, WeightpressError, explained
from .base.options import Kind, Options, option
from .base.text import brief, some
from .checkpoint import Checkpoint
from .containers import locate, open_container, pipelines
from .containers.folders import CONFIG, checkpoints_in, files_of
from .conventions import read_layers
from .conventions.claims import TensorClaims
from .conventions.fp4 import LAYOUTS
from .disk.reader import absolute
from .weights.plan import Plan

_DIFFUSION_MODEL_NAMES = (DIFFUSION_MODEL, "transformer", "unet")
"""Each of these also finds a part that has one of the others as its name."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    source_layout: str | None = option(
        None,
        Kind.CHOICE,
        "How NVFP4 is laid out, if the file does not say.",
        choices=LAYOUTS,
        unset="auto",
    )
    weights_key: str | None = option(
        None,
        Kind.TEXT,
        "For a pickle with several sets of weights: which to take, such as params_ema.",
    )
    part: str | None = option(
        None,
        Kind.TEXT,
        "One part of a pipeline folder or an all-in-one file, such as vae or text_encoder.",
    )

    def with_first_model(self, given: PathLike) -> LoadOptions:
        """For a pipeline with two diffusion models, these options with the first as the part."""
        path = model_path(given)
        with explained("read", path):
            if self.part or not is_whole_pipeline(path, None):
                return self
            names = pipelines.diffusion_models_of(path) or list(pipelines.parts_of(path))
        return replace(self, part=names[0] if names else None)

    def open(self, given: PathLike) -> TensorClaims:
        """Open the files. For an all-in-one file, this gives all parts whatever ``part`` is."""
        path = model_path(given)
        with explained("read", path):
            if not is_whole_pipeline(path, self.part):
                return read_layers(open_container(path, self.source_layout, self.weights_key))
            folder = _part_of_pipeline(path, self.part)
        container = open_container(folder, self.source_layout, self.weights_key)
        return read_layers(replace(container, pipeline=path, part=folder.name))


def load(
    path: PathLike,
    *,
    source_layout: str | None = None,
    weights_key: str | None = None,
    part: str | None = None,
) -> Checkpoint:
    """Open a file, any one of a set of shards, an index or a folder. No weights are read.

    ``source_layout`` says how NVFP4 is laid out, for a file that does not say so itself.
    ``weights_key`` says which dict holds the weights, for a pickle that has several.
    ``part`` names one part of an all-in-one file or a pipeline folder. With none, a pipeline
    folder stands for its diffusion model.
    """
    options = LoadOptions(source_layout=source_layout, weights_key=weights_key, part=part)
    checkpoint = checkpoint_of(options.open(path))
    if not part or checkpoint.opened.container.part:
        return checkpoint
    return replace(checkpoint, opened=_part_of_file(checkpoint.opened, part))


def model_path(given: PathLike) -> Path:
    """The absolute path. A pipeline's index, or a model's config, stands for its folder."""
    path = absolute(given)
    return path.parent if path.name in (pipelines.INDEX, CONFIG) and os.path.isfile(path) else path


def checkpoint_of(claims: TensorClaims) -> Checkpoint:
    """Make a checkpoint from a file's layers. Raises an error if any layer could not be read."""
    claims.check()
    return Checkpoint(claims.plan(), frozenset(claims.conventions.values()))


def part_sizes(plan: Plan) -> dict[str, int]:
    """The bytes in each part of an all-in-one file, or of the pipeline that the model is from."""
    source = plan.container
    if not (source.part and source.pipeline):
        parts = parts_in(plan.weights).items()
        return {part: sum(plan.weights[name].nbytes for name in names) for part, names in parts}
    with explained("read", source.pipeline):
        return {
            part: sum(file.stat().st_size for file in _weight_files(folder))
            for part, folder in pipelines.parts_of(source.pipeline).items()
        }


def _weight_files(folder: Path) -> list[Path]:
    """The files that the folder stands for. If that is unclear, those of all its checkpoints."""
    try:
        files = locate(folder).files
    except WeightpressError:
        files = [file for main in checkpoints_in(folder) for file in files_of(main)]
    return [file for file in files if file.is_file()]


def is_whole_pipeline(path: Path, part: str | None) -> bool:
    """Whether the path stands for a pipeline, and not for a lone checkpoint in its folder."""
    if not (path.is_dir() and pipelines.is_pipeline(path)):
        return False
    return bool(part or pipelines.diffusion_models_of(path) or not checkpoints_in(path))


def _part_of_pipeline(pipeline: Path, wanted: str | None) -> Path:
    parts = pipelines.parts_of(pipeline)
    if wanted and wanted.lower() != DIFFUSION_MODEL:
        if wanted in pipelines.DIFFUSION_MODELS and wanted not in parts:
            pipelines.check_not_missing(pipeline, wanted)
        return parts[_chosen(wanted, parts, pipeline)]
    models = pipelines.diffusion_models_of(pipeline)
    if wanted and len(models) < 2:
        return parts[_chosen(wanted, parts, pipeline)]
    if len(models) != 1:
        count = "two diffusion models" if models else "no diffusion model"
        cause = f"the pipeline has {count}. Its parts are: {some(parts, 12) or 'none'}."
        raise WeightpressError(cause, "Name one of them in {part}.", pipeline)
    return parts[models[0]]


def _part_of_file(plan: Plan, wanted: str) -> Plan:
    source, parts = plan.container, parts_in(plan.weights)
    if not parts:
        cause = "it holds one model, so it has no parts."
        raise WeightpressError(cause, "Leave {part} out.", source.path)
    part = _chosen(wanted, parts, source.path)
    names = parts[part]
    return replace(
        plan,
        container=replace(source, part=part),
        weights={new: plan.weights[old] for old, new in names.items()},
        unscaled={names[old]: error for old, error in plan.unscaled.items() if old in names},
        old_names={new: [old] for old, new in names.items()},
    )


def _chosen(wanted: str, parts: Collection[str], path: Path) -> str:
    name = wanted.strip().rstrip("/\\").lower()
    spellings = [name, *(_DIFFUSION_MODEL_NAMES if name in _DIFFUSION_MODEL_NAMES else ())]
    found = next((part for one in spellings for part in parts if part.lower() == one), None)
    if found is None:
        cause = f"it has no part {brief(wanted)}. Its parts are: {some(parts, 12) or 'none'}."
        raise WeightpressError(cause, "Name one of them in {part}.", path)
    return found
