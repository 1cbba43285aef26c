"""ComfyUI's convention: each layer is declared, in JSON, by a tensor or in the header."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..architectures import LOADER_PREFIXES
from ..documents import parse_json
from ..formats.grouped import Grouped
from ..formats.rotation import USUAL_ROTATION
from ..formats.scaled import PER_ROW, Scaled
from ..formats.widening import ExpandedCodes
from ..loader import full_precision
from ..messages import Message, brief, counted
from ..support import (
    NEWEST_TESTED,
    first_release,
    oldest_release,
    release_phrase,
)
from ..tensors import BytesTensor, Tensor, scalar
from ..weights import Stored, Weight
from .declared import FULL_PRECISION, read_layer
from .evidence import Evidence, describe
from .writer import Entry, Writer, matmul_notes

HEADER_KEY = "_quantization_metadata"
DECLARATION = ".comfy_quant"
_SHORT_RUNS = "widened to INT8 for the GPU kernels"
_GGUF_PREFIX = "comfy.gguf.quant."
_LARGEST_DECLARATION = 1 << 16


def read(found: Evidence) -> None:
    for layer, declaration in _declarations(found).items():
        with found.attempt():
            read_layer(found, layer, declaration)


def _declarations(found: Evidence) -> dict[str, Any]:
    declared: dict[str, Any] = {}
    for layer, name in found.ending(DECLARATION):
        with found.attempt():
            tensor = found.tensors.pop(name)
            if tensor.nbytes > _LARGEST_DECLARATION:
                raise found.error(name, f"it is {describe(tensor)}, too large for a declaration.")
            text = tensor.whole(found.reader)
            declared[layer] = parse_json(text, "the declaration", tensor.path, name)
    by_tensor = set(declared)
    for member in found.container.members:
        if HEADER_KEY not in member.metadata:
            continue
        with found.attempt():
            header = parse_json(member.metadata[HEADER_KEY], HEADER_KEY, member.file.path)
            if not isinstance(header.get("layers"), dict):
                raise found.error(HEADER_KEY, "the header's declarations have no 'layers'.")
            if not str(version := header.get("format_version", 1)).startswith("1"):
                cause = f"its declarations are of version {brief(version)}, not 1."
                raise found.error(HEADER_KEY, cause, "Update weightpress.")
            for layer, declaration in header["layers"].items():
                stored = _stored_layer(found, layer)
                declared[stored] = declaration
                if stored != layer and stored not in by_tensor:
                    found.oddities["header_prefix"].append(f"{stored}.weight")
    return declared | _gguf_declarations(found)


def _gguf_declarations(found: Evidence) -> dict[str, Any]:
    """Q8_CR files declare ComfyUI's formats in GGUF metadata, under each weight's name."""
    declared = {}
    metadata = found.container.members[0].metadata if found.container.kind == "gguf" else {}
    for key, text in metadata.items():
        if key.startswith(_GGUF_PREFIX):
            with found.attempt():
                name = key.removeprefix(_GGUF_PREFIX)
                options = parse_json(text, "the declaration", found.container.path, name)
                # Early files ask for rotation but hold unrotated weights, and lack this mark.
                if not options.get("weight_rotated") and options.get("convrot"):
                    options["convrot"] = False
                declared[name.removesuffix(".weight")] = options
    return declared


def _stored_layer(found: Evidence, layer: str) -> str:
    """Headers often name layers without the prefix that the tensors have, or the reverse."""
    prefixes = ("", *LOADER_PREFIXES, "diffusion_model.", "model.")
    names = [prefix + layer for prefix in prefixes] + [layer.removeprefix(p) for p in prefixes]
    return next((name for name in names if f"{name}.weight" in found.stored), layer)


class ComfyWriter(Writer):
    name = "comfy"

    def adapted(self, name: str, weight: Weight) -> Weight:
        """A W4A8 or W6A8 layer that no GPU kernel takes becomes the INT8 layer it stands for."""
        format = weight.format
        if not (isinstance(weight, Stored) and isinstance(format, Grouped)):
            return weight
        if self.target != "comfy" or format.rotation == USUAL_ROTATION:
            return weight
        self.reasons[name] = _SHORT_RUNS
        tensors = {
            "weight": ExpandedCodes("I8", weight.shape, format, weight.tensors),
            "weight_scale": weight.tensors["weight_s_channel"],
        }
        return replace(weight, format=Scaled("I8", PER_ROW, format.rotation), tensors=tensors)

    def entry(self, name: str, layer: Weight) -> Entry:
        stem = name.removesuffix(".weight")
        text = json.dumps(self._declarations[name]).encode()
        extras: dict[str, Tensor] = {stem + DECLARATION: BytesTensor("U8", (len(text),), text)}
        if layer.inputs.scale:
            extras[f"{stem}.input_scale"] = scalar(layer.inputs.scale)
        return Entry(name, layer, {role: f"{stem}.{role}" for role in layer.layout}, extras)

    def metadata(self, entries: Sequence[Entry]) -> dict[str, str]:
        if not self._in_header:
            return {}
        names = [entry.name for entry in entries if entry.name in self.layers]
        layers = {name.removesuffix(".weight"): self._declarations[name] for name in names}
        header = json.dumps({"format_version": "1.0", "layers": layers})
        return {HEADER_KEY: header} if layers else {}

    def oldest_comfyui(self) -> str | None:
        formats = {layer.format for layer in self.layers.values()}
        return super().oldest_comfyui() and oldest_release(formats, self._in_header)

    def notes(self) -> list[Message]:
        since = first_release({layer.format for layer in self.layers.values()})
        notes = matmul_notes(self.layers)
        if self.reasons:
            cause = (
                f"{counted(len(self.reasons), 'layer')} that would crash the GPU kernels of W4A8 "
                "and W6A8 became INT8, which is larger and has the same values."
            )
            notes.append(Message(cause, advice=True))
        if since and since > NEWEST_TESTED:
            notes.append(Message(f"It needs {release_phrase(since)}."))
        return notes

    @cached_property
    def _in_header(self) -> bool:
        """One stock loader reads the header's names with the prefix, and one without it."""
        return not any(name.startswith(LOADER_PREFIXES) for name in self.layers)

    @cached_property
    def _declarations(self) -> dict[str, dict[str, Any]]:
        declared = {}
        for name, layer in self.layers.items():
            if (declaration := layer.format.declaration) is None:
                raise self.cannot_hold(name, layer.format.name)
            declared[name] = declaration | ({FULL_PRECISION: True} if full_precision(layer) else {})
        return declared
