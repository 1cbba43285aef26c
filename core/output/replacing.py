"""What an output replaces on the disk, and the check that it harms no other model."""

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
    """Refuse to harm an input, another model or, without ``overwrite``, any file.

    ``extras`` are other files that the same job writes. The result lists the files that the
    output replaces, with an index first.
    """
    job = JobFiles(output.reads, [*output.paths, *extras])
    job.check_not_read([output.path])
    with explained("written", output.path):
        job.check(overwrite=True)
        if output.folder.is_dir():
            old = _old_models(output)
            job = job._replace(removes=_leftovers(output, old, job))
            _check_neighbours(output, old, job.removes)
        job.check(overwrite)
    replaced = [*filter(os.path.lexists, output.paths), *job.removes]
    return sorted(replaced, key=lambda path: (not shards.is_index(path.name), path))


def _old_models(output: Output) -> list[Path]:
    """The checkpoints in the output's folder that have its name, as one file or as shards."""
    ours = [*(file.path for file in output.files), *output.documents]
    names = {os.path.normcase(shards.set_name(path.name)) for path in ours}
    present = folders.checkpoints_in(output.folder)
    return [path for path in present if os.path.normcase(shards.set_name(path.name)) in names]


def _leftovers(output: Output, old: Sequence[Path], job: JobFiles) -> list[Path]:
    """The files of the models that are replaced, other than those that are written again."""
    names = {shards.set_name(path.name) for path in old}
    listed = {path for main in old for path in folders.files_of(main) if kind_of(path.name)}
    found = [p for p in output.folder.iterdir() if shards.set_name(p.name) in names or p in listed]
    if output.path == output.folder or any(map(folders.is_described, old)):
        found += [output.folder / name for name in folders.QUANTIZATION_CONFIGS]
    found += [path for path in _sidecars(output) if _scales_old_model(path, output, names)]
    # Shards may be merged into one file of their own name. As inputs, they stay.
    staying = set(map(identity, [*job.writes, *job.reads]))
    return [path for path in found if os.path.lexists(path) and identity(path) not in staying]


def _sidecars(output: Output) -> list[Path]:
    paths = (output.folder / name for name in side_files.SIDECARS)
    return [path for path in paths if path.is_file()]


def _scales_old_model(sidecar: Path, output: Output, old_names: set[str]) -> bool:
    """Scales go with the weights that they belong to, and never before them."""
    owners = folders.sidecar_owners(sidecar)
    others = sorted(owners - old_names)
    if others and output.scales:
        raise WeightpressError(f"it holds the scales of {some(others)}.", _ANOTHER_FOLDER, sidecar)
    if owners:
        return not others
    # These scales have no weights, and a file with a standard name would be read with them.
    alone = {shards.set_name(p.name) for p in folders.checkpoints_in(output.folder)} <= old_names
    return alone and folders.stem_of(output.files[0].path) in folders.STANDARD_STEMS


def _check_neighbours(output: Output, old: Sequence[Path], removes: Sequence[Path]) -> None:
    """The other models of the folder must read the same after the save as before it."""
    others = [path for path in folders.checkpoints_in(output.folder) if path not in old]
    rivals = [path for path in others if folders.owns_folder(path)]
    rivals += [p for p in output.folder.iterdir() if p.suffix.lower() in OTHER_MODEL_SUFFIXES]
    changed = [path for path, content in output.documents.items() if not _holds(path, content)]
    for path in (*changed, *removes):
        if kind_of(path.name):  # Weights, indexes and scales are checked by their owners.
            continue
        if rivals or (others and path.exists() and not any(map(folders.owns_folder, old))):
            names = some(other.name for other in rivals or others)
            cause = f"it would change what describes {names}, another model in that folder."
            raise WeightpressError(cause, _ANOTHER_FOLDER, path)
    for other in others:
        if folders.is_described(other) and _takes_description_from(other, output):
            cause = f"beside it, it would be unclear that the folder describes {other.name}."
            raise WeightpressError(cause, _ANOTHER_FOLDER, output.path)


def _holds(path: Path, content: bytes | Path) -> bool:
    wanted = content if isinstance(content, bytes) else content.read_bytes()
    return path.is_file() and path.read_bytes() == wanted


def _takes_description_from(rival: Path, output: Output) -> bool:
    """Whether the output would have as good a claim to the folder's config or scales."""
    stem = folders.stem_of(rival)
    if stem in folders.STANDARD_STEMS or output.files[0].path.name.startswith(f"{stem}_"):
        return False
    tensors = (t for file in output.files for entry in file.entries for t in entry.tensors())
    dtypes = {name: dtype for name, dtype, _ in tensors}
    return folders.needs_description(dtypes, list(output.files[0].metadata))
