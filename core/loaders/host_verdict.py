"""What the user's own ComfyUI finds wrong with a model, and its verdict on a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from ..architectures.layers import in_block, other_part
from ..architectures.prefixes import model_prefix
from ..base.errors import Finding, Message
from ..base.text import counted, some
from ..formats.base import is_bank
from ..probe.messages import Header, Outcome
from ..weights.weights import Weight
from .host import HostCheck, HostModel
from .known_models import OPTIONAL
from .releases import has_row_scales, missing_formats
from .verdict import Verdict

_MOST_UNUSED = 0.02
"""If more of a diffusion model's values are unused, the host has taken it for another model."""
_NEWER = "It may be for a newer ComfyUI, or for another pack's loader."


def host_verdict(
    check: HostCheck,
    layers: Mapping[str, Weight],
    header: Callable[[], Header] | None,
    is_legacy: bool,
    hint: str,
) -> Verdict:
    """``layers`` are the quantized weights. ``hint`` says why the model may not be recognised."""
    abilities = check.host.abilities
    if (model := check.model) is None:
        cause = f"Your ComfyUI {abilities['release']} cannot open this model. {hint}".strip()
        reason = Message(cause, "" if hint else _NEWER)
        return Verdict("unverified", reason, None, "host", abilities["release"], [reason])
    findings = findings_of(model)
    objections = [finding.message for finding in findings if finding.blocks_loading]
    if not is_legacy:
        objections += missing_formats({w.format for w in layers.values()}, abilities["formats"])
    banks = [n for n, w in layers.items() if is_bank(w.shape) and has_row_scales(w.format)]
    if banks and not abilities["row_scaled_banks"]:
        cause = "this ComfyUI loads a bank of experts correctly only in fp8 or nvfp4."
        objections.append(Message(cause, "Update it, or choose one of those.", tensor=banks[0]))
    if objections:
        return replace(Verdict.of("wrong", model.identity, objections[0]), notes=objections)
    if layers:
        assert header
        if fault := _difference(model, model.load(header()), layers):
            return replace(Verdict.of("wrong", model.identity, fault), refuses=True)
    doubts = [*filter(None, [_unused_blocks(model)]), *(finding.message for finding in findings)]
    if doubts:
        return replace(Verdict.of("unverified", model.identity, doubts[0]), notes=doubts)
    return Verdict.of("loads", model.identity)


def findings_of(model: HostModel) -> list[Finding]:
    """What is wrong with the model itself, whatever its format."""
    findings = []
    outcome, name = model.outcome, model.identity.model
    remedy = "The file is damaged, or is a variant that this ComfyUI does not know."
    for tensor, (actual, expected) in outcome["misshapen"].items():
        cause = f"its shape is {actual}, but ComfyUI's {name} needs {expected}."
        findings.append(Finding("wrong_shape", Message(cause, remedy, tensor=tensor)))
    tensors = model.header["tensors"]
    for tensor, shape in outcome["missing"].items():
        if other_part(tensor) or OPTIONAL.search(tensor) or _is_among(tensor, outcome["misshapen"]):
            continue
        # Some models have a vector outside the blocks that they never use, and we cannot tell.
        uncertain = len(shape) < 2 and not in_block(tensor)
        cause = f"ComfyUI's {name} {'expects' if uncertain else 'needs'} it, but the file lacks it."
        if twins := [other for other in outcome["unused"] if list(tensors[other][1]) == shape]:
            cause += f" The file has an unused tensor of that shape: {some(twins, 1)}."
        advice = "The model is right only if it never uses that tensor." if uncertain else remedy
        findings.append(
            Finding("missing_tensor", Message(cause, advice, tensor=tensor), not uncertain)
        )
    if outcome["error"] and not outcome["misshapen"]:
        cause = f"{model.identity.title} fails on it: {as_sentence(outcome['error'])}"
        findings.append(Finding("loader_error", Message(cause, remedy)))
    return findings


def _is_among(tensor: str, others: Mapping[str, object]) -> bool:
    """The loader names a parameter with more or less of its prefix in different places."""
    return any(tensor.endswith(other) or other.endswith(tensor) for other in others)


def _difference(model: HostModel, outcome: Outcome, layers: Mapping[str, Weight]) -> Message | None:
    """How the loader's outcome for the quantized file is worse than for the unquantized one."""
    before, title = model.outcome, model.identity.title
    if outcome["error"]:
        return Message(f"{title} fails on the quantized file: {as_sentence(outcome['error'])}")
    if (outcome["model"], outcome["config"]) != (before["model"], before["config"]):
        return Message(f"{title} takes the quantized file for another model than its source.")
    unused, was_unused = set(outcome["unused"]), set(before["unused"])
    for name, layer in layers.items():
        if name in was_unused:
            continue
        stem = name.removesuffix("weight")
        if name not in outcome["scaled"] or any(stem + role in unused for role in layer.layout):
            return Message(f"{title} ignores its scale.", tensor=name)
        if tuple(expected := outcome["scaled"][name]) != layer.shape:
            return Message(f"{title} takes it for a layer of shape {expected}.", tensor=name)
    if lost := sorted(outcome["missing"].keys() - before["missing"].keys()):
        return Message(f"{title} no longer finds it in the quantized file.", tensor=lost[0])
    return None


def _unused_blocks(model: HostModel) -> Message | None:
    if model.identity.node not in ("UNETLoader", "CheckpointLoaderSimple"):
        return None
    prefix = model_prefix(model.header["tensors"])
    unused = [
        name
        for name in model.outcome["unused"]
        if name.startswith(prefix) and in_block(name) and not other_part(name)
    ]
    if model.share_of(unused) <= _MOST_UNUSED:
        return None
    cause = (
        f"Your ComfyUI takes it for {model.identity.model}, but has no use for "
        f"{counted(len(unused), 'tensor')}, such as {unused[0]}."
    )
    return Message(cause, _NEWER)


def as_sentence(error: object) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") + "."
