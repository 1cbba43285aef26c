"""What the program that will open an output does with one model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from ..architectures.families import Family, family_of
from ..architectures.layers import (
    always_ignores_scale,
    detector_reads,
    mixtures_in,
    other_part,
    role_by_name,
    why_no_gpu_kernel,
)
from ..base.errors import Finding
from ..formats import FORMATS
from ..formats.base import Format, is_bank
from ..formats.ggml import Ggml
from ..formats.rotation import USUAL_ROTATION
from ..formats.scaled import PER_ROW, Scaled
from ..formats.w4a8 import Grouped
from ..formats.widening import ExpandedCodes
from ..probe.messages import Role
from ..weights.weights import Stored, Weight
from .host import HostCheck
from .known_models import survey_from_table
from .releases import NEWEST_TESTED, ROW_SCALED_BANKS, TABLES_AND_BANKS, Release, has_row_scales
from .verdict import Identity, Survey

NOT_LINEAR = "not the weight of a linear layer"
IGNORED = "ComfyUI would ignore its scale"
TABLE_TOO_LARGE = "ComfyUI-GGUF would unpack the whole table for each prompt"
_LARGE_TABLE = 1 << 16


@dataclass(frozen=True, eq=False, kw_only=True)
class LoaderProfile:
    """A loader's limits for one model. It stays true while the model's names and shapes do."""

    loader: Literal["stock", "gguf", "any"]
    """ComfyUI's own loaders, that of ComfyUI-GGUF, or another program, which accepts everything."""
    weights: Mapping[str, Weight] = field(repr=False)
    """The model when it was profiled. Only its names and shapes count."""
    formats: Collection[str]
    """The formats that are known to load, so that they may be chosen unasked."""
    release: Release | None = None
    """The release of ComfyUI that the user named."""
    legacy: bool = False
    """Whether the file is for the old releases that need the legacy convention."""
    takes_banks: bool = True
    """False if the output's convention has no form for a bank of experts."""
    takes_row_scaled_banks: bool = False
    survey: Survey | None = None
    """What a real ComfyUI made of this model: the host if it answered, or else the table."""
    table_survey: Survey | None = None
    identity: Identity | None = None
    findings: Sequence[Finding] = ()
    """Tensors that are missing or have the wrong shape. Only a host can find those."""
    host: HostCheck | None = None

    @cached_property
    def family(self) -> Family | None:
        return family_of(self.weights)

    @property
    def is_text_encoder(self) -> bool:
        return bool(self.family and self.family.text_encoder)

    @cached_property
    def roles(self) -> Mapping[str, Role]:
        """The kind of module that each tensor is the weight of."""
        mixtures, seen = mixtures_in(self.weights), self.survey.roles if self.survey else {}

        def role(name: str, weight: Weight) -> Role:
            guess, surveyed = role_by_name(name, weight, mixtures), seen.get(name)
            if guess == "experts" and not self.takes_banks:
                guess = "other"
            if surveyed is None or (surveyed == "linear" and guess == "router"):
                return guess  # A router cannot always be told from the modules around it.
            if surveyed == "experts":
                return surveyed if self.takes_banks and is_bank(weight.shape) else "other"
            return "other" if guess == "other" else surveyed  # Such as a matrix of integers.

        return {name: role(name, weight) for name, weight in self.weights.items()}

    def describes(self, weights: Mapping[str, Weight]) -> bool:
        """Whether these weights have the names and shapes of the profiled ones."""
        ours = self.weights
        return ours.keys() == weights.keys() and all(
            weight.shape == ours[name].shape for name, weight in weights.items()
        )

    def is_known_to_scale(self, name: str) -> bool:
        return bool(self.survey and name in self.survey.roles)

    def detects_by_width(self, name: str) -> bool:
        return detector_reads(name) or bool(self.survey and name in self.survey.widths_read)

    def why_unscaled(self, name: str, named: bool = False) -> str | None:
        """Why the loader would ignore a scale on this tensor, or None if it would apply it.

        Routers and other parts of the file, such as a vision tower, are ruled out too, unless the
        tensor was ``named``: chosen on purpose, as by its whole name.
        """
        if self.loader == "any":
            return None
        role = self.roles[name]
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
        """Why the loader rejects this layer in this format. Its ``substitute`` may still work."""
        if self.loader == "any":
            return None
        role = self.roles[name]
        if self.loader == "gguf":
            if is_umt5_table(name, self.weights[name]):
                return TABLE_TOO_LARGE
            if name.endswith("lm_head.weight") and self.is_text_encoder:
                return "ComfyUI generates text with it as it is stored"
            holds_tokens = name.endswith(("embed_tokens.weight", "shared.weight"))
            is_usable = role != "table" or (holds_tokens and self.is_text_encoder)
            return None if is_usable else "an embedding or position table"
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
        """The format to try next for a layer that cannot be in this one."""
        is_stock_bank = self.loader == "stock" and self.roles[name] == "experts"
        if not is_stock_bank or self._takes_bank_in(format):
            return format.fallback
        if format.id == "w4a4" and self.takes_row_scaled_banks:
            return "w4a8"
        return "nvfp4" if format.bits <= 5 else "fp8"

    def losslessly_converted(self, weight: Weight) -> Weight:
        """A layer whose rotation the CUDA kernels reject becomes INT8 with the same values."""
        is_rejected = self.loader == "stock" and has_unsupported_rotation(weight)
        if not (is_rejected and isinstance(weight, Stored)):
            return weight
        assert isinstance(weight.format, Grouped)
        tensors = {
            "weight": ExpandedCodes("I8", weight.shape, weight.format, weight.tensors),
            "weight_scale": weight.tensors["weight_s_channel"],
        }
        return replace(
            weight, format=Scaled("I8", PER_ROW, weight.format.rotation), tensors=tensors
        )

    def _takes_bank_in(self, format: Format) -> bool:
        if format.id in ("mxfp8", "w4a4"):
            return False
        return not has_row_scales(format) or self.takes_row_scaled_banks


