"""Laying out a plan for its destination: each tensor's name, its file, and its offset there."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..base.dtypes import COMPUTE
from ..base.errors import Message, WeightpressError
from ..base.text import counted
from ..containers import side_files
from ..containers.base import Header
from ..containers.kinds import SAFETENSORS, OutputKind
from ..conventions.comfy import HOW_TO_LOAD, declares_for_diffusers
from ..conventions.writer import Convention, Entry
from ..loaders.checks import findings_in, refuse_misread_model, requantize_command
from ..loaders.gguf import with_unpacked_parameters
from ..loaders.profile import LoaderProfile
from ..loaders.verdict import Verdict
from ..renaming.heads import for_makers_folder
from ..weights.computed import Decoded, rounded
from ..weights.plan import Plan
from ..weights.weights import Weight
from .destination import Destination

CONVERTED = "converted"
"""The metadata key under which DeepSeek's own script marks a cast from FP8."""
ORIGIN_KEY = "weightpress_origin"
UNKNOWN_ORIGIN = ":".join(["?" * 32] * 2)
"""This keeps the origin's place in a header until the weights have been read."""
_FALSE_METADATA = re.compile(
    r"_quantization_metadata|quantization_config|total_size|modelspec\.hash_.*|sshs_.*_hash"
    rf"|comfy\.gguf\.quant\..*|{ORIGIN_KEY}",
    re.DOTALL,
)
"""The metadata keys that are dropped, because any conversion makes their values wrong."""
_LONGEST_NAME = "x" * 255


