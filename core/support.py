"""Which releases of ComfyUI load a format, and which GPUs multiply in it."""

from __future__ import annotations

from collections.abc import Iterable

from .formats.base import Format, Support
from .gpus import Gpu

Release = tuple[int, ...]
NEWEST_TESTED: Release = (0, 33)
TENSOR_DECLARATIONS: Release = (0, 4)
"""Before this, only the header could declare a layer."""


_GENERATIONS: dict[Release, str] = {
    (7, 5): "RTX 20",
    (8, 0): "RTX 30",
    (8, 9): "RTX 40",
    (10, 0): "RTX 50",
}


def support_of(formats: Iterable[Format]) -> Support | None:
    """What all of these need; None if ComfyUI has none of them."""
    found = [format.support for format in formats if format.support and format.declaration]
    return Support(*map(max, zip(*found, strict=True))) if found else None


def oldest_release(formats: Iterable[Format], declared_in_header: bool) -> str:
    if (needs := support_of(formats)) is None:
        return "any"
    return release_name(max(needs.since, () if declared_in_header else TENSOR_DECLARATIONS))


def native_gpus(formats: Iterable[Format]) -> str | None:
    return gpus_from(needs.capability) if (needs := support_of(formats)) else None


def runs_natively(format: Format, gpu: Gpu) -> bool:
    """What ComfyUI does not quantize runs on any."""
    needs = support_of([format])
    return needs is None or gpu.capability >= needs.capability


def release_name(release: Release) -> str:
    if release > NEWEST_TESTED:
        return f"after {release_name(NEWEST_TESTED)}"
    return ".".join(map(str, release))


def releases_from(name: str) -> str:
    if name == "any":
        return "any ComfyUI that knows the architecture"
    return f"a ComfyUI release {name}" if name.startswith("after") else f"ComfyUI {name} or newer"


def release_phrase(release: Release) -> str:
    return releases_from(release_name(release))


def gpus_from(capability: Release) -> str:
    return f"{_GENERATIONS[capability]} and newer (SM {capability[0]}.{capability[1]}+)"
