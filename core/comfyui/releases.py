"""Which releases of ComfyUI load a format."""

from __future__ import annotations

from collections.abc import Iterable

from ..formats.base import Format, Support

Release = tuple[int, ...]
NEWEST_TESTED: Release = (0, 33)
TENSOR_DECLARATIONS: Release = (0, 4)
"""The first release that reads ``.comfy_quant`` tensors. Older ones read only the header."""


def first_release(formats: Iterable[Format]) -> Release | None:
    """The first release that loads all of these formats; None if ComfyUI has none of them."""
    return max((support.since for support in supports_of(formats)), default=None)


def supports_of(formats: Iterable[Format]) -> list[Support]:
    """ComfyUI's support for each of these formats, leaving out those that it does not have."""
    return [format.support for format in formats if format.support and format.declaration]


def oldest_release(formats: Iterable[Format], declared_in_header: bool) -> str:
    """The name of the first release that loads a file with these formats, or "any"."""
    if (since := first_release(formats)) is None:
        return "any"
    if not declared_in_header:
        since = max(since, TENSOR_DECLARATIONS)
    return release_name(since)


def release_name(release: Release) -> str:
    if release > NEWEST_TESTED:
        return f"after {release_name(NEWEST_TESTED)}"
    return ".".join(map(str, release))


def releases_from(name: str) -> str:
    """A phrase for the release called ``name`` and all later ones."""
    if name == "any":
        return "any ComfyUI that knows the architecture"
    return f"a ComfyUI release {name}" if name.startswith("after") else f"ComfyUI {name} or newer"


def release_phrase(release: Release) -> str:
    return releases_from(release_name(release))
