"""The stock loaders of the user's own ComfyUI. Where the check fails, the table answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ..base.errors import Message
from ..base.text import counted, some
from ..formats.base import Format, is_bank
from ..model.plan import Plan
from ..model.weights import Weight
from ..probe.messages import Header, Outcome
from .host import CheckFailed, Host, HostModel
from .layers import in_block, other_part
from .loader import Flaw, StockLoader
from .prefixes import model_prefix
from .releases import Release, has_row_scales, missing_formats
from .table import OPTIONAL
from .verdict import Identity, Survey, Verdict

_MOST_UNUSED = 0.02
"""If more of a diffusion model's values are unused, the host has taken it for another model."""
_NEWER = "It may be for a newer ComfyUI, or for another pack's loader."


@dataclass(frozen=True, kw_only=True)
class HostLoader(StockLoader):
    host: Host
    folder: str | None = None
    """The model folder of the source, if its path does not tell. Its loader is tried first."""
    plan: Plan | None = None
    """The model that ``for_model`` was given."""

    def for_model(self, plan: Plan) -> HostLoader:
        if self.weights is plan.weights:
            return self
        return replace(self, weights=plan.weights, plan=plan)

    def _make_survey(self) -> Survey | None:
        model = self._known_model()
        is_sound = model and all(flaw.uncertain for flaw in _flaws(model))
        if model and is_sound and self.host.abilities["formats"]:
            with suppress(CheckFailed):
                return model.survey
        return super()._make_survey()

    def loads(self, format: Format) -> bool:
        try:
            known = None if self._is_spared else self.host.abilities["formats"]
        except CheckFailed:
            known = None
        if known is None:
            return super().loads(format)
        is_known = (format.declaration or {}).get("format") in known
        return is_known and (self.release is None or super().loads(format))

    def _has_row_scaled_banks(self) -> bool:
        if self.survey and self.survey.identity.checked_by == "host" and self.release is None:
            return self.host.abilities["row_scaled_banks"]
        return super()._has_row_scaled_banks()

    def identity(self) -> Identity | None:
        model = self._known_model()
        return model.identity if model else super().identity()

    def flaws(self) -> list[Flaw]:
        model = self._known_model()
        return list(_flaws(model)) if model else []

    def verdict(
        self, weights: Mapping[str, Weight], header: Callable[[], Header], needed: Release | None
    ) -> Verdict:
        by_table = super().verdict(weights, header, needed)
        if self.host.only_if_unknown and by_table.verdict != "unverified":
            return by_table
        try:
            by_host = self._ask(weights, header)
        except CheckFailed as failure:
            cause = f"Your ComfyUI could not be asked whether this loads: {_as_sentence(failure)}"
            note = Message(cause, "The answer comes from weightpress's own table instead.")
            if by_table.verdict == "unverified":  # Its remedy would be to ask this same host.
                by_table = replace(by_table, reason=Message("The check with your ComfyUI failed."))
            return replace(by_table, notes=[*by_table.notes, note])
        if by_host is None:
            return by_table
        if by_table.verdict != "wrong":
            return by_host
        # The named release is too old for the file, whatever the host's own release makes of it.
        worse = by_host if by_host.verdict == "wrong" else by_table
        return replace(worse, notes=[*by_table.notes, *by_host.notes])

    @property
    def _is_spared(self) -> bool:
        """Whether the host need not be started, because the table knows the model."""
        survey = self._table_survey if self.host.only_if_unknown else None
        return survey is not None and not survey.lacking

    def _known_model(self) -> HostModel | None:
        """None also if the check failed, which the verdict will report."""
        try:
            return None if self._is_spared else self._model
        except CheckFailed:
            return None

    @cached_property
    def _model(self) -> HostModel | None:
        assert self.plan
        source = self.plan.container
        folder = source.loaded.model_kind if source.loaded else source.path.parent.name
        return self.host.model(self.plan.weights, self.plan.metadata, self.folder or folder)

    def _ask(self, weights: Mapping[str, Weight], header: Callable[[], Header]) -> Verdict | None:
        """None if the host is too old to show what it makes of a quantized layer."""
        release, known = self.host.abilities["release"], self.host.abilities["formats"]
        layers = {name: weight for name, weight in weights.items() if weight.format.quantized}
        if (model := self._model) is None:
            hint = self._likely_cause()
            cause = f"Your ComfyUI {release} cannot open this model. {hint}".strip()
            reason = Message(cause, "" if hint else _NEWER)
            return Verdict("unverified", reason, None, "host", release, [reason])
        formats = {layer.format for layer in layers.values()}
        objections = [flaw.message for flaw in _flaws(model) if not flaw.uncertain]
        if not self.legacy:
            objections += missing_formats(formats, known)
        banks = [n for n, w in layers.items() if is_bank(w.shape) and has_row_scales(w.format)]
        if banks and not self.host.abilities["row_scaled_banks"]:
            cause = "this ComfyUI loads a bank of experts correctly only in fp8 or nvfp4."
            objections.append(Message(cause, "Update it, or choose one of those.", tensor=banks[0]))
        if objections:
            return replace(Verdict.of("wrong", model.identity, objections[0]), notes=objections)
        if layers and not known:
            return None
        if layers and (fault := _difference(model, model.load(header()), layers)):
            return replace(Verdict.of("wrong", model.identity, fault), refuses=True)
        doubts = [*filter(None, [_unused_blocks(model)]), *(flaw.message for flaw in _flaws(model))]
        if doubts:
            return replace(Verdict.of("unverified", model.identity, doubts[0]), notes=doubts)
        return Verdict.of("loads", model.identity)


def _flaws(model: HostModel) -> Iterator[Flaw]:
    """What is wrong with the model itself, whatever its format."""
    outcome, name = model.outcome, model.identity.model
    remedy = "The file is damaged, or is a variant that this ComfyUI does not know."
    for tensor, (actual, expected) in outcome["misshapen"].items():
        cause = f"its shape is {actual}, but ComfyUI's {name} needs {expected}."
        yield Flaw("wrong_shape", Message(cause, remedy, tensor=tensor))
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
        yield Flaw("missing_tensor", Message(cause, advice, tensor=tensor), uncertain)
    if outcome["error"] and not outcome["misshapen"]:
        cause = f"{model.identity.title} fails on it: {_as_sentence(outcome['error'])}"
        yield Flaw("loader_error", Message(cause, remedy))


def _is_among(tensor: str, others: Mapping[str, object]) -> bool:
    """The loader names a parameter with more or less of its prefix in different places."""
    return any(tensor.endswith(other) or other.endswith(tensor) for other in others)


def _difference(model: HostModel, outcome: Outcome, layers: Mapping[str, Weight]) -> Message | None:
    """How the loader's outcome for the quantized file is worse than for the unquantized one."""
    before, title = model.outcome, model.identity.title
    if outcome["error"]:
        return Message(f"{title} fails on the quantized file: {_as_sentence(outcome['error'])}")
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


def _as_sentence(error: object) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") + "."
