"""Bounds on what is read. Each lies far above real use, and keeps time and memory in check."""

from __future__ import annotations

from .messages import PathLike, WeightpressError

DOCUMENT_BYTES = 100_000_000
"""Of a safetensors header, which the format sets, and of a JSON or YAML file."""
DOCUMENT_VALUES = 6_000_000
DOCUMENT_CONTAINERS = 1_600_000
YAML_DEPTH = 32
TENSORS = 500_000
NAME_LENGTH = 1000
SHARDS = 10_000
ROW_LENGTH = 1 << 22
PATTERN_LENGTH = 1000
PATTERN_REPEATS = 10_000
PATTERN_TRIALS = 20_000_000
"""Patterns times names."""
PATTERN_SECONDS = 1.0
"""For one regular expression on one name."""


def check(
    count: int, limit: int, what: str, file: PathLike | None, tensor: str | None = None
) -> None:
    if count > limit:
        cause = f"it has more than {limit:,} {what}, which is the limit."
        raise WeightpressError(cause, "Check that it is the right file, or split it.", file, tensor)
