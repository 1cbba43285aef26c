"""The limits of the program that will load the output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from ..base.errors import Message
from ..formats import FORMATS
from ..formats.base import Format, is_bank
from ..formats.rotation import USUAL_ROTATION
from ..formats.scaled import PER_ROW, Scaled
from ..formats.w4a8 import Grouped
from ..formats.widening import ExpandedCodes
from ..model.plan import Plan
from ..model.weights import Stored, Weight
from ..probe.messages import Header, Role
from ..renaming.for_comfyui import for_comfyui
from ..renaming.rename import library_of
from .layers import (
    always_ignores_scale,
    detector_reads,
    mixtures_in,
    other_part,
    role_by_name,
    why_no_gpu_kernel,
)
from .prefixes import TRAINER_PREFIXES
from .releases import (
    NEWEST_TESTED,
    ROW_SCALED_BANKS,
    TABLES_AND_BANKS,
    Release,
    has_row_scales,
    needed_for_legacy,
    release_number,
    release_phrase,
)
from .table import survey_from_table
from .verdict import Identity, Survey, Verdict

L = TypeVar("L", bound="Loader")
NOT_LINEAR = "not the weight of a linear layer"
IGNORED = "ComfyUI would ignore its scale"
_HOW_TO_VERIFY = "To find out, {ask_host}."


class Flaw(NamedTuple):
    """A fault of the model itself, which no conversion repairs."""

    kind: str
    message: Message
    uncertain: bool = False
    """True if the model may work in spite of it."""


@dataclass(frozen=True)
class Loader:
    """A loader that accepts everything. It stands for any program other than ComfyUI."""

    takes_banks: bool = True
    """False if the output's convention has no form for a bank of experts."""
    weights: Mapping[str, Weight] = field(default_factory=dict, repr=False)
    """The model that ``for_model`` was given."""

    def renamed(self, plan: Plan) -> Plan:
        """The plan with its tensors renamed, if the loader needs that to find their scales."""
        return plan

    def prepared(self, plan: Plan) -> Plan:
        """The finished plan, with any last changes that the loader needs."""
        return plan

    def check_model(self, plan: Plan) -> None:
        """Raise an error if the loader is not for this kind of model."""

    def for_model(self: L, plan: Plan) -> L:
        """This loader with knowledge of one model, which the methods below need."""
        return self if self.weights is plan.weights else replace(self, weights=plan.weights)

    @cached_property
    def _mixtures(self) -> frozenset[str]:
        return mixtures_in(self.weights)

    def role(self, name: str) -> Role:
        role = role_by_name(name, self.weights[name], self._mixtures)
        return "other" if role == "experts" and not self.takes_banks else role

    def loads(self, format: Format) -> bool:
        """Whether the format is known to load, so that a size budget may choose it unasked."""
        return bool(format.support and format.support.since <= NEWEST_TESTED)

    def is_known_to_scale(self, name: str) -> bool:
        return False

    def why_unscaled(self, name: str, named: bool = False) -> str | None:
        """Why the loader would ignore a scale on this tensor, or None if it would apply it.

        With ``named``, routers and other parts of the file, such as a vision tower, are not ruled
        out merely for being such. It is for a tensor that was chosen already, as by its whole name.
        """
        return None

    def why_not_in(self, format: Format, name: str) -> str | None:
        """Why the loader rejects this layer in this format. Its ``substitute`` may still work."""
        return None

    def substitute(self, format: Format, name: str) -> str | None:
        """The format to try next for a layer that cannot be in this one."""
        return format.fallback

    def losslessly_converted(self, weight: Weight) -> Weight:
        """The weight in a form that the loader can run, if such a form has the same values."""
        return weight


