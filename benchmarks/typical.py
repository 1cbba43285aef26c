"""Writing the typical errors that weightpress shows, and checks its kernels by."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Literal

from weightpress.core.formats.typical import FILE

TYPICAL = (
    "q8_0", "int8-convrot", "int8", "mxfp8", "fp8", "q6_k", "w6a8", "q5_k_m", "w5a8", "q4_k_m",
    "w4a8", "nvfp4", "w4a4", "q3_k_m", "w3a8",
)  # fmt: skip
"""The formats that users choose from."""


def write_typical(kind: Literal["images", "text", "weights"], errors: Mapping[str, float]) -> None:
    """Replace the errors of one kind, rounded to three digits."""
    document = json.loads(FILE.read_bytes())
    document[kind] = {name: float(f"{error:.3g}") for name, error in errors.items()}
    FILE.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8", newline="\n")
