"""The prefixes that files put before tensor names, and matching names whose prefixes differ."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

LOADER_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")
"""ComfyUI's diffusion-model loader strips one of these from every name."""
PREFIXES = (*LOADER_PREFIXES, "diffusion_model.", "transformer.")
"""The loader's prefixes, plus those that only trainers and other tools use."""
BUNDLED_ENCODERS = ("text_encoders.", "cond_stage_model.", "conditioner.")
"""The prefixes of the text encoders in an all-in-one file."""
TRAINER_PREFIXES = ("diffusion_model.", "transformer.", "module.", "unet.", "_orig_mod.")
"""Trainers put these before every name, and ComfyUI's loaders do not strip them."""
_WRAPPERS = {*"".join(PREFIXES).split(".")[:-1], "module", "unet", "_orig_mod"}
"""The name segments that come from a wrapper around a model, and not from one of its layers."""
_BARE_MODEL = re.compile(r"model\.(double|single)_(layers|blocks)\.")
"""For AuraFlow and Hunyuan3D, the loader strips a plain ``model.``. Text encoders keep it."""
BUNDLED_PARTS = (*BUNDLED_ENCODERS, "vae.", "first_stage_model.")
SAMPLING_MARKERS = (
    "v_pred",
    "ztsnr",
    "edm_mean",
    "edm_std",
    "edm_vpred.sigma_max",
    "edm_vpred.sigma_min",
)
"""These tensors lie outside SDXL's prefix, but tell ComfyUI how to sample it."""
_MOST_SEGMENTS = 4


def without_prefix(name: str) -> str:
    return name.removeprefix(next(filter(name.startswith, PREFIXES), ""))


def model_prefix(names: Collection[str]) -> str:
    """The prefix of the diffusion model in an all-in-one file, or else an empty string."""
    # If more than five names have one of these prefixes, ComfyUI loads only those as the model.
    prefixes = (p for p in LOADER_PREFIXES if sum(name.startswith(p) for name in names) > 5)
    return next(prefixes, "")


def diffusion_model_names(names: Collection[str]) -> dict[str, str]:
    """For each tensor of a file's diffusion model, its name without the model's prefix."""
    prefix = model_prefix(names) or ("model." if any(map(_BARE_MODEL.match, names)) else "")
    return {
        name: name.removeprefix(prefix)
        for name in names
        if (name.startswith(prefix) and not name.startswith(BUNDLED_PARTS))
        or name in SAMPLING_MARKERS
    }


def stripped_prefix(name: str) -> str:
    """The prefix that ComfyUI's diffusion-model loader strips from this name."""
    if name.startswith(LOADER_PREFIXES):
        return next(filter(name.startswith, LOADER_PREFIXES))
    return "model." if _BARE_MODEL.match(name) else ""


def loader_prefix(name: str) -> str:
    """The prefix under which ComfyUI looks for the legacy convention's marker for this layer."""
    bundled = re.match(r"text_encoders\.\w+\.transformer\.", name)
    return bundled[0] if bundled else stripped_prefix(name)


def align(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Map each of ``names`` to its counterpart in ``others``, leaving out those with none.

    The two sets may use different prefixes. The one replacement of a prefix that matches the most
    names is applied. A name that it does not match can still match an equal name.
    """
    prefixes_of = defaultdict(list)
    for other in others:
        for prefix, rest in _splits(other):
            prefixes_of[rest].append(prefix)
    votes = Counter(
        (ours, theirs)
        for name in names
        for ours, rest in _splits(name)
        for theirs in prefixes_of.get(rest, ())
        if _convincing(ours, theirs, rest)
    )
    if not votes:
        return {}

    def rank(prefixes: tuple[str, str]) -> tuple[int, bool, int]:
        """Rank by votes. Ties go to known wrappers, and then to the shortest prefixes."""
        both = "".join(prefixes)
        return votes[prefixes], _only_wrappers(both), -len(both)

    old, new = max(votes, key=rank)
    moved = {name: new + name[len(old) :] for name in names if name.startswith(old)}
    known = set(others)
    unmoved = {name: name for name in names if name in known}
    return unmoved | {name: other for name, other in moved.items() if other in known}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to split a name into a prefix and the rest. No prefix includes a numbered block."""
    prefix, rest = "", name
    for _ in range(_MOST_SEGMENTS + 1):
        yield prefix, rest
        head, dot, rest = rest.partition(".")
        if not dot or head.isdecimal() or rest.partition(".")[0].isdecimal():
            return
        prefix += head + dot


def _convincing(ours: str, theirs: str, rest: str) -> bool:
    """Whether two names that differ only in these prefixes are likely to be the same layer.

    ``a.proj`` and ``b.proj`` are different layers, unless ``a`` and ``b`` are known wrappers.
    ``a.blocks.0.proj`` and ``b.blocks.0.proj`` are the same layer.
    """
    return _only_wrappers(ours + theirs) or any(part.isdecimal() for part in rest.split("."))


def _only_wrappers(prefix: str) -> bool:
    return _WRAPPERS.issuperset(prefix.split(".")[:-1])
