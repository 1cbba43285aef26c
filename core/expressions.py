"""The regular expressions of an amax config, at a bounded cost."""

from __future__ import annotations

import math
import re
import time
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from . import limits
from .messages import PathLike, WeightpressError, brief

_SECONDS_A_TRIAL = 1e-4
"""A hundred times what a match takes. Many slow matches must not add up either."""


def compiled(text: Any, file: PathLike | None) -> Any:
    """Python's syntax, in which ``*`` stands for ``.*``, for an engine that can be stopped."""
    import regex

    try:
        if not isinstance(text, str) or not text.strip():
            raise re.error("it is empty, or not text")
        limits.check(len(text), limits.PATTERN_LENGTH, "characters in a pattern", file)
        counts = re.findall(r"\{\s*(\d+)", text)
        repeats = math.prod(max(int(count), 1) for count in counts)
        limits.check(repeats, limits.PATTERN_REPEATS, "counted repeats in a pattern", file)
        source = re.sub(r"\*+", ".*", text.strip())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            re.compile(source)
        return regex.compile(source)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        cause = f"the config's pattern {brief(text)} is not valid: {error}."
        remedy = "Write a regular expression in which * stands for any text."
        raise WeightpressError(cause, remedy, file) from error


def first_matches(
    patterns: Sequence[Any], names: Collection[str], file: PathLike | None
) -> dict[str, int]:
    """For each name that any pattern matches from its start, the first that does."""
    trials = len(patterns) * len(names)
    limits.check(trials, limits.PATTERN_TRIALS, "pairs of a pattern and a layer", file)
    spare, found = limits.PATTERN_SECONDS, {}
    for name in names:
        for number, pattern in enumerate(patterns):
            started = time.thread_time()
            try:
                if spare < 0:
                    raise TimeoutError
                match = pattern.match(name, timeout=limits.PATTERN_SECONDS)
            except TimeoutError:
                cause = f"the config's pattern {brief(pattern.pattern)} takes too long to match."
                raise WeightpressError(cause, "Write it with fewer repeats.", file) from None
            spare += _SECONDS_A_TRIAL - (time.thread_time() - started)
            if match:
                found[name] = number
                break
    return found
