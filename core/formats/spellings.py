"""The ways in which file names and ComfyUI spell the names of formats."""

from __future__ import annotations

import re
from collections.abc import Collection

from ..base.dtypes import COMPUTE
from ..base.errors import WeightpressError
from ..base.text import brief, suggestion

_COMFYUI = {
    "fp8": "fp8_e4m3 fp8_e4m3fn float8_e4m3fn",
    "fp8-e5m2": "float8_e5m2",
    "int8": "int8_tensorwise int8_rowwise",
    "int8-convrot": "convrot_int8",
    "w4a4": "convrot_w4a4",
    "w4a8": "asym_w4a8_int8",
    **{f"w{bits}a8": f"w{bits}a8_int8" for bits in (3, 5, 6)},
}


def format_named(text: str, names: Collection[str]) -> str:
    """The one of ``names`` that ``text`` means. Case, punctuation and ``scaled`` do not count."""
    known = {_key(other): name for name, others in _COMFYUI.items() for other in others.split()}
    known |= {_key(name): name for name in names}
    if (key := _key(text)) in known:
        return known[key]
    if key in COMPUTE:
        raise WeightpressError(f"{key} is not a quantized format.", "To cast to it, use {cast}.")
    offer = suggestion(key, known) or f"Choose {', '.join(names)}."
    raise WeightpressError(f"{brief(text)} is not a known format. {offer}")


def _key(text: str) -> str:
    return re.sub(r"scaled|[-_ .]", "", text.lower())
