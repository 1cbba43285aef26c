"""Scales that lie in a file of their own, beside the weights."""

from __future__ import annotations

from pathlib import Path

from . import shards

SIDECAR = "fp8_scales.safetensors"
SIDECARS = (SIDECAR, "fp8_scales.pth")
OWNER_KEY = "scales_of"
"""In a sidecar of ours: the name of the weights that it belongs to."""


def map_file(weights: Path) -> Path:
    """HunyuanVideo's: ``X_fp8_map.pt`` for ``X_fp8.pt``."""
    return weights.with_name(f"{weights.stem}_map.pt")


def is_side_file(path: Path) -> bool:
    if path.name.endswith("_map.pt"):
        return path.with_name(path.name.removesuffix("_map.pt") + ".pt").exists()
    return path.name in SIDECARS


def candidates(weights: Path) -> list[Path]:
    found = [map_file(weights)] if weights.suffix == ".pt" else []
    found += [weights.with_name(name) for name in SIDECARS]
    return [] if is_side_file(weights) else [path for path in found if path.is_file()]


def owner_name(weights: Path) -> str:
    return shards.set_name(weights.name)
