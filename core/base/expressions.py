"""Matching the regular expressions of a config, with limits on their size and their run time."""

from __future__ import annotations

import math
import re
import time
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from . import limits
from .errors import PathLike, WeightpressError
from .patterns import possible_matches
from .text import brief


class Expression(NamedTuple):
    text: str
    compiled: Any
    literals: list[str]
    """Substrings that every match contains. They rule out most names without running the match."""


def compiled(text: Any, file: PathLike | None, template: str = "{}") -> Expression:
    """Check that ``text`` is a Python regular expression, and compile ``template.format(text)``.

    This uses the ``regex`` package because, unlike ``re``, it accepts a time limit for a match.
    """
    import regex

    try:
        if not isinstance(text, str) or not text.strip():
            raise re.error("it is empty, or not text")
        limits.check(len(text), limits.PATTERN_LENGTH, "characters in a pattern", file)
        counts = re.findall(r"\{\s*(\d+)", text)
        repeats = math.prod(max(int(count), 1) for count in counts)
        limits.check(repeats, limits.PATTERN_REPEATS, "counted repeats in a pattern", file)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            re.compile(text)
        return Expression(text, regex.compile(template.format(text)), _literals(text))
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        cause = f"the config's pattern {brief(text)} is not valid: {error}."
        raise WeightpressError(cause, "Write a regular expression.", file) from error


def _literals(pattern: str) -> list[str]:
    """Return words that every match must contain, or none if the pattern is too complex to tell."""
    outside = re.sub(r"\([\w.|]*\)|\[[\w-]+\]|\\[.dw]", ".", pattern)
    if not re.fullmatch(r"[\w.*+?^$-]*", outside):
        return []
    return re.findall(r"\w+", re.sub(r".[*?]", ".", outside))


def first_matches(
    expressions: Sequence[Expression], names: Collection[str], file: PathLike | None
) -> dict[str, int]:
    """Map each name to the index of the first expression that matches at the start of the name.

    Names that no expression matches are left out.
    """
    candidates = possible_matches([item.literals for item in expressions], names, file)
    allowed = limits.PATTERN_SECONDS + limits.SECONDS_PER_TRIAL * sum(map(len, candidates))
    deadline = time.thread_time() + allowed
    matches: dict[str, int] = {}
    for number, (expression, names_to_try) in enumerate(zip(expressions, candidates, strict=True)):
        try:
            for name in names_to_try:
                timeout = max(deadline - time.thread_time(), 0)
                if name not in matches and expression.compiled.match(name, timeout=timeout):
                    matches[name] = number
        except TimeoutError:
            cause = f"the config's pattern {brief(expression.text)} takes too long to match."
            raise WeightpressError(cause, "Write it with fewer repeats.", file) from None
    return matches
