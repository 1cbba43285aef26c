"""Finding the quantized layers that a stock loader would misread."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..architectures.layers import why_no_gpu_kernel
from ..base.errors import Finding, Message, WeightpressError
from ..base.text import counted
from ..formats import FORMATS, is_gguf
from ..formats.base import Matmul
from ..formats.scaled import Scaled
from ..renaming.rename import to_comfy_names
from ..weights.plan import Plan
from ..weights.weights import Weight
from .gguf import why_not_this_model
from .hazards import HAZARDS, Hazard, misread_layers
from .profile import LoaderProfile, for_any, has_unsupported_rotation
from .rule import why_kept
from .verdict import Verdict

_STRICT_KERNELS = (Matmul.INT8, Matmul.INT4, Matmul.GROUPED_INT8)
"""These kernels raise an error for an unsupported shape. The others decode the weight instead."""


def findings_in(
    weights: Mapping[str, Weight], profile: LoaderProfile, source: Path, convention: str = "comfy"
) -> list[Finding]:
    """The quantized layers that a stock loader would misread, grouped by cause.

    None of them can be mended with the same values, so each finding says how to quantize again.
    """
    layers = {name: weight for name, weight in weights.items() if weight.format.quantized}
    if not layers or profile.loader != "stock":
        return []
    finding = partial(finding_about, source=source, convention=convention)
    cause, misread = _why_no_layer_is_scaled(weights, profile), _hazard(weights, profile)
    if misread and (not cause or misread[0].kind == "diffusers_names"):
        hazard, names = misread
        renamed = to_comfy_names(weights)
        format = nearest_format(renamed.weights) if renamed else None
        affected = [weights[name] for name in names]
        return [finding(hazard.kind, f"this model {hazard.cause}", affected, format)]
    if cause:
        return [finding("loader_ignores_scales", f"this model {cause}", [*layers.values()], None)]
    faulty = defaultdict(list)
    for name, layer in layers.items():
        if fault := _layer_fault(name, layer, profile):
            faulty[fault].append(layer)
    return [
        finding(kind, cause, affected, nearest_format(weights))
        for (kind, cause), affected in faulty.items()
    ]


def finding_about(
    kind: str,
    cause: str,
    layers: Sequence[Weight],
    format: str | None,
    source: Path,
    convention: str = "comfy",
) -> Finding:
    """``format`` is the one to quantize the model to instead, or None if it has to be decoded."""
    more = f" ({counted(len(layers), 'layer')})" if len(layers) > 1 else ""
    if format:
        remedy = "It cannot be mended unchanged: put it through {quantize}."
        command = requantize_command(source, convention, format)
    else:
        remedy = "Put it through {dequantize}."
        command = ("dequantize", str(source))
    first = layers[0]
    return Finding(kind, Message(f"{cause}{more}.", remedy, first.path, first.name, command))


def refuse_misread_model(plan: Plan, profile: LoaderProfile) -> None:
    """Raise an error if the loader cannot take this kind of model quantized at all."""
    if profile.loader == "gguf" and (reason := why_not_this_model(profile)):
        raise WeightpressError.of(replace(reason, file=plan.container.path))
    if profile.loader != "stock":
        return
    cause, tensor = _why_no_layer_is_scaled(plan.weights, profile), None
    if misread := _hazard(plan.weights, profile):
        cause, tensor = misread[0].cause, misread[1][0]
    if cause:
        raise WeightpressError(
            f"this model {cause}, so the result would load as noise.",
            "Use it unquantized or in ComfyUI's own layout; for another reader, set {target_any}.",
            plan.container.path,
            tensor,
        )


def wrong_because(reason: Message, profile: LoaderProfile) -> Verdict:
    """The verdict on a file with a fault that is known without loading it."""
    if profile.loader == "stock" and profile.identity:
        return Verdict.of("wrong", profile.identity, reason)
    return Verdict("wrong", reason, checked_by="table")


def _hazard(
    weights: Mapping[str, Weight], profile: LoaderProfile
) -> tuple[Hazard, list[str]] | None:
    """A hazard is told from names alone, so what was seen in a real loader overrules it."""
    misread = misread_layers(weights)
    return misread if misread and not all(map(profile.is_known_to_scale, misread[1])) else None


def _why_no_layer_is_scaled(weights: Mapping[str, Weight], profile: LoaderProfile) -> str | None:
    if profile.survey is None or profile.survey.roles:
        return None
    hazard = next((hazard for hazard in HAZARDS if hazard.applies(weights)), None)
    if hazard and hazard.kind == "diffusers_names":
        return hazard.cause
    identity = profile.survey.identity
    cause = f"is {identity.model}, and ComfyUI's {identity.title} ignores its scales"
    return f"{cause} as the second file" if identity.node == "DualCLIPLoader" else cause


def _layer_fault(name: str, layer: Weight, profile: LoaderProfile) -> tuple[str, str] | None:
    """The kind and the cause of the fault, if ComfyUI would misread this quantized layer."""
    format, role = layer.format, profile.roles[name]
    if role == "other":
        return "ignored_scale", "ComfyUI ignores the scale of what is not a model's linear layer"
    if profile.why_unscaled(name, named=True):
        return "ignored_scale", "ComfyUI ignores the scale of this layer of the model"
    if role == "table" and not isinstance(format, Scaled):
        return "ignored_scale", "ComfyUI loads embeddings only in FP8 or INT8"
    if role == "table" or not (format.declaration and format.support):
        return None
    if format.packed and profile.detects_by_width(name):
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
    by_names = for_any(weights)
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
