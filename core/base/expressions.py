"""The regular expressions of a config, matched at a bounded cost."""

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
    """Pieces of plain text that every match contains."""


def compiled(text: Any, file: PathLike | None, template: str = "{}") -> Expression:
    """Compile ``text``, in Python's syntax, inside ``template``.

    This uses the ``regex`` package, because its matching can be given a time limit.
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
    """The runs of letters and digits outside brackets, if the pattern is simple enough to tell."""
    outside = re.sub(r"\([\w.|]*\)|\[[\w-]+\]|\\[.dw]", ".", pattern)
    if not re.fullmatch(r"[\w.*+?^$-]*", outside):
        return []
    return re.findall(r"\w+", re.sub(r".[*?]", ".", outside))


def first_matches(
    expressions: Sequence[Expression], names: Collection[str], file: PathLike | None
) -> dict[str, int]:
    """For each name that any expression matches from its start, the first expression that does."""
    candidates = possible_matches([one.literals for one in expressions], names, file)
    allowed = limits.PATTERN_SECONDS + limits.SECONDS_A_TRIAL * sum(map(len, candidates))
    deadline, found = time.thread_time() + allowed, dict[str, int]()
    for number, (expression, tried) in enumerate(zip(expressions, candidates, strict=True)):
        try:
            for name in tried:
                left = max(deadline - time.thread_time(), 0)
                if name not in found and expression.compiled.match(name, timeout=left):
                    found[name] = number
        except TimeoutError:
            cause = f"the config's pattern {brief(expression.text)} takes too long to match."
            raise WeightpressError(cause, "Write it with fewer repeats.", file) from None
    return found
