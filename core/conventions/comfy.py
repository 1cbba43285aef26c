"""ComfyUI's convention: each layer is declared, in JSON, by a tensor or in the header."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ..architectures import LOADER_PREFIXES
from ..documents import parse_json
from ..formats import FORMATS
from ..formats.base import Format
from ..formats.nvfp4 import GROUP, Nvfp4
from ..formats.scaled import Scaled
from ..messages import Message, WeightpressError, brief, counted
from ..tensors import BytesTensor, Tensor, as_float32, scalar
from ..weights import Inputs, Weight
from .evidence import Evidence, describe
from .scales import claim_scaled
from .writer import Entry, Writer, full_precision, would_clip

HEADER_KEY = "_quantization_metadata"
DECLARATION = ".comfy_quant"
FULL_PRECISION = "full_precision_matrix_mult"
DECLARED: dict[str, Format] = {
    "float8_e4m3fn": FORMATS["fp8"],
    "float8_e5m2": FORMATS["fp8-e5m2"],
    "nvfp4": FORMATS["nvfp4"],
}
_LARGEST_DECLARATION = 1 << 16


def read(found: Evidence) -> None:
    for layer, declaration in _declarations(found).items():
        with found.attempt():
            _read_layer(found, layer, declaration)


def _declarations(found: Evidence) -> dict[str, Any]:
    declared: dict[str, Any] = {}
    for layer, name in found.ending(DECLARATION):
        with found.attempt():
            tensor = found.tensors.pop(name)
            if tensor.nbytes > _LARGEST_DECLARATION:
                raise found.error(name, f"it is {describe(tensor)}, too large for a declaration.")
            text = tensor.whole(found.reader)
            declared[layer] = parse_json(text, "the declaration", tensor.path, name)
    for member in found.container.members:
        if HEADER_KEY not in member.metadata:
            continue
        with found.attempt():
            header = parse_json(member.metadata[HEADER_KEY], HEADER_KEY, member.file.path)
            if not isinstance(header.get("layers"), dict):
                raise found.error(HEADER_KEY, "the header's declarations have no 'layers'.")
            for layer, declaration in header["layers"].items():
                declared[_stored_layer(found, layer)] = declaration
    return declared


def _stored_layer(found: Evidence, layer: str) -> str:
    """Headers often name layers without the prefix that the tensors have."""
    names = (prefix + layer for prefix in ("", *LOADER_PREFIXES, "diffusion_model.", "model."))
    return next((name for name in names if f"{name}.weight" in found.stored), layer)


def _read_layer(found: Evidence, layer: str, declaration: Any) -> None:
    name = f"{layer}.weight"
    options = declaration if isinstance(declaration, dict) else {"format": declaration}
    label = options.get("format")
    format = DECLARED.get(label) if isinstance(label, str) else None
    if format is None:
        cause = f"it is declared as {brief(label)}, a format that weightpress does not read."
        raise found.error(name, cause, "Convert from the original model.")
    if name not in found.tensors:
        raise found.error(name, f"it is declared as {label}, but the checkpoint lacks it.")
    native = False if options.get(FULL_PRECISION) else None
    inputs = Inputs(found.take_input_scale(f"{layer}.input_scale"), native)
    if not isinstance(format, Scaled):
        _read_nvfp4(found, layer, inputs)
        return
    if found.tensors[name].dtype != format.dtype:
        raise found.error(name, f"it is declared as {label}, but is {found.tensors[name].dtype}.")
    if f"{name}_scale" in found.tensors:
        claim_scaled(found, name, f"{name}_scale", inputs)
    else:
        found.lacks_scale(name, f"it is declared as {label}, but {name}_scale is missing.")


def _read_nvfp4(found: Evidence, layer: str, inputs: Inputs) -> None:
    name = f"{layer}.weight"
    weight = found.take(name, name)
    if weight.dtype != "U8" or len(weight.shape) != 2 or 2 * weight.shape[1] % GROUP:
        raise found.error(name, f"it is declared as nvfp4, but is {describe(weight)}.")
    tensors = {
        "weight": weight,
        "weight_scale": found.take(f"{name}_scale", name),
        "weight_scale_2": as_float32(found.take(f"{name}_scale_2", name)),
    }
    found.claim(name, (weight.shape[0], 2 * weight.shape[1]), Nvfp4(), tensors, inputs)


class ComfyWriter(Writer):
    def entry(self, name: str, layer: Weight) -> Entry:
        stem = name.removesuffix(".weight")
        text = json.dumps(self._declarations[name]).encode()
        extras: dict[str, Tensor] = {stem + DECLARATION: BytesTensor("U8", (len(text),), text)}
        if layer.inputs.scale:
            extras[f"{stem}.input_scale"] = scalar(layer.inputs.scale)
        return Entry(layer, {role: f"{stem}.{role}" for role in layer.layout}, extras)

    def metadata(self, entries: Sequence[Entry]) -> dict[str, str]:
        # One stock loader reads the header's names with the prefix and one without it.
        if any(name.startswith(LOADER_PREFIXES) for name in self.layers):
            return {}
        names = [entry.names["weight"] for entry in entries if entry.weight.format.quantized]
        layers = {name.removesuffix(".weight"): self._declarations[name] for name in names}
        header = json.dumps({"format_version": "1.0", "layers": layers})
        return {HEADER_KEY: header} if layers else {}

    def notes(self) -> list[Message]:
        return matmul_notes(self.layers)

    @cached_property
    def _declarations(self) -> dict[str, dict[str, Any]]:
        return {name: _declare(name, layer) for name, layer in self.layers.items()}


def _declare(name: str, layer: Weight) -> dict[str, Any]:
    label = next((label for label, known in DECLARED.items() if known == layer.format), None)
    if label is None or not name.endswith(".weight"):
        what = layer.format.name if label is None else "a scale on a bare parameter"
        raise WeightpressError(
            f"ComfyUI cannot load {what}, so it cannot be saved unchanged.",
            "Put it through {quantize} or {dequantize} first.",
            layer.path,
            name,
        )
    return {"format": label} | ({FULL_PRECISION: True} if full_precision(layer) else {})


def matmul_notes(layers: Mapping[str, Weight]) -> list[Message]:
    uncalibrated = [layer for layer in layers.values() if would_clip(layer)]
    safe = sum(map(full_precision, uncalibrated))
    notes = []
    if safe:
        cause = (
            f"With no input scale, {counted(safe, 'FP8 layer')} will multiply in full precision so "
            "that large inputs do not clip. This saves memory but not time."
        )
        remedy = "Input scales from {apply_amax}, or {fp8_matmul}, bring the speed."
        notes.append(Message(cause, remedy, advice=True))
    if fast := len(uncalibrated) - safe:
        cause = f"FP8 matmul is on for {counted(fast, 'layer')} with no input scale"
        remedy = "If results look wrong, leave {fp8_matmul} off."
        notes.append(Message(f"{cause}: inputs beyond the FP8 range will clip.", remedy))
    return notes