def for_any(
    weights: Mapping[str, Weight], release: Release | None = None, takes_banks: bool = True
) -> LoaderProfile:
    """The profile for a program other than ComfyUI. A ``release`` limits only its ``formats``."""
    formats = _formats_of(release)
    return LoaderProfile(loader="any", weights=weights, formats=formats, takes_banks=takes_banks)


def profile_from_table(
    weights: Mapping[str, Weight], release: Release | None = None
) -> LoaderProfile:
    """The stock loaders' profile, from the table of known models and from the tensors' names."""
    survey = survey_from_table({name: weight.shape for name, weight in weights.items()})
    return LoaderProfile(
        loader="stock",
        weights=weights,
        formats=_formats_of(release),
        release=release,
        takes_row_scaled_banks=(release or NEWEST_TESTED) >= ROW_SCALED_BANKS,
        survey=survey,
        table_survey=survey,
        identity=survey.identity if survey else None,
    )


def for_gguf(stock: LoaderProfile) -> LoaderProfile:
    """ComfyUI-GGUF passes its tensors to the stock loader, so it sees the same model."""
    formats = [name for name, format in FORMATS.items() if isinstance(format, Ggml)]
    survey = stock.survey
    if survey and stock.is_text_encoder:  # Even the loaders that ignore scales take its layers.
        survey = replace(survey, unscaled=())
    return replace(stock, loader="gguf", formats=formats, takes_banks=False, survey=survey)


def is_umt5_table(name: str, weight: Weight) -> bool:
    """Under llama.cpp's name for this table, ComfyUI-GGUF would replace the file's tokenizer."""
    return name == "shared.weight" and weight.matrix[0] >= _LARGE_TABLE


def has_unsupported_rotation(layer: Weight) -> bool:
    """Whether this is a layer of W3A8 to W6A8 with a rotation size that the CUDA kernels reject."""
    return isinstance(layer.format, Grouped) and layer.format.rotation != USUAL_ROTATION


def _formats_of(release: Release | None) -> list[str]:
    newest = release or NEWEST_TESTED
    return [name for name, f in FORMATS.items() if f.support and f.support.since <= newest]
