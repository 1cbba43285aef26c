"""The errors that each format usually has. The benchmarks write them to ``typical.json``."""

from __future__ import annotations

import json
import math
from pathlib import Path

from .base import Format

FILE = Path(__file__).with_suffix(".json")
_MEASURED: dict[str, dict[str, float]] = json.loads(FILE.read_bytes())
OUTPUT_ERRORS = {
    name: round(math.sqrt(error * _MEASURED["text"][name]), 4)
    for name, error in _MEASURED["images"].items()
}
"""The relative error as run with the default settings. Users choose by it.

It is the geometric mean of the errors of a diffusion model's finished images and of a text
encoder's output. That diffusion model is a UNet, so alone it would say little of GGUF's mixes.
"""
_HALF_PRECISION = {"bf16": 0.0017, "fp16": 0.0002}
"""These follow from the number of bits in the mantissa."""
_WEIGHT_ERRORS = _MEASURED["weights"] | _HALF_PRECISION


def typical_weight_error(format: Format) -> float | None:
    return _WEIGHT_ERRORS.get(format.id)
