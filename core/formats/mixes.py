"""The names of llama.cpp's mixes of GGUF types, such as Q4_K_M."""

from __future__ import annotations

from typing import Literal, NamedTuple

LADDER = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_0")
"""GGUF's types by size. Each has less error than any other type that is no larger."""


class Mix(NamedTuple):
    base: str
    """The type of most layers."""
    size: Literal["s", "m", "l"]

    def above(self, steps: int) -> str:
        return LADDER[LADDER.index(self.base) + steps]


MIXES = {
    "q2_k_s": Mix("q2_k", "s"),
    "q3_k_s": Mix("q3_k", "s"),
    "q3_k_m": Mix("q3_k", "m"),
    "q3_k_l": Mix("q3_k", "l"),
    "q4_k_s": Mix("q4_k", "s"),
    "q4_k_m": Mix("q4_k", "m"),
    "q5_k_s": Mix("q5_k", "s"),
    "q5_k_m": Mix("q5_k", "m"),
}


def base_format(name: str) -> str:
    """The key in ``FORMATS`` for the name of a format or of a mix."""
    return MIXES[name].base if name in MIXES else name
