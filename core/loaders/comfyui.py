"""The ComfyUI that an output is for, from which each model's profile is made."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from ..base.errors import Message
from ..formats import FORMATS
from ..formats.base import Format
from ..weights.plan import Plan
from .host import CheckFailed, Host, HostCheck
from .host_verdict import findings_of
from .profile import LoaderProfile, profile_from_table
from .releases import Release, missing_formats


@dataclass(frozen=True, kw_only=True)
class ComfyUI:
    """With no fields set, this is the release that the table of known models was made with."""

    release: Release | None = None
    """The release that the user named."""
    host: Host | None = None
    folder: str | None = None
    """The model folder of the source, if its path does not tell. Its loader is tried first."""
    declared_formats: Collection[str] | None = None
    """Inside a running ComfyUI, the names under which it knows its formats."""
    lacks_gguf_pack: bool = False

    def profile(self, plan: Plan) -> LoaderProfile:
        """What the stock loaders do with this model. Where the host fails, the table answers."""
        by_table = profile_from_table(plan.weights, self.release)
        if self.host is None:
            return by_table
        source = plan.container
        folder = source.loaded.model_kind if source.loaded else source.path.parent.name
        check = HostCheck(self.host, plan.weights, plan.metadata, self.folder or folder)
        if self.host.only_if_unknown and by_table.survey and not by_table.survey.lacking:
            return replace(by_table, host=check)
        return _profile_from_host(check, by_table)

    def notes_on(self, formats: Iterable[Format], is_gguf: bool = False) -> list[Message]:
        """Warnings about what the running ComfyUI lacks to open a file with these formats."""
        known = self.declared_formats
        notes = [] if known is None else missing_formats(formats, known)
        if is_gguf and self.lacks_gguf_pack:
            cause = "This ComfyUI cannot open GGUF, because the node pack ComfyUI-GGUF is missing."
            notes.append(Message(cause, "Install it, restart, and use its GGUF loaders."))
        return notes


def _profile_from_host(check: HostCheck, by_table: LoaderProfile) -> LoaderProfile:
    """The table's profile, with each part replaced that the host has an answer for."""
    profile, release = replace(by_table, host=check), by_table.release
    with suppress(CheckFailed):  # The verdict reports the failure.
        abilities = check.host.abilities
        formats = [
            name
            for name in (by_table.formats if release else FORMATS)
            if (FORMATS[name].declaration or {}).get("format") in abilities["formats"]
        ]
        profile = replace(profile, formats=formats)
        if (model := check.model) is None:
            return profile
        profile = replace(profile, identity=model.identity, findings=findings_of(model))
        if not any(found.blocks_loading for found in profile.findings):
            banks = profile.takes_row_scaled_banks if release else abilities["row_scaled_banks"]
            profile = replace(profile, survey=model.survey, takes_row_scaled_banks=banks)
    return profile
