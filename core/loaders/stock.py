"""The verdict on a file for ComfyUI's stock loaders."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from ..architectures.layers import other_part
from ..architectures.prefixes import TRAINER_PREFIXES
from ..base.errors import Message
from ..formats import FORMATS
from ..probe.messages import Header
from ..renaming.rename import library_of
from ..weights.weights import Weight
from .host import CheckFailed
from .host_verdict import as_sentence, host_verdict
from .profile import LoaderProfile
from .releases import NEWEST_TESTED, Release, needed_for_legacy, release_number, release_phrase
from .verdict import Verdict

_HOW_TO_VERIFY = "To find out, {ask_host}."


def stock_verdict(
    profile: LoaderProfile,
    weights: Mapping[str, Weight],
    needed: Release | None = None,
    header: Callable[[], Header] | None = None,
) -> Verdict:
    """The verdict on a file that holds the model as ``weights``, and that ``checks`` passes.

    ``needed`` is the first release that reads the file's formats in the file's convention. A file
    with quantized layers needs ``header``, which is called only if a host is asked.
    """
    layers = {name: weight for name, weight in weights.items() if weight.format.quantized}
    by_table, check = table_verdict(profile, layers, needed), profile.host
    if check is None or (check.host.only_if_unknown and by_table.verdict != "unverified"):
        return by_table
    try:
        by_host = host_verdict(check, layers, header, profile.legacy, _likely_cause(weights))
    except CheckFailed as failure:
        cause = f"Your ComfyUI could not be asked whether this loads: {as_sentence(failure)}"
        note = Message(cause, "The answer comes from weightpress's own table instead.")
        if by_table.verdict == "unverified":  # Its remedy would be to ask this same host.
            by_table = replace(by_table, reason=Message("The check with your ComfyUI failed."))
        return replace(by_table, notes=[*by_table.notes, note])
    if by_table.verdict != "wrong":
        return by_host
    # The named release is too old for the file, whatever the host's own release makes of it.
    worse = by_host if by_host.verdict == "wrong" else by_table
    return replace(worse, notes=[*by_table.notes, *by_host.notes])


def table_verdict(
    profile: LoaderProfile, layers: Mapping[str, Weight], needed: Release | None
) -> Verdict:
    """The verdict by the table of known models alone. ``layers`` are the quantized weights."""
    survey = profile.table_survey
    if needed and profile.release and needed > profile.release:
        named = release_number(profile.release)
        reason = _too_old(named, needed, layers)
        return Verdict("wrong", reason, profile.identity, "table", named, [reason])
    if survey is None:
        hint = _likely_cause(profile.weights)
        cause = f"This model is not among those that were seen to load. {hint}"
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


def _likely_cause(weights: Mapping[str, Weight]) -> str:
    """For a model that is not recognised, a sentence that names the likely cause, or ""."""
    if library := library_of(weights):
        return f"It has the names of {library}. Converted to one file, it gets ComfyUI's."
    names = (name for name in weights if name.endswith(".weight") and not other_part(name))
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
