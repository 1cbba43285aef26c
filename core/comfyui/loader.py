"""The limits of the program that will load the output: what it accepts and what it misreads."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..base.errors import Message, WeightpressError
from ..base.text import counted
from ..formats import FORMATS
from ..formats.base import Format, Matmul
from ..formats.rotation import USUAL_ROTATION
from ..formats.scaled import PER_ROW, Scaled
from ..formats.w4a8 import Grouped
from ..formats.widening import ExpandedCodes
from ..model.plan import Plan
from ..model.weights import Stored, Weight
from .diffusers_names import to_comfy_names
from .hazards import misread_layers
from .layers import (
    detector_reads,
    ignores_scale,
    is_table,
    why_kept,
    why_no_gpu_kernel,
    why_unloadable,
)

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


@dataclass(frozen=True)
class Loader:
    """A loader that accepts everything. It stands for any program other than ComfyUI."""

    def renamed(self, plan: Plan) -> Plan:
        """The plan with its tensors renamed, if the loader needs that to find their scales."""
        return plan

    def why_unscaled(self, name: str, weight: Weight, named: bool = False) -> str | None:
        """Why the loader would ignore a scale on this tensor, or None if it would apply it.

        ``named`` means that the user gave the tensor's whole name. A reason is then returned only
        if the loader is certain to ignore the scale.
        """
        return None

    def why_not_in(self, format: Format, name: str, weight: Weight) -> str | None:
        """Why the loader rejects this layer in this format. A wider format may still work."""
        return None

    def carried(self, weight: Weight) -> Weight:
        """The weight in a form that the loader can run, if such a form has the same values."""
        return weight

    def check_model(self, plan: Plan) -> None:
        """Raise an error if the loader drops the scales of this kind of model."""

    def faults(self, weights: Mapping[str, Weight]) -> list[Fault]:
        """The quantized layers that the loader would misread, grouped by cause."""
        return []


@dataclass(frozen=True)
class StockLoader(Loader):
    """ComfyUI's built-in loaders, as the tables in this package describe them."""

    scales_tables: bool = True
    """Whether it applies the scale of an embedding table. False for the legacy convention."""

    def renamed(self, plan: Plan) -> Plan:
        if (renamed := to_comfy_names(plan.weights)) is None:
            return plan
        cause = "The layers had diffusers names. They now have ComfyUI's, with q, k and v fused."
        note = Message(cause, "For another reader, set {target_any}.", advice=True)
        return replace(plan, weights=renamed.weights, old_names=renamed.sources).with_notes([note])

    def why_unscaled(self, name: str, weight: Weight, named: bool = False) -> str | None:
        if not named:
            return why_unloadable(name, weight)
        return "ComfyUI would ignore its scale" if ignores_scale(name, weight) else None

    def why_not_in(self, format: Format, name: str, weight: Weight) -> str | None:
        if obstacle := why_no_gpu_kernel(name, weight.matrix, format):
            return f"{format.id} {obstacle}"
        if format.packed and detector_reads(name):
            return f"ComfyUI detects the model by its width, which {format.id} would change"
        if is_table(name) and not self.scales_tables:
            return "old releases ignore an embedding's scale"
        if is_table(name) and not isinstance(format, Scaled):
            return f"ComfyUI loads no embedding in {format.id}"
        return None

    def carried(self, weight: Weight) -> Weight:
        """Expand a W4A8 or W6A8 layer that the CUDA kernels reject to INT8 with the same values."""
        if not (has_short_runs(weight) and isinstance(weight, Stored)):
            return weight
        assert isinstance(weight.format, Grouped)
        tensors = {
            "weight": ExpandedCodes("I8", weight.shape, weight.format, weight.tensors),
            "weight_scale": weight.tensors["weight_s_channel"],
        }
        return replace(
            weight, format=Scaled("I8", PER_ROW, weight.format.rotation), tensors=tensors
        )

    def check_model(self, plan: Plan) -> None:
        if misread := misread_layers(plan.weights):
            hazard, names = misread
            cause = f"this model {hazard.cause}, so the result would load as noise."
            remedy = (
                "Use it unquantized or in ComfyUI's own layout; for another reader, set "
                "{target_any}."
            )
            raise WeightpressError(cause, remedy, plan.container.path, names[0])

    def faults(self, weights: Mapping[str, Weight]) -> list[Fault]:
        if misread := misread_layers(weights):
            hazard, names = misread
            renamed = to_comfy_names(weights)
            format = nearest_format(renamed.weights) if renamed else None
            layers = [weights[name] for name in names]
            return [Fault(hazard.kind, f"this model {hazard.cause}", layers, format)]
        faulty = defaultdict(list)
        for name, weight in weights.items():
            if weight.format.quantized and (fault := _layer_fault(name, weight)):
                faulty[fault].append(weight)
        return [
            Fault(kind, cause, layers, nearest_format(weights))
            for (kind, cause), layers in faulty.items()
        ]


def _layer_fault(name: str, layer: Weight) -> tuple[str, str] | None:
    """The kind and the cause of the fault, if ComfyUI would misread this quantized layer."""
    format = layer.format
    expert_bank = len(layer.shape) == 3 and name.endswith(".weight") and ".experts." in name
    if not expert_bank and ignores_scale(name, layer):
        return "ignored_scale", "ComfyUI ignores the scale of what is not a model's linear layer"
    if is_table(name) and not isinstance(format, Scaled):
        return "ignored_scale", "ComfyUI loads embeddings only in FP8 or INT8"
    if not (format.declaration and format.support):
        return None
    if format.packed and detector_reads(name):
        return "packed_probe", "ComfyUI would build the wrong model from its packed width"
    obstacle = why_no_gpu_kernel(name, layer.matrix, format)
    if obstacle and format.support.matmul in _STRICT_KERNELS and not has_short_runs(layer):
        return "gpu_shape", f"ComfyUI's GPU kernel for {format.name} {obstacle}"
    return None


def has_short_runs(layer: Weight) -> bool:
    """Whether this is a W4A8 or W6A8 layer with a rotation size that the CUDA kernels reject."""
    return isinstance(layer.format, Grouped) and layer.format.rotation != USUAL_ROTATION


def nearest_format(weights: Mapping[str, Weight]) -> str | None:
    """The format to suggest for quantizing a model again: the one that holds most of its bytes.

    A format that weightpress cannot write counts as FP8. Returns None if the rule for any model
    would quantize no layer.
    """
    sizes = Counter[str]()
    for name, weight in weights.items():
        if not why_kept(name, weight):
            format = weight.format.id if weight.format.id in FORMATS else "fp8"
            sizes[format] += weight.nbytes if weight.format.quantized else 0
    return sizes.most_common(1)[0][0] if sizes else None


def requantize_command(source: Path, convention: str, format: str) -> tuple[str, ...]:
    if convention != "comfy":
        return "quantize", str(source), "--convention", convention
    if format != "fp8":
        return "quantize", str(source), "--format", format
    return "quantize", str(source)
