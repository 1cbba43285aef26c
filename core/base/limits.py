"""Limits on the input. They lie far above real use, and bound the time and memory of a job."""

from __future__ import annotations

from .errors import PathLike, WeightpressError

DOCUMENT_BYTES = 100_000_000
"""The largest JSON or YAML file. It is also the limit that safetensors sets for its header."""
DOCUMENT_VALUES = 6_000_000
DOCUMENT_CONTAINERS = 1_600_000
"""The most objects and lists in one JSON document."""
PICKLE_BYTES = 1_000_000_000
"""The largest pickle inside a ``torch.save`` archive, not counting the tensors' data."""
YAML_CHARACTERS = 10_000_000
TENSORS = 500_000
NAME_LENGTH = 1000
SHARDS = 10_000
WORKFLOW_NODES = 5000
"""Those of a subgraph count once for each of its uses."""
PROMPTS = 200
ROW_LENGTH = 1 << 22
PATTERN_LENGTH = 1000
PATTERN_REPEATS = 10_000
PATTERN_TRIALS = 20_000_000
"""The most pairs of a pattern and a tensor name that are tested against each other."""
PATTERN_SECONDS = 1.0
"""The time that all of a config's regular expressions may take together."""
SECONDS_PER_TRIAL = 1e-4
"""The time that is added to ``PATTERN_SECONDS`` for each pair of a pattern and a name."""


def check(
    count: int, limit: int, what: str, file: PathLike | None, tensor: str | None = None
) -> None:
    """Raise if ``count`` is above ``limit``. ``what`` is the plural noun for the things counted."""
    if count > limit:
        cause = f"it has more than {limit:,} {what}, which is the limit."
        raise WeightpressError(cause, "Check that it is the right file, or split it.", file, tensor)
