"""The memory of a GPU that is known only by its name."""

from __future__ import annotations

import re

_GIBIBYTES = {
    r"5090": 32,
    r"[34]090|7900 ?xtx": 24,
    r"7900 ?xt": 20,
    r"[45]080|5070 ?ti|4070 ?ti ?super|9070|7800|7900|6[89]\d0": 16,
    r"3060 ?ti": 8,
    r"[45]070|3060|3080 ?ti|[67]700|b580": 12,
    r"[12]080 ?ti": 11,
    r"3080": 10,
    r"[45]060|[35]050|[123]070|[12]080|2060 ?super|[67]600|9060": 8,
    r"[12]060|1660": 6,
}
"""The first match wins. A model that is sold with several sizes has its usual one."""


def memory_in(name: str) -> int | None:
    """In bytes. A size in the name, as in ``RTX 4060 Ti 16GB``, overrules the model's."""
    if size := re.search(r"\b(\d{1,3}) ?gi?b\b", name, re.I):
        return int(size[1]) << 30
    if re.search(r"laptop|mobile", name, re.I):  # Those have less than the model that they name.
        return None
    sizes = (size for model, size in _GIBIBYTES.items() if re.search(model, name, re.I))
    return next((size << 30 for size in sizes), None)
