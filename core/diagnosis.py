"""Finding what stock ComfyUI would misread in a file, and the command that repairs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .architectures.families import family_of
from .base.errors import Finding, Message
from .base.text import counted
from .containers.gguf import is_mmproj
from .conventions import read_layers
from .conventions.claims import TensorClaims
from .conventions.comfy import HEADER_KEY
from .hardware.matmul import would_clip
from .loaders.checks import finding_about, findings_in, nearest_format, wrong_because
from .loaders.comfyui import ComfyUI
from .loaders.gguf import gguf_verdict
from .loaders.host import header_of
from .loaders.profile import LoaderProfile, for_gguf, has_unsupported_rotation
from .loaders.releases import Release, needed_for_legacy, needed_release
from .loaders.stock import stock_verdict
from .loaders.verdict import Verdict
from .lora.keys import is_lora
from .probe.messages import Header
from .renaming.schemes import LOADED_AS_THEY_ARE, scheme_of
from .weights.plan import Plan

_QUIRKS = {
    "undeclared": "it has a scale but no declaration that ComfyUI reads, so it loads unscaled",
    "input_clips": "it has no input scale, so FP8 matmul clips its inputs at the largest code",
    "zero_scale": "it has a scale of 0, which gives NaN",
    "header_prefix": "the header declares it under another prefix, so a loader gives garbage",
    "legacy_not_e4m3": "ComfyUI takes every layer of a legacy file for E4M3, which destroys it",
    "scaled_16_bit": "it is not quantized but has a scale, so ComfyUI casts it to FP8",
    "foreign_declaration": "it is declared or laid out in a way that no ComfyUI loads",
    "short_rotation": "it is not rotated in runs of 256 columns, so ComfyUI's CUDA kernels crash",
}


@dataclass(frozen=True)
class Diagnosis:
    """All that a file's header shows to be wrong. Inspecting and converting both go by it."""

    findings: Sequence[Finding]
    verdict: Verdict
    notes: Sequence[Message]
    is_in_doubt: bool
    """Whether the verdict has a definite doubt, such as a tensor that the model usually has."""

    @property
    def is_clean(self) -> bool:
        """Whether nothing contradicts saying that the file is in order."""
        has_warnings = not all(note.is_note for note in self.notes)
        return not (self.findings or has_warnings or self.is_in_doubt)

    @property
    def mendable(self) -> list[str]:
        """The causes of the problems that converting mends."""
        messages = (finding.message for finding in self.findings)
        return [message.cause for message in messages if message.command[:1] == ("convert",)]

    @property
    def lost_data(self) -> Message | None:
        """A problem that no loader notices and no conversion mends."""
        return next((p.message for p in self.findings if p.kind == "zero_filled"), None)


def diagnose_opened(plan: Plan, comfyui: ComfyUI) -> Diagnosis:
    return diagnose(read_layers(plan.container), plan, comfyui.profile(plan))


def diagnose(claims: TensorClaims, plan: Plan, profile: LoaderProfile) -> Diagnosis:
    """The problems of a file, each with its repair if there is one, and the verdict on it."""
    findings, verdict = _findings_and_verdict(claims, plan, profile)
    shown = {finding.message for finding in findings} | {verdict.reason}
    notes = [*claims.notes, *(note for note in verdict.notes if note not in shown)]
    lacks_tensors = bool(profile.survey and profile.survey.lacking) and verdict.verdict != "loads"
    is_in_doubt = lacks_tensors or verdict.reason in verdict.notes
    return Diagnosis(findings, verdict, notes, is_in_doubt)


def _findings_and_verdict(
    claims: TensorClaims, plan: Plan, profile: LoaderProfile
) -> tuple[list[Finding], Verdict]:
    if _is_for_gguf_loader(claims, plan):
        return _diagnose_gguf(claims, plan, profile)
    if claims.container.kind == "gguf" and is_mmproj(plan.metadata) and not claims.problems:
        cause = "It is a vision tower, which is loaded only together with its text encoder."
        return claims.container.findings, Verdict("unverified", Message(cause))
    findings = _findings_of_the_file(claims, plan, profile)
    if is_lora(plan.weights):
        cause = "It is a LoRA, not a model. Whether it fits a model is not checked."
        return findings, Verdict("unverified", Message(cause))
    if not any(finding.kind == "diffusers_names" for finding in findings):
        findings += _library_names(plan, profile)
    if not (claims.problems or claims.unknown_method):
        findings += profile.findings
    # The verdict is about the header. A loader cannot tell that some of the weights are zeros.
    if fatal := [p.message for p in findings if p.blocks_loading and p.kind != "zero_filled"]:
        reason = Message(fatal[0].cause, tensor=fatal[0].tensor)
        return findings, wrong_because(reason, profile)

    def header() -> Header:
        (file,) = claims.container.members
        described = ((name, tensor.dtype, tensor.shape) for name, tensor in file.tensors.items())
        return header_of(described, file.tensors, file.metadata)

    verdict = stock_verdict(profile, plan.weights, _needed_release(claims, plan), header)
    if verdict.verdict == "wrong" and verdict.reason:
        findings.append(Finding("loader_error", verdict.reason))
    return findings, verdict


