"""Which releases of ComfyUI load a format, and which GPUs multiply in it."""

from __future__ import annotations

from collections.abc import Iterable

from .formats.base import Format, Support
from .gpus import FIRST_CAPABILITY, NEEDS_CUDA_13, RDNA3, RDNA4, Gpu

Release = tuple[int, ...]
NO_GPU = "no GPU"
NEWEST_TESTED: Release = (0, 33)
TENSOR_DECLARATIONS: Release = (0, 4)
"""Before this, only the header could declare a layer."""


_GENERATIONS: dict[Release, str] = {
    (7, 5): "RTX 20",
    (8, 0): "RTX 30",
    (8, 9): "RTX 40",
    (10, 0): "RTX 50",
}


def first_release(formats: Iterable[Format]) -> Release | None:
    """The first release that loads all of these formats; None if ComfyUI has none of them."""
    return max((support.since for support in _supports(formats)), default=None)


def _supports(formats: Iterable[Format]) -> list[Support]:
    return [format.support for format in formats if format.support and format.declaration]


def oldest_release(formats: Iterable[Format], declared_in_header: bool) -> str:
    if (since := first_release(formats)) is None:
        return "any"
    return release_name(max(since, () if declared_in_header else TENSOR_DECLARATIONS))


def native_gpus(formats: Iterable[Format], text_encoder: bool = False) -> str | None:
    """In words, the GPUs that multiply natively in all of these formats."""
    if not (supports := _supports(formats)):
        return None
    kinds = {support.matmul for support in supports if support.matmul}
    if text_encoder:
        return f"{NO_GPU}, as text encoders multiply in full precision"
    if not all(support.matmul for support in supports):
        return NO_GPU
    capability = max(FIRST_CAPABILITY[kind] for kind in kinds)
    nvidia = f"{_GENERATIONS[capability]} and newer (SM {capability[0]}.{capability[1]}+)"
    nvidia += " with torch for CUDA 13" if kinds & NEEDS_CUDA_13 else ""
    amd = "RX 7000" if kinds <= RDNA3 else "RX 9000" if kinds <= RDNA4 else None
    return f"{nvidia}, and Radeon {amd} and newer" if amd else nvidia


def runs_natively(format: Format, gpu: Gpu) -> bool:
    """A format that is not quantized for ComfyUI counts as native on any GPU."""
    return all(support.matmul in gpu.native for support in _supports([format]))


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
