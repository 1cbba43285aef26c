"""Finding the quantized layers that a stock loader would misread."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.errors import Message, WeightpressError
from ..base.text import counted
from ..formats import FORMATS, is_gguf
from ..formats.base import Matmul
from ..formats.scaled import Scaled
from ..model.plan import Plan
from ..model.weights import Weight
from ..renaming.rename import to_comfy_names
from .hazards import HAZARDS, Hazard, misread_layers
from .layers import why_no_gpu_kernel
from .loader import Loader, StockLoader, has_unsupported_rotation
from .rule import why_kept
from .verdict import Verdict

_STRICT_KERNELS = (Matmul.INT8, Matmul.INT4, Matmul.GROUPED_INT8)
"""These kernels raise an error for an unsupported shape. The others decode the weight instead."""


class Fault(NamedTuple):
    """Layers that the loader would misread, and that cannot be repaired with the same values."""

    kind: str
    cause: str
    layers: Sequence[Weight]
    format: str | None
    """The format to quantize the model to instead, or None if it has to be dequantized."""

    def message(self, source: Path, convention: str = "comfy") -> Message:
        more = f" ({counted(len(self.layers), 'layer')})" if len(self.layers) > 1 else ""
        if self.format:
            remedy = "It cannot be mended unchanged: put it through {quantize}."
            command = requantize_command(source, convention, self.format)
        else:
            remedy = "Put it through {dequantize}."
            command = ("dequantize", str(source))
        first = self.layers[0]
        return Message(f"{self.cause}{more}.", remedy, first.path, first.name, command)


def faults_in(weights: Mapping[str, Weight], loader: Loader) -> list[Fault]:
    """The quantized layers that the loader would misread, grouped by cause."""
    layers = {name: weight for name, weight in weights.items() if weight.format.quantized}
    if not (layers and isinstance(loader, StockLoader)):
        return []
    cause, misread = _why_no_layer_is_scaled(weights, loader), _hazard(weights, loader)
    if misread and (not cause or misread[0].kind == "diffusers_names"):
        hazard, names = misread
        renamed = to_comfy_names(weights)
        format = nearest_format(renamed.weights) if renamed else None
        affected = [weights[name] for name in names]
        return [Fault(hazard.kind, f"this model {hazard.cause}", affected, format)]
    if cause:
        return [Fault("loader_ignores_scales", f"this model {cause}", list(layers.values()), None)]
    faulty = defaultdict(list)
    for name, layer in layers.items():
        if fault := _layer_fault(name, layer, loader):
            faulty[fault].append(layer)
    return [
        Fault(kind, cause, affected, nearest_format(weights))
        for (kind, cause), affected in faulty.items()
    ]


def refuse_misread_model(plan: Plan, loader: Loader) -> None:
    """Raise an error if the loader drops the scales of this kind of model."""
    loader.check_model(plan)
    if not isinstance(loader, StockLoader):
        return
    cause, tensor = _why_no_layer_is_scaled(plan.weights, loader), None
    if misread := _hazard(plan.weights, loader):
        cause, tensor = misread[0].cause, misread[1][0]
    if cause:
        raise WeightpressError(
            f"this model {cause}, so the result would load as noise.",
            "Use it unquantized or in ComfyUI's own layout; for another reader, set {target_any}.",
            plan.container.path,
            tensor,
        )


def wrong_because(reason: Message, loader: Loader) -> Verdict:
    """The verdict on a file with a fault that is known without loading it."""
    if isinstance(loader, StockLoader) and (identity := loader.identity()):
        return Verdict.of("wrong", identity, reason)
    return Verdict("wrong", reason, checked_by="table")


def _hazard(weights: Mapping[str, Weight], loader: Loader) -> tuple[Hazard, list[str]] | None:
    """A hazard is told from names alone, so what was seen in a real loader overrules it."""
    misread = misread_layers(weights)
    return misread if misread and not all(map(loader.is_known_to_scale, misread[1])) else None


def _why_no_layer_is_scaled(weights: Mapping[str, Weight], loader: StockLoader) -> str | None:
    if loader.survey is None or loader.survey.roles:
        return None
    hazard = next((hazard for hazard in HAZARDS if hazard.applies(weights)), None)
    if hazard and hazard.kind == "diffusers_names":
        return hazard.cause
    identity = loader.survey.identity
    cause = f"is {identity.model}, and ComfyUI's {identity.title} ignores its scales"
    return f"{cause} as the second file" if identity.node == "DualCLIPLoader" else cause


def _layer_fault(name: str, layer: Weight, loader: StockLoader) -> tuple[str, str] | None:
    """The kind and the cause of the fault, if ComfyUI would misread this quantized layer."""
    format, role = layer.format, loader.role(name)
    if role == "other":
        return "ignored_scale", "ComfyUI ignores the scale of what is not a model's linear layer"
    if loader.why_unscaled(name, named=True):
        return "ignored_scale", "ComfyUI ignores the scale of this layer of the model"
    if role == "table" and not isinstance(format, Scaled):
        return "ignored_scale", "ComfyUI loads embeddings only in FP8 or INT8"
    if role == "table" or not (format.declaration and format.support):
        return None
    if format.packed and loader.detects_by_width(name):
        return "packed_probe", "ComfyUI would build the wrong model from its packed width"
    obstacle = why_no_gpu_kernel(layer, format)
    if (
        obstacle
        and format.support.matmul in _STRICT_KERNELS
        and not has_unsupported_rotation(layer)
    ):
        return "gpu_shape", f"ComfyUI's GPU kernel for {format.name} {obstacle}"
    return None


def nearest_format(weights: Mapping[str, Weight]) -> str | None:
    """The format to suggest for quantizing a model again: the one that holds most of its bytes.

    Any format that ComfyUI lacks counts as FP8. Returns None if the rule for any model
    would quantize no layer.
    """
    sizes = Counter[str]()
    by_names = Loader(weights=weights)
    for name, weight in weights.items():
        if not why_kept(name, by_names):
            is_stock = weight.format.id in FORMATS and not is_gguf(weight.format.id)
            format = weight.format.id if is_stock else "fp8"
            sizes[format] += weight.nbytes if weight.format.quantized else 0
    return sizes.most_common(1)[0][0] if sizes else None


def requantize_command(source: Path, convention: str, format: str) -> tuple[str, ...]:
    if convention not in ("comfy", "gguf"):
        return "quantize", str(source), "--convention", convention
    if format != "fp8":
        return "quantize", str(source), "--format", format
    return "quantize", str(source)
