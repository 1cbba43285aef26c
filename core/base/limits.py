"""Bounds on what is read. Each lies far above real use, and keeps time and memory in check."""

from __future__ import annotations

from .errors import PathLike, WeightpressError

DOCUMENT_BYTES = 100_000_000
"""Of a safetensors header, which the format sets, and of a JSON or YAML file."""
DOCUMENT_VALUES = 6_000_000
DOCUMENT_CONTAINERS = 1_600_000
PICKLE_BYTES = 1_000_000_000
"""The size of what a pickle holds besides its tensors."""
YAML_CHARACTERS = 10_000_000
TENSORS = 500_000
NAME_LENGTH = 1000
SHARDS = 10_000
ROW_LENGTH = 1 << 22
PATTERN_LENGTH = 1000
PATTERN_REPEATS = 10_000
PATTERN_TRIALS = 20_000_000
"""Pairs of a pattern and a name that may match it."""
PATTERN_SECONDS, SECONDS_A_TRIAL = 1.0, 1e-4
"""A config's regular expressions may take this long in all, plus this much for each such pair."""


def check(
    count: int, limit: int, what: str, file: PathLike | None, tensor: str | None = None
) -> None:
    if count > limit:
        cause = f"it has more than {limit:,} {what}, which is the limit."
        raise WeightpressError(cause, "Check that it is the right file, or split it.", file, tensor)
