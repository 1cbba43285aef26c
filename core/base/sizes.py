"""Parsing and formatting sizes such as ``5GB``."""

from __future__ import annotations

import re

from .errors import WeightpressError

_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d*|,\d\d?)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Return the bytes in a size such as ``5GB`` (5 * 10^9), ``5GiB`` (5 * 2^30) or ``5000``."""
    count = 0
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = round(float(number.replace(",", ".")) * (1024 if binary else 1000) ** power)
    if count < 1:
        raise WeightpressError(f"{size!r} is not a size.", "Write it like 5GB, 500MB or 2GiB.")
    return count


def format_size(count: int, round_up: bool = False) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            if round_up:  # To the next hundredth of the unit.
                count += -count % (size // 100)
            return f"{count / size:.2f} {unit}"
    return f"{count} B"
