"""ComfyUI's convention: JSON in ``L.comfy_quant`` or in the header declares each layer L.

We write both, unless the names have a prefix such as ``model.diffusion_model.``. Such a file has
only the tensors, and needs ComfyUI 0.4.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..architectures.prefixes import PREFIXES, stripped_prefix
from ..base.errors import Message
from ..base.text import brief
from ..disk.documents import parse_json
from ..disk.tensors import BytesTensor, Tensor, scalar
from ..formats.base import Format, is_bank
from ..hardware.matmul import full_precision, matmul_notes
from ..loaders.releases import (
    NEWEST_TESTED,
    Release,
    needed_release,
    oldest_release,
    release_phrase,
)
from ..weights.plan import Plan
from ..weights.weights import Weight
from .claims import TensorClaims, describe
from .comfy_formats import FULL_PRECISION, read_layer
from .writer import Convention, Entry, Layers

HEADER_KEY = "_quantization_metadata"
DECLARATION = ".comfy_quant"
DIFFUSERS_CONFIG = {"quantization_config": {"quant_method": "comfy"}}
"""The config entry that makes diffusers apply the scales, and not load the codes as weights."""
HOW_TO_LOAD = Message(
    "diffusers 0.44 loads these layers with from_single_file, and not with from_pretrained.",
    "Give it the file of weights, config=FOLDER and quantization_config=ComfyQuantizationConfig().",
    is_note=True,
)
_GGUF_PREFIX = "comfy.gguf.quant."
_LARGEST_DECLARATION = 1 << 16


def read(claims: TensorClaims) -> None:
    for layer, declaration in _declarations(claims).items():
        with claims.attempt():
            read_layer(claims, layer, declaration)


def _declarations(claims: TensorClaims) -> dict[str, Any]:
    """Collect each layer's declaration. One in the header overrides one in a tensor."""
    declared: dict[str, Any] = {}
    for layer, name in claims.ending(DECLARATION):
        with claims.attempt():
            tensor = claims.tensors.pop(name)
            if tensor.nbytes > _LARGEST_DECLARATION:
                raise claims.error(name, f"it is {describe(tensor)}, too large for a declaration.")
            text = tensor.whole(claims.reader)
            declared[layer] = parse_json(text, "the declaration", tensor.path, name)
    by_tensor = set(declared)
    for member in claims.container.members:
        if HEADER_KEY not in member.metadata:
            continue
        with claims.attempt():
            header = parse_json(member.metadata[HEADER_KEY], HEADER_KEY, member.file.path)
            if not isinstance(header.get("layers"), dict):
                raise claims.error(HEADER_KEY, "the header's declarations have no 'layers'.")
            version = header.get("format_version", 1)
            if not str(version).startswith("1"):
                cause = f"its declarations are of version {brief(version)}, not 1."
                raise claims.error(HEADER_KEY, cause, "Update weightpress.")
            for layer, declaration in header["layers"].items():
                stored = _stored_layer(claims, layer)
                declared[stored] = declaration
                if stored != layer and stored not in by_tensor:
                    claims.quirks["header_prefix"].append(f"{stored}.weight")
    return declared | _gguf_declarations(claims)


def _gguf_declarations(claims: TensorClaims) -> dict[str, Any]:
    """Collect the declarations of a Q8_CR file, which has them in its GGUF metadata."""
    declared = {}
    metadata = claims.container.members[0].metadata if claims.container.kind == "gguf" else {}
    for key, text in metadata.items():
        if key.startswith(_GGUF_PREFIX):
            with claims.attempt():
                name = key.removeprefix(_GGUF_PREFIX)
                options = parse_json(text, "the declaration", claims.container.path, name)
                # Early files set convrot but hold unrotated weights. They lack weight_rotated.
                if not options.get("weight_rotated") and options.get("convrot"):
                    options["convrot"] = False
                declared[name.removesuffix(".weight")] = options
    return declared


def _stored_layer(claims: TensorClaims, layer: str) -> str:
    """Return a declared layer's name in the file. Headers often add or omit the tensors' prefix."""
    prefixes = ("", *PREFIXES, "model.")
    names = [prefix + layer for prefix in prefixes] + [layer.removeprefix(p) for p in prefixes]
    return next((name for name in names if f"{name}.weight" in claims.stored), layer)


class Comfy(Convention):
    name = "comfy"
    takes_banks = True
    takes_exact_inputs = True
    # For their size, these formats have the least error and run on the most GPUs.
    budget_formats = ("w3a8", "w4a4", "w4a8", "w5a8", "w6a8", "int8-convrot")

    def holds(self, format: Format) -> bool:
        return format.declaration is not None

    def entry(self, name: str, layer: Weight) -> Entry:
        stem = name.removesuffix(".weight")
        extras: dict[str, Tensor] = {stem + DECLARATION: _declaration(layer).tensor}
        if layer.inputs.scale:
            extras[f"{stem}.input_scale"] = scalar(layer.inputs.scale)
        names = {role: name if role == "weight" else f"{stem}.{role}" for role in layer.layout}
        return Entry(name, layer, names, extras)

    def metadata(self, groups: Sequence[Sequence[Entry]]) -> list[dict[str, str]]:
        layers = [[entry for entry in group if entry.weight.format.quantized] for group in groups]
        if not _can_declare_in_header(entry.name for group in layers for entry in group):
            return super().metadata(groups)
        return [{HEADER_KEY: _header_text(group)} if group else {} for group in layers]

    def oldest_comfyui(self, layers: Layers) -> str | None:
        return oldest_release(layers, _can_declare_in_header(layers))

    def needed_release(self, layers: Layers) -> Release | None:
        return needed_release(layers, _can_declare_in_header(layers))

    def notes(self, layers: Layers) -> list[Message]:
        since = self.needed_release(layers)
        notes = matmul_notes(layers)
        if since and since > NEWEST_TESTED:
            notes.append(Message(f"It needs {release_phrase(since)}."))
        return notes


def declares_for_diffusers(plan: Plan, convention: Convention) -> bool:
    """Whether this is a model of diffusers with quantized layers in ComfyUI's convention."""
    if not (isinstance(convention, Comfy) and "_class_name" in plan.container.config):
        return False
    return any(weight.format.quantized for weight in plan.weights.values())


def _can_declare_in_header(names: Iterable[str]) -> bool:
    """Whether the header can declare these layers, which it can only if they have no prefix.

    Stock loaders disagree on whether the names in the header include the prefix.
    """
    return not any(map(stripped_prefix, names))


def _header_text(entries: Sequence[Entry]) -> str:
    layers = {e.name.removesuffix(".weight"): _declaration(e.weight).options for e in entries}
    return json.dumps({"format_version": "1.0", "layers": layers})


class _Declaration(NamedTuple):
    options: dict[str, Any]
    tensor: Tensor
    """The options as JSON."""


def _declaration(layer: Weight) -> _Declaration:
    experts = layer.shape[0] if is_bank(layer.shape) else None
    return _shared_declaration(layer.format, experts, full_precision(layer))


@lru_cache(maxsize=256)
def _shared_declaration(format: Format, experts: int | None, is_exact: bool) -> _Declaration:
    options = dict(format.declaration or {})
    if experts is not None:
        options["num_experts"] = experts
    if is_exact:
        options[FULL_PRECISION] = True
    text = json.dumps(options).encode()
    return _Declaration(options, BytesTensor("U8", (len(text),), text))