class FileLayout(NamedTuple):
    entries: Sequence[Entry]
    header: Header
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Layout:
    """The header and the entries of each output file, before the files have paths."""

    plan: Plan
    destination: Destination
    files: Sequence[FileLayout]
    side_entries: Sequence[Entry]
    """The entries of the sidecar file of scales. Empty if there is no such file."""
    config: Mapping[str, Any]
    """The keys to add to a folder's ``config.json``."""
    profile: LoaderProfile
    oldest_comfyui: str | None = None
    """The first ComfyUI release whose stock loaders read the output, or None if none does."""
    verdict: Verdict | None = None
    """``check_loading`` sets this and ``oldest_comfyui``."""

    @property
    def weights(self) -> dict[str, Weight]:
        """The weights as they will be stored."""
        entries = (entry for file in self.files for entry in file.entries)
        return {entry.name: entry.weight for entry in entries if entry.name in self.plan.weights}

    @property
    def mirrors_source(self) -> bool:
        return _mirrors_source(self.plan, self.destination)

    @property
    def is_in_form_of_source(self) -> bool:
        """Whether both are single files of one kind, and the default convention is written."""
        source, destination = self.plan.container, self.destination
        is_one_file = not (source.sharded or source.part or destination.folder or self.has_index)
        is_usual = destination.convention.name in ("comfy", "gguf")
        return is_one_file and is_usual and destination.kind.suffixes[0] == f".{source.kind}"

    @property
    def has_index(self) -> bool:
        return len(self.files) > 1 or self.mirrors_source

    def side_file(self, owner: str) -> FileLayout | None:
        """The sidecar file of scales, if any. ``owner`` names the checkpoint that it belongs to."""
        if not self.side_entries:
            return None
        return _file(self.side_entries, {side_files.OWNER_KEY: owner}, SAFETENSORS)

    def index(self, names: Sequence[str]) -> bytes:
        """The JSON index of the shards, given their file names."""
        weight_map = {
            tensor: name
            for name, file in zip(names, self.files, strict=True)
            for tensor in file.header.offsets
        }
        total = sum(file.header.file_size - len(file.header.data) for file in self.files)
        metadata: dict[str, Any] = {"total_size": total}
        if CONVERTED in self.plan.metadata:
            metadata["conversion"] = self.plan.metadata[CONVERTED]
        return json_bytes({"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))})

    @property
    def max_bytes(self) -> int:
        """An upper bound on the output's size, whatever its name. Copied files do not count.

        For an output of one file, this is the exact size.
        """
        files = [*self.files, *filter(None, [self.side_file(_LONGEST_NAME)])]
        size = sum(file.header.file_size for file in files)
        if self.has_index:
            size += len(self.index([_LONGEST_NAME] * len(self.files)))
        if self.destination.folder and self.config:
            size += len(json_bytes(self.config))
        return size


def lay_out(plan: Plan, destination: Destination, profile: LoaderProfile) -> Layout:
    """Work out the contents of each output file. This asks no loader, and reads nothing.

    Raises an error if the convention cannot hold a layer, or if the loader would misread one.
    """
    convention = destination.convention
    plan.check_scales()
    plan = convention.prepared(for_makers_folder(plan) if destination.folder else plan)
    if profile.loader == "gguf":
        refuse_misread_model(plan, profile)
        plan = with_unpacked_parameters(plan, profile)
    weights, plan = _as_written(plan, convention, profile)
    if findings := findings_in(weights, profile, plan.container.path, convention.name):
        raise WeightpressError.of(findings[0].message)
    layers = {name: weight for name, weight in weights.items() if weight.format.quantized}
    entries = [_entry(name, weight, convention, plan) for name, weight in weights.items()]
    entries += convention.markers(layers)
    groups = _groups(entries, plan, destination)
    metadata = {k: v for k, v in plan.metadata.items() if not _FALSE_METADATA.fullmatch(k)}
    if destination.folder:  # transformers refuses a file whose metadata lacks this entry.
        metadata.setdefault("format", "pt")
    files = [
        _file(group, metadata | added, destination.kind)
        for group, added in zip(groups, convention.metadata(groups), strict=True)
    ]
    notes = [*_decoded_notes(plan), *convention.notes(layers), *_shard_notes(files, destination)]
    if destination.folder and plan.target == "any" and declares_for_diffusers(plan, convention):
        notes.append(HOW_TO_LOAD)
    side_entries, config = convention.side_entries(entries), convention.config(weights)
    return Layout(plan.with_notes(notes), destination, files, side_entries, config, profile)


def _as_written(
    plan: Plan, convention: Convention, profile: LoaderProfile
) -> tuple[dict[str, Weight], Plan]:
    """The weights as they will be stored, and the plan with a note on any that were widened.

    No formats are chosen here. Computed weights are rounded to their dtype, and stored weights keep
    their values.
    """
    weights, widened = {}, {}
    for name, weight in plan.weights.items():
        if (runnable := profile.losslessly_converted(weight)) is not weight:
            widened[name] = "widened to INT8 for the GPU kernels"
        weights[name] = convention.losslessly_converted(rounded(runnable))
    if not widened:
        return weights, plan
    cause = (
        f"{counted(len(widened), 'layer')} that would crash the GPU kernels of W3A8 to W6A8 "
        "became INT8, which is larger and has the same values."
    )
    plan = replace(plan, reasons={**plan.reasons, **widened})
    return weights, plan.with_notes([Message(cause, is_note=True)])


def _entry(name: str, weight: Weight, convention: Convention, plan: Plan) -> Entry:
    if not weight.format.quantized:
        return Entry(name, weight, {"weight": name})
    if not name.endswith(".weight") and not convention.takes_bare_parameters:
        what = "a scale on a bare parameter"
    elif not convention.holds(weight.format):
        only = f": only {convention.what_it_holds}" if convention.what_it_holds else ""
        what = weight.format.name + only
    else:
        return convention.entry(name, weight)
    cause = f"the {convention.name} convention cannot hold {what}."
    if weight is not weight.original:
        raise WeightpressError(cause, convention.other_format_remedy, weight.path, name)
    remedy = "It cannot move there unchanged: put it through {quantize} or {dequantize}."
    command = requantize_command(plan.container.path, convention.name, convention.usual_format)
    raise WeightpressError.of(Message(cause, remedy, weight.path, name, command))


def _file(entries: Sequence[Entry], metadata: Mapping[str, str], kind: OutputKind) -> FileLayout:
    tensors = (tensor for entry in entries for tensor in entry.tensors())
    metadata = {**metadata, ORIGIN_KEY: UNKNOWN_ORIGIN}
    return FileLayout(entries, kind.make_header(tensors, metadata), metadata)


def _mirrors_source(plan: Plan, destination: Destination) -> bool:
    """Whether the output keeps the source's division into shards."""
    if not destination.folder or destination.shard_size or not plan.container.sharded:
        return False
    # diffusers reads ComfyUI's quantized layers only from a single file.
    return not declares_for_diffusers(plan, destination.convention)


def _groups(entries: Sequence[Entry], plan: Plan, destination: Destination) -> list[list[Entry]]:
    """Divide the entries among the output files."""
    source = plan.container
    if _mirrors_source(plan, destination):
        by_file: dict[Path | None, list[Entry]] = {
            member.file.path: [] for member in source.members
        }
        first = by_file[source.members[0].file.path]
        for entry in entries:
            by_file.get(entry.weight.path, first).append(entry)
        return list(by_file.values())
    if not (limit := destination.shard_size):
        return [list(entries)]
    groups: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if groups[-1] and size + entry.nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    return groups


def _decoded_notes(plan: Plan) -> list[Message]:
    count = sum(isinstance(weight.format, Decoded) for weight in plan.weights.values())
    if not count or (plan.goal and plan.goal.format in COMPUTE):
        return []
    cause = f"{counted(count, 'quantized layer')} had to be decoded, and will be in BF16."
    return [Message(cause, "For a small file, put it through {quantize} last.")]


def _shard_notes(files: Sequence[FileLayout], destination: Destination) -> list[Message]:
    limit = destination.shard_size
    notes = []
    if len(files) > 1 and destination.convention.for_comfyui:
        cause = "ComfyUI's stock loaders cannot open shards: they need one file."
        notes.append(Message(cause, is_note=True))
    if limit and limit < 1000:
        cause = f"A shard size of {limit} means {limit} bytes, so each layer gets its own file."
        notes.append(Message(cause, "Give {shard_size} a unit, as in 5GB."))
    return notes


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