def _library_names(plan: Plan, profile: LoaderProfile) -> list[Finding]:
    """The problem of a model that ComfyUI does not recognise under its library's names."""
    scheme = scheme_of(plan.weights)
    if scheme is None or scheme.name in LOADED_AS_THEY_ARE or profile.identity:
        return []
    cause = f"it is {scheme.name} with the names of diffusers, which ComfyUI does not recognise."
    command = "convert", str(plan.container.path)
    message = Message(cause, "Put it through {convert}.", plan.container.path, command=command)
    return [Finding("diffusers_names", message)]


def _is_for_gguf_loader(claims: TensorClaims, plan: Plan) -> bool:
    """Whether it is a readable GGUF file of a known family of models, in GGML's types."""
    family = family_of(plan.weights)
    if claims.container.kind != "gguf" or claims.problems or claims.unscaled or not family:
        return False
    return set(claims.conventions.values()) <= {"gguf"}


def _diagnose_gguf(
    claims: TensorClaims, plan: Plan, stock: LoaderProfile
) -> tuple[list[Finding], Verdict]:
    source = claims.container.path
    verdict = gguf_verdict(for_gguf(stock), plan.weights, plan.metadata)
    mended = source.with_name(f"{source.stem}_converted.gguf")
    repair = "convert", str(source), "-o", str(mended)
    findings = []
    for kind, message, _ in claims.container.findings:
        command = () if kind == "zero_filled" else repair
        findings.append(Finding(kind, replace(message, command=command)))
        if command and verdict.verdict == "loads":
            verdict = replace(verdict, verdict="unverified", reason=replace(message, file=None))
    findings += stock.findings
    if verdict.verdict == "wrong" and verdict.reason and not stock.findings:
        message = replace(verdict.reason, command=repair if verdict.reason.tensor else ())
        findings.append(Finding("loader_error", message))
    remedy = "For those, put it through {quantize} or {dequantize}."
    note = Message("ComfyUI's stock loaders cannot open GGUF.", remedy, is_note=True)
    return findings, replace(verdict, notes=[*verdict.notes, note])


def _needed_release(claims: TensorClaims, plan: Plan) -> Release | None:
    if "comfy" in claims.conventions.values():
        return needed_release(claims.layers, HEADER_KEY in plan.metadata)
    return needed_for_legacy(claims.layers)


def _findings_of_the_file(
    claims: TensorClaims, plan: Plan, profile: LoaderProfile
) -> list[Finding]:
    container = claims.container
    of_container = container.findings
    findings = list(_unreadable(claims))
    if findings:
        return [*of_container, *findings]  # No conversion can repair these.
    source = container.path
    weights = plan.weights
    findings = findings_in(weights, profile, source)
    if foreign := [layer for layer in claims.layers.values() if not layer.format.declaration]:
        cause = f"ComfyUI's stock loaders have no {foreign[0].format.name}"
        findings.append(
            finding_about("foreign_format", cause, foreign, nearest_format(weights), source)
        )
    # All problems share one repair: the first fault's command, or with no fault a plain convert.
    repair = findings[0].message if findings else _conversion(claims)
    for kind, names in _quirks(claims).items():
        more = f" ({counted(len(names), 'layer')})" if len(names) > 1 else ""
        message = Message(f"{_QUIRKS[kind]}{more}.", "", source, names[0])
        findings.append(Finding(kind, message, blocks_loading=kind != "input_clips"))
    if len(container.members) > 1 or container.kind == "gguf":
        what = "GGUF" if container.kind == "gguf" else "shards"
        findings.append(
            Finding("container", Message(f"stock loaders cannot open {what}.", "", source))
        )
    if any(found.kind == "zero_filled" for found in of_container):
        return [
            *of_container,
            *(p._replace(message=replace(p.message, command=())) for p in findings),
        ]
    command = repair.command
    if container.source_layout:
        command += ("--source-layout", container.source_layout)
    if container.weights_key:
        command += ("--weights-key", container.weights_key)
    return [
        finding._replace(message=replace(finding.message, remedy=repair.remedy, command=command))
        for finding in [*findings, *of_container]
    ]


def _conversion(claims: TensorClaims) -> Message:
    return Message("", "Put it through {convert}.", command=("convert", str(claims.container.path)))


def _unreadable(claims: TensorClaims) -> Iterator[Finding]:
    """The problems that stop weightpress itself from decoding the file."""
    if claims.unknown_method:
        yield Finding("unknown_method", claims.unknown_method)
        return
    unknown = claims.quirks.get("unknown_layout", [])
    for message in claims.problems:
        if message.tensor not in unknown:
            yield Finding("unreadable", message)
        elif message.tensor == unknown[0]:
            command = *_conversion(claims).command, "--source-layout", "LAYOUT"
            yield Finding("unknown_layout", replace(message, command=command))
    for message in claims.unscaled.values():
        yield Finding("missing_scale", message)


def _quirks(claims: TensorClaims) -> dict[str, list[str]]:
    """For each kind in ``_QUIRKS`` that the file has, the names of the affected tensors."""
    named = {kind: list(claims.quirks.get(kind, ())) for kind in _QUIRKS}
    named["undeclared"] += claims.quirks.get("unmarked", ())
    for name, layer in claims.layers.items():
        if has_unsupported_rotation(layer):
            named["short_rotation"].append(name)
        if claims.conventions[name] not in ("comfy", "legacy", "gguf"):
            named["undeclared"].append(name)
        elif would_clip(layer) and layer.inputs.native_matmul is None:
            named["input_clips"].append(name)
    return {kind: names for kind, names in named.items() if names}
