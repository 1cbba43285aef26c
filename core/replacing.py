"""What an output replaces on the disk, and the check that it harms no other model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from .checkpoint import Checkpoint
from .containers import folders, shards, side_files
from .files import identity
from .job_files import JobFiles
from .messages import WeightpressError, explained, some
from .output import Output

_ANOTHER_FOLDER = "Choose another folder with {output}."


def check_destination(
    output: Output,
    checkpoint: Checkpoint,
    overwrite: bool,
    extras: Sequence[Path] = (),
    allow_existing: bool = False,
) -> list[Path]:
    """Refuse to harm an input, another model or, without ``overwrite``, any file.

    ``extras`` are other files that the same job writes. The result lists the files that the
    output replaces, with an index first.
    """
    copied = [content for content in output.documents.values() if isinstance(content, Path)]
    job = JobFiles([*checkpoint.reads, *copied], [*output.paths, *extras])
    job.check_not_read([output.path])
    with explained("written", output.path):
        if output.folder.is_dir():
            job = job._replace(removes=_leftovers(output, job, overwrite))
        job.check(overwrite=True)
        if output.folder.is_dir():
            _check_neighbours(output, job.removes)
        job.check(overwrite or allow_existing)
    replaced = [*filter(os.path.lexists, output.paths), *job.removes]
    return sorted(replaced, key=lambda path: (not shards.is_index(path.name), path))


def _is_replaced(path: Path, output: Output) -> bool:
    """Whether ``path`` is a file, a shard or an index of a checkpoint with the output's name."""
    names = (output.files[0].path.name, output.files[-1].path.name)
    sets = {os.path.normcase(shards.set_name(name)) for name in names}
    return os.path.normcase(shards.set_name(path.name)) in sets


def _leftovers(output: Output, job: JobFiles, overwrite: bool) -> list[Path]:
    """The files of the model that is replaced, other than those that are written again."""
    found = [path for path in output.folder.iterdir() if _is_replaced(path, output)]
    old = [path for path in folders.checkpoints_in(output.folder) if _is_replaced(path, output)]
    if output.path == output.folder or any(map(folders.owns_folder, old)):
        found += [output.folder / name for name in folders.QUANTIZATION_CONFIGS]
    found += [path for path in _sidecars(output) if _scales_old_model(path, output)]
    # Shards may be merged into one file of their own name, which leaves them as they are.
    staying = set(map(identity, job.writes if overwrite else [*job.writes, *job.reads]))
    return [path for path in found if os.path.lexists(path) and identity(path) not in staying]


def _sidecars(output: Output) -> list[Path]:
    paths = (output.folder / name for name in side_files.SIDECARS)
    return [path for path in paths if path.is_file()]


def _scales_old_model(sidecar: Path, output: Output) -> bool:
    """Scales go with the weights that they belong to, and never before them."""
    owners = folders.sidecar_owners(sidecar)
    others = sorted(name for name in owners if not _is_replaced(Path(name), output))
    if others and output.scales:
        raise WeightpressError(f"it holds the scales of {some(others)}.", _ANOTHER_FOLDER, sidecar)
    if owners:
        return not others
    # These scales have no weights, and a file with a standard name would be read with them.
    alone = all(_is_replaced(path, output) for path in folders.checkpoints_in(output.folder))
    return alone and folders.stem_of(output.files[0].path) in folders.STANDARD_STEMS


def _check_neighbours(output: Output, removes: Sequence[Path]) -> None:
    """The other models of the folder must read the same after the save as before it."""
    present = folders.checkpoints_in(output.folder)
    others = [path for path in present if not _is_replaced(path, output)]
    if not others:
        return
    owners = [path for path in present if folders.owns_folder(path)]
    rivals = [path for path in owners if path in others]
    for path in (*output.documents, *removes):
        if _is_replaced(path, output) or path.name in side_files.SIDECARS:
            continue
        if rivals or (path.exists() and not owners):
            names = some(other.name for other in rivals or others)
            cause = f"it would change what describes {names}, another model in that folder."
            raise WeightpressError(cause, _ANOTHER_FOLDER, path)
    for rival in rivals:
        if _takes_description_from(rival, output):
            cause = f"beside it, it would be unclear that the folder describes {rival.name}."
            raise WeightpressError(cause, _ANOTHER_FOLDER, output.path)


def _takes_description_from(rival: Path, output: Output) -> bool:
    """Whether the output would have as good a claim to the folder's config or scales."""
    stem = folders.stem_of(rival)
    if stem in folders.STANDARD_STEMS or output.files[0].path.name.startswith(f"{stem}_"):
        return False
    tensors = (t for file in output.files for entry in file.entries for t in entry.tensors())
    dtypes = {name: dtype for name, dtype, _ in tensors}
    needs = folders.needs_description(dtypes, list(output.files[0].metadata))
    return needs and folders.describes_quantization(output.folder)
