"""ComfyUI's convention: each layer is declared, in JSON, by a tensor or in the header."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..architectures import LOADER_PREFIXES
from ..documents import parse_json
from ..loader import full_precision
from ..messages import Message
from ..support import (
    NEWEST_TESTED,
    oldest_release,
    release_phrase,
    support_of,
)
from ..tensors import BytesTensor, Tensor, scalar
from ..weights import Weight
from .declared import FULL_PRECISION, read_layer
from .evidence import Evidence, describe
from .writer import Entry, Writer, matmul_notes

HEADER_KEY = "_quantization_metadata"
DECLARATION = ".comfy_quant"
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
            for layer, declaration in header["layers"].items():
                stored = _stored_layer(found, layer)
                declared[stored] = declaration
                if stored != layer and stored not in by_tensor:
                    found.oddities["header_prefix"].append(f"{stored}.weight")
    return declared


def _stored_layer(found: Evidence, layer: str) -> str:
    """Headers often name layers without the prefix that the tensors have, or the reverse."""
    prefixes = ("", *LOADER_PREFIXES, "diffusion_model.", "model.")
    names = [prefix + layer for prefix in prefixes] + [layer.removeprefix(p) for p in prefixes]
    return next((name for name in names if f"{name}.weight" in found.stored), layer)


class ComfyWriter(Writer):
    name = "comfy"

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
        needs = support_of({layer.format for layer in self.layers.values()})
        notes = matmul_notes(self.layers)
        if needs and needs.since > NEWEST_TESTED:
            notes.append(Message(f"It needs {release_phrase(needs.since)}."))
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
