"""Sidecars: files that hold the scales of a checkpoint and lie beside its weights."""

from __future__ import annotations

from pathlib import Path

from . import shards

SIDECAR = "fp8_scales.safetensors"
SIDECARS = (SIDECAR, "fp8_scales.pth")
OWNER_KEY = "scales_of"
"""The metadata key under which a sidecar that weightpress wrote names its weights' file."""


def map_file(weights: Path) -> Path:
    """Return the path that HunyuanVideo uses for scales: ``X_fp8_map.pt`` for ``X_fp8.pt``."""
    return weights.with_name(f"{weights.stem}_map.pt")


def is_side_file(folder: Path, name: str) -> bool:
    if name.endswith("_map.pt"):
        return (folder / (name.removesuffix("_map.pt") + ".pt")).exists()
    return name in SIDECARS


def candidates(weights: Path) -> list[Path]:
    """List the existing files that could hold the scales for ``weights``."""
    if is_side_file(weights.parent, weights.name):
        return []
    paths = [map_file(weights)] if weights.suffix == ".pt" else []
    paths += [weights.with_name(name) for name in SIDECARS]
    return [path for path in paths if path.is_file()]


def owner_name(weights: Path) -> str:
    return shards.unsharded_name(weights.name)
