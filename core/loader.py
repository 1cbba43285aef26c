"""What ComfyUI's stock loaders make of a layer, whatever the convention that it is stored in."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import architectures, diffusers
from .formats import FORMATS
from .formats.base import Matmul
from .formats.grouped import Grouped
from .formats.rotation import USUAL_ROTATION
from .formats.scaled import Scaled
from .hazards import misread_layers
from .messages import Message, counted
from .weights import Weight

_STRICT_KERNELS = (Matmul.INT8, Matmul.INT4, Matmul.GROUPED_INT8)
"""These raise an error for a shape that they do not take. The others decode the weight instead."""


class Fault(NamedTuple):
    """Layers that the loader would get wrong without a word, and that only new numbers mend."""

    kind: str
    cause: str
    layers: Sequence[Weight]
    format: str | None
    """What to quantize the model to instead; None where it has to be dequantized."""

    def message(self, source: Path, convention: str = "comfy") -> Message:
        more = f" ({counted(len(self.layers), 'layer')})" if len(self.layers) > 1 else ""
        if self.format:
            remedy = "It cannot be mended unchanged: put it through {quantize}."
            command = requantize_command(source, convention, self.format)
        else:
            remedy, command = "Put it through {dequantize}.", ("dequantize", str(source))
        first = self.layers[0]
        return Message(f"{self.cause}{more}.", remedy, first.path, first.name, command)


def requantize_command(source: Path, convention: str, format: str) -> tuple[str, ...]:
    if convention != "comfy":
        return "quantize", str(source), "--convention", convention
    return "quantize", str(source), *(("--format", format) if format != "fp8" else ())


def would_clip(layer: Weight) -> bool:
    """Whether the native matmul would clip this layer's inputs: NVFP4 measures its own."""
    return bool(layer.format.input_range) and not layer.format.packed and not layer.inputs.scale


def has_short_runs(layer: Weight) -> bool:
    return isinstance(layer.format, Grouped) and layer.format.rotation != USUAL_ROTATION


def full_precision(layer: Weight) -> bool:
    native = layer.inputs.native_matmul
    return would_clip(layer) if native is None else not native


def faults(weights: Mapping[str, Weight]) -> Iterator[Fault]:
    layers = {name: weight for name, weight in weights.items() if weight.format.quantized}
    if misread := misread_layers(weights):
        hazard, names = misread
        renamed = diffusers.to_comfy_names(weights)
        format = nearest_format(renamed.weights) if renamed else None
        yield Fault(hazard.kind, f"this model {hazard.cause}", [layers[n] for n in names], format)
        return
    found = defaultdict(list)
    for name, layer in layers.items():
        if fault := _fault(name, layer):
            found[fault].append(layer)
    for (kind, cause), faulty in found.items():
        yield Fault(kind, cause, faulty, nearest_format(weights))


def nearest_format(weights: Mapping[str, Weight]) -> str | None:
    """The format to quantize a quantized model to; None if no layer would take one."""
    sizes = Counter[str]()
    for name, weight in weights.items():
        if not architectures.why_kept(name, weight):
            own = weight.format.name.split()[0]
            sizes[own if own in FORMATS else "fp8"] += weight.nbytes * weight.format.quantized
    return sizes.most_common(1)[0][0] if sizes else None


def _fault(name: str, layer: Weight) -> tuple[str, str] | None:
    expert_bank = len(layer.shape) == 3 and name.endswith(".weight") and ".experts." in name
    if not expert_bank and architectures.ignores_scale(name, layer):
        return "ignored_scale", "ComfyUI ignores the scale of what is not a model's linear layer"
    if architectures.is_table(name) and not isinstance(layer.format, Scaled):
        return "ignored_scale", "ComfyUI loads embeddings only in FP8 or INT8"
    if layer.format.packed and layer.format.declaration and architectures.detector_reads(name):
        return "packed_probe", "ComfyUI would build the wrong model from its packed width"
    strict = layer.format.support and layer.format.support.matmul in _STRICT_KERNELS
    obstacle = architectures.why_no_gpu_kernel(name, layer.matrix, layer.format)
    if strict and obstacle and layer.format.declaration and not has_short_runs(layer):
        return "gpu_shape", f"ComfyUI's GPU kernel for {layer.format.name} {obstacle}"
    return None
