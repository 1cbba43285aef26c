"""Turning names, counts and commands into text that is safe to show."""

from __future__ import annotations

import difflib
import os
import re
import reprlib
import shlex
from collections.abc import Iterable, Mapping, Sequence

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring = 3, 1000


def command_line(arguments: Iterable[str]) -> str:
    """Return the ``weightpress`` command with these arguments, quoted for this system's shell."""
    words = ["weightpress", *arguments]
    if os.name != "nt":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w.:\\/-]+", word) else f'"{word}"' for word in words)


def printable(text: str) -> str:
    """Escape the control characters in ``text``, so that a terminal does not act on them."""
    return text if text.isprintable() else "".join(_escaped(character) for character in text)


def _escaped(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def brief(value: object, limit: int = 80) -> str:
    """Return the ``repr`` of a value from a file, shortened to fit in a message."""
    text = _SHORT.repr(value[: 2 * limit] if isinstance(value, str) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def some(names: Iterable[str], limit: int = 3) -> str:
    """Join the first ``limit`` names and count the rest, as in ``a, b, c and 5 more``."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def suggestion(text: str, names: Mapping[str, str]) -> str:
    """Ask whether the name with the nearest spelling was meant. It is empty if none is near.

    ``names`` maps each spelling to the name to show.
    """
    near = difflib.get_close_matches(text[:100], names, 1)
    return f"Did you mean {names[near[0]]}?" if near else ""


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, as in ``1 layer`` or ``2 layers``."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[tuple[str, str]]) -> str:
    """Align (label, text) pairs in two columns. A label that equals the one above is left blank."""
    width = max(len(label) for label, _ in rows) + 2
    above = ["", *(label for label, _ in rows)]
    return "\n".join(
        printable(f"{'' if label == previous else label:{width}}{text}")
        for (label, text), previous in zip(rows, above, strict=False)
    )
