"""Which releases of ComfyUI load a format."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from ..architectures.layers import is_table
from ..base.errors import Message, WeightpressError
from ..base.text import brief
from ..formats.base import Format, is_bank, supports_of
from ..formats.scaled import PER_ROW, Scaled
from ..formats.w4a8 import Grouped
from ..weights.weights import Weight

Release = tuple[int, ...]
NEWEST_TESTED: Release = (0, 33)
TENSOR_DECLARATIONS: Release = (0, 4)
"""The first release that reads ``.comfy_quant`` tensors. Older ones read only the header."""
TABLES_AND_BANKS: Release = (0, 33)
"""The oldest release in which quantized embeddings and banks of experts were seen to load."""
ROW_SCALED_BANKS: Release = (0, 38)
"""About here, ComfyUI began to load banks of experts in INT8 and in W3A8 to W6A8."""


def first_release(formats: Iterable[Format]) -> Release | None:
    """The first release that loads all of these formats; None if ComfyUI has none of them."""
    return max((support.since for support in supports_of(formats)), default=None)


def has_row_scales(format: Format) -> bool:
    return isinstance(format, Grouped) or (isinstance(format, Scaled) and format.block == PER_ROW)


def needed_release(layers: Mapping[str, Weight], declared_in_header: bool) -> Release | None:
    """The first release that loads these declared layers; None if ComfyUI has none of them."""
    if (since := first_release({layer.format for layer in layers.values()})) is None:
        return None
    if not declared_in_header:
        since = max(since, TENSOR_DECLARATIONS)
    for name, layer in layers.items():
        if is_bank(layer.shape):
            since = max(
                since, ROW_SCALED_BANKS if has_row_scales(layer.format) else TABLES_AND_BANKS
            )
        elif is_table(name):
            since = max(since, TABLES_AND_BANKS)
    return since


def oldest_release(layers: Mapping[str, Weight], declared_in_header: bool) -> str:
    """The name of the first release that loads a file with these quantized layers, or "any"."""
    since = needed_release(layers, declared_in_header)
    return release_name(since) if since else "any"


def needed_for_legacy(layers: Mapping[str, Weight]) -> Release | None:
    """The first release that loads these layers in the legacy convention; None if all do."""
    is_new = any(is_table(name) or is_bank(layer.shape) for name, layer in layers.items())
    return TABLES_AND_BANKS if is_new else None


def missing_formats(formats: Iterable[Format], known: Collection[str]) -> list[Message]:
    """A warning for each of these formats whose name a ComfyUI does not have among ``known``."""
    causes = {
        f"This ComfyUI cannot load {format.name}: that needs {release_phrase(since)}."
        for format in set(formats)
        if format.declaration and format.declaration["format"] not in known
        if (since := first_release([format]))
    }
    remedy = "Update it, choose another format, or for FP8 set {convention} to legacy."
    return [Message(cause, remedy) for cause in sorted(causes)]


def parse_release(text: str) -> Release:
    if not (match := re.fullmatch(r"\s*v?(\d{1,4}(\.\d{1,4}){1,2})\s*", str(text), re.I)):
        raise WeightpressError(f"{brief(text)} is not a release of ComfyUI.", "Write it like 0.45.")
    return tuple(map(int, match[1].split(".")))


def release_number(release: Release) -> str:
    return ".".join(map(str, release))


def release_name(release: Release) -> str:
    if release > NEWEST_TESTED:
        return f"after {release_number(NEWEST_TESTED)}"
    return release_number(release)


def releases_from(name: str) -> str:
    """A phrase for the release called ``name`` and all later ones."""
    if name == "any":
        return "any ComfyUI that knows the architecture"
    return f"a ComfyUI release {name}" if name.startswith("after") else f"ComfyUI {name} or newer"


def release_phrase(release: Release) -> str:
    phrase = releases_from(release_name(release))
    is_estimate = release > NEWEST_TESTED
    return f"{phrase}, probably {release_number(release)} or newer" if is_estimate else phrase
