"""Finding the files that an output replaces, and checking that it harms no other model."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from ..base.errors import WeightpressError, explained
from ..base.text import some
from ..containers import folders, shards, side_files
from ..containers.kinds import OTHER_MODEL_SUFFIXES, kind_of
from ..disk.job_files import JobFiles
from ..disk.reader import identity
from .files import Output

_ANOTHER_FOLDER = "Choose another folder with {output}."


def check_output(output: Output, overwrite: bool, extras: Collection[Path] = ()) -> list[Path]:
    """Check that the output can be written, and return the files that it replaces, index first.

    Raises an error if it would harm an input or another model, or if it would replace any file
    while ``overwrite`` is off. ``extras`` are other files that the same job writes.
    """
    job = JobFiles(output.reads, [*output.paths, *extras])
    job.check_not_read([output.path])
    with explained("written", output.path):
        job.check(overwrite=True)
        if output.folder.is_dir():
            old = _old_models(output)
            job = job._replace(removes=_leftovers(output, old, job))
            _check_descriptions(output, old, job.removes)
            _check_no_confusion(output, old)
        job.check(overwrite)
    replaced = [*filter(os.path.lexists, output.paths), *job.removes]
    return sorted(replaced, key=lambda path: (not shards.is_index(path.name), path))


def _old_models(output: Output) -> list[Path]:
    """The checkpoints in the output's folder that have the output's name, sharded or not."""
    ours = [*(file.path for file in output.files), *output.documents]
    names = {os.path.normcase(shards.unsharded_name(path.name)) for path in ours}
    # A batch asks this for each output, so the folder's other files get only a glance.
    stems = tuple(name.partition(".")[0] for name in names)
    if not any(name.startswith(stems) for name in map(os.path.normcase, os.listdir(output.folder))):
        return []
    present = folders.checkpoints_in(output.folder)
    return [path for path in present if os.path.normcase(shards.unsharded_name(path.name)) in names]


def _leftovers(output: Output, old: Sequence[Path], job: JobFiles) -> list[Path]:
    """The files to remove: those of the replaced models that the output does not overwrite."""
    names = {shards.unsharded_name(path.name) for path in old}
    listed = {path for main in old for path in folders.files_of(main) if kind_of(path.name)}
    present = output.folder.iterdir() if old else ()
    candidates = [p for p in present if shards.unsharded_name(p.name) in names or p in listed]
    if output.path == output.folder or any(map(folders.is_described, old)):
        candidates += [output.folder / name for name in folders.QUANTIZATION_CONFIGS]
    candidates += [path for path in _sidecars(output) if _scales_old_model(path, output, names)]
    # Inputs are never removed, even shards that are being merged into one file of the same name.
    staying = set(map(identity, [*job.writes, *job.reads]))
    return [path for path in candidates if os.path.lexists(path) and identity(path) not in staying]


def _sidecars(output: Output) -> list[Path]:
    paths = (output.folder / name for name in side_files.SIDECARS)
    return [path for path in paths if path.is_file()]


def _scales_old_model(sidecar: Path, output: Output, old_names: set[str]) -> bool:
    """Whether to remove a sidecar file of scales together with the replaced models.

    It is never removed while a checkpoint that needs it remains. Raises an error if the output has
    a sidecar too, and this one belongs to another model.
    """
    owners = folders.sidecar_owners(sidecar)
    others = sorted(owners - old_names)
    if others and output.scales:
        raise WeightpressError(f"it holds the scales of {some(others)}.", _ANOTHER_FOLDER, sidecar)
    if owners:
        return not others
    # No checkpoint owns these scales, but an output with a standard name would be read with them.
    alone = {
        shards.unsharded_name(p.name) for p in folders.checkpoints_in(output.folder)
    } <= old_names
    return alone and folders.stem_of(output.files[0].path) in folders.STANDARD_STEMS


def _check_descriptions(output: Output, old: Sequence[Path], removes: Sequence[Path]) -> None:
    """Raise an error if saving would change the config or tokenizer of another model."""
    changed = [path for path, content in output.documents.items() if not has_content(path, content)]
    # _leftovers has dealt with weights, indexes and scales.
    if not (touched := [path for path in (*changed, *removes) if not kind_of(path.name)]):
        return
    others = _other_models(output, old)
    rivals = [path for path in others if folders.owns_folder(path)]
    rivals += [p for p in output.folder.iterdir() if p.suffix.lower() in OTHER_MODEL_SUFFIXES]
    for path in touched:
        if rivals or (others and path.exists() and not any(map(folders.owns_folder, old))):
            names = some(other.name for other in rivals or others)
            cause = f"it would change what describes {names}, another model in that folder."
            raise WeightpressError(cause, _ANOTHER_FOLDER, path)


def _check_no_confusion(output: Output, old: Sequence[Path]) -> None:
    """Raise an error if the folder's config or scales could be read as the output's."""
    if not folders.describes_quantization(output.folder):
        return
    tensors = (t for file in output.files for entry in file.entries for t in entry.tensors())
    dtypes = {name: dtype for name, dtype, _ in tensors}
    if not folders.needs_description(dtypes, list(output.files[0].metadata)):
        return
    for other in _other_models(output, old):
        stem = folders.stem_of(other)
        is_clear = stem in folders.STANDARD_STEMS or output.files[0].path.name.startswith(
            f"{stem}_"
        )
        if not is_clear and folders.is_described(other):
            cause = f"beside it, it would be unclear that the folder describes {other.name}."
            raise WeightpressError(cause, _ANOTHER_FOLDER, output.path)


def _other_models(output: Output, old: Sequence[Path]) -> list[Path]:
    return [path for path in folders.checkpoints_in(output.folder) if path not in old]


def has_content(path: Path, content: bytes | Path) -> bool:
    wanted = content if isinstance(content, bytes) else content.read_bytes()
    return path.is_file() and path.read_bytes() == wanted