@dataclass(frozen=True)
class StockLoader(Loader):
    """ComfyUI's built-in loaders, as the table and the tensors' names describe them."""

    legacy: bool = False
    """Whether the file is for the old releases that need the legacy convention."""
    release: Release | None = None
    """The release that the user named."""

    def renamed(self, plan: Plan) -> Plan:
        return for_comfyui(plan)

    @cached_property
    def survey(self) -> Survey | None:
        """What was seen of this model in a real ComfyUI, or None if it is unknown."""
        return self._make_survey()

    def _make_survey(self) -> Survey | None:
        return self._table_survey

    @cached_property
    def _table_survey(self) -> Survey | None:
        return survey_from_table({name: weight.shape for name, weight in self.weights.items()})

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return {name: self._role(name) for name in self.weights}

    def role(self, name: str) -> Role:
        return self._roles[name]

    def _role(self, name: str) -> Role:
        guess = super().role(name)
        seen = self.survey.roles.get(name) if self.survey else None
        if seen is None or (seen == "linear" and guess == "router"):
            return guess  # A router cannot always be told from the modules around it.
        if seen == "experts":
            return seen if self.takes_banks and is_bank(self.weights[name].shape) else "other"
        return "other" if guess == "other" else seen  # Such as a matrix of integers.

    def loads(self, format: Format) -> bool:
        return bool(format.support and format.support.since <= (self.release or NEWEST_TESTED))

    def is_known_to_scale(self, name: str) -> bool:
        return bool(self.survey and name in self.survey.roles)

    def why_unscaled(self, name: str, named: bool = False) -> str | None:
        role = self.role(name)
        if role == "other":
            return NOT_LINEAR
        if not named and (part := other_part(name)):
            return part
        if not named and role == "router":
            return "a mixture router"
        if self.survey and name in self.survey.unscaled:
            return IGNORED
        return IGNORED if always_ignores_scale(name) and not self.is_known_to_scale(name) else None

    def why_not_in(self, format: Format, name: str) -> str | None:
        role = self.role(name)
        is_old = self.legacy or (self.release or NEWEST_TESTED) < TABLES_AND_BANKS
        if role == "table":  # It is indexed and not multiplied, so it needs no matmul kernel.
            if is_old:
                return "old releases ignore an embedding's scale"
            return (
                None if isinstance(format, Scaled) else f"ComfyUI loads no embedding in {format.id}"
            )
        if role == "experts" and (is_old or not self._takes_bank_in(format)):
            return f"ComfyUI loads no bank of experts in {format.id}"
        if obstacle := why_no_gpu_kernel(self.weights[name], format):
            return f"{format.id} {obstacle}"
        if format.packed and self.detects_by_width(name):
            return f"ComfyUI detects the model by its width, which {format.id} would change"
        return None

    def substitute(self, format: Format, name: str) -> str | None:
        if self.role(name) == "experts" and not self._takes_bank_in(format):
            if format.id == "w4a4" and self._has_row_scaled_banks():
                return "w4a8"
            return "nvfp4" if format.bits <= 5 else "fp8"
        return format.fallback

    def detects_by_width(self, name: str) -> bool:
        return detector_reads(name) or bool(self.survey and name in self.survey.widths_read)

    def _takes_bank_in(self, format: Format) -> bool:
        if format.id in ("mxfp8", "w4a4"):
            return False
        return not has_row_scales(format) or self._has_row_scaled_banks()

    def _has_row_scaled_banks(self) -> bool:
        return (self.release or NEWEST_TESTED) >= ROW_SCALED_BANKS

    def losslessly_converted(self, weight: Weight) -> Weight:
        """A layer whose rotation the CUDA kernels reject becomes INT8 with the same values."""
        if not (has_unsupported_rotation(weight) and isinstance(weight, Stored)):
            return weight
        assert isinstance(weight.format, Grouped)
        tensors = {
            "weight": ExpandedCodes("I8", weight.shape, weight.format, weight.tensors),
            "weight_scale": weight.tensors["weight_s_channel"],
        }
        return replace(
            weight, format=Scaled("I8", PER_ROW, weight.format.rotation), tensors=tensors
        )

    def identity(self) -> Identity | None:
        return self._table_survey.identity if self._table_survey else None

    def flaws(self) -> list[Flaw]:
        """Tensors of the wrong shape or name. Only a real ComfyUI can find those."""
        return []

    def verdict(
        self, weights: Mapping[str, Weight], header: Callable[[], Header], needed: Release | None
    ) -> Verdict:
        """The verdict on a file that holds the model as ``weights``, and has none of our faults.

        ``needed`` is the first release that reads the file's formats in the file's convention.
        """
        layers = {name: weight for name, weight in weights.items() if weight.format.quantized}
        survey = self._table_survey
        if needed and self.release and needed > self.release:
            named = release_number(self.release)
            reason = _too_old(named, needed, layers)
            return Verdict("wrong", reason, self.identity(), "table", named, [reason])
        if survey is None:
            cause = f"This model is not among those that were seen to load. {self._likely_cause()}"
            return Verdict("unverified", Message(cause.strip(), _HOW_TO_VERIFY))
        if survey.lacking:
            cause = f"It is like {survey.identity.model}, but lacks {survey.lacking}."
            return Verdict("unverified", Message(cause, _HOW_TO_VERIFY))
        if unseen := [n for n in layers if n not in survey.roles and n not in survey.unused]:
            cause = f"It is like {survey.identity.model}, but {unseen[0]} was not seen quantized."
            return Verdict("unverified", Message(cause, _HOW_TO_VERIFY))
        if needed and needed > NEWEST_TESTED:
            cause = f"It needs {release_phrase(needed)}, and none of those was tried."
            return Verdict("unverified", Message(cause, _HOW_TO_VERIFY), survey.identity)
        return Verdict.of("loads", survey.identity)

    def _likely_cause(self) -> str:
        """For a model that is not recognised, a sentence that names the likely cause, or ""."""
        if library := library_of(self.weights):
            return f"It has the names of {library}. Converted to one file, it gets ComfyUI's."
        names = (name for name in self.weights if name.endswith(".weight") and not other_part(name))
        prefix = next(filter(next(names, "").startswith, TRAINER_PREFIXES), None)
        if prefix and all(name.startswith(prefix) for name in names):
            return (
                f"The likely cause is the prefix '{prefix}' on its names, "
                "which ComfyUI does not strip. Save the model without that prefix."
            )
        return ""


def _too_old(named: str, needed: Release, layers: Mapping[str, Weight]) -> Message:
    """Why the release that the user named cannot load these layers."""
    estimate = ", by our estimate" if needed > NEWEST_TESTED else ""
    cause = f"ComfyUI {named} cannot load it: that needs {release_number(needed)} or newer"
    is_plain_fp8 = all(layer.format == FORMATS["fp8"] for layer in layers.values())
    fits_legacy = is_plain_fp8 and not needed_for_legacy(layers)
    remedy = "For that release, set {convention} to legacy." if fits_legacy else ""
    return Message(f"{cause}{estimate}.", remedy)


def has_unsupported_rotation(layer: Weight) -> bool:
    """Whether this is a layer of W3A8 to W6A8 with a rotation size that the CUDA kernels reject."""
    return isinstance(layer.format, Grouped) and layer.format.rotation != USUAL_ROTATION
