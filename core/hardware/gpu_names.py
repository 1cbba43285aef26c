"""Identifying a GPU by its name, as people and drivers write it."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..base.errors import WeightpressError
from ..base.text import brief
from .gpus import Gpu, amd_gpu, apple_gpu, nvidia_gpu


class _Model(NamedTuple):
    pattern: str
    """It matches whole words of the name, in which numbers and letters are separate words."""
    architecture: tuple[int, int] | str
    """A CUDA compute capability, an AMD architecture, or the maker's name."""
    gibibytes: int | None = None
    """None if the model is sold with several sizes, or shares main memory."""
    in_laptop: int | None = None
    is_unified: bool = False


_TURING, _AMPERE, _ADA, _BLACKWELL = (7, 5), (8, 6), (8, 9), (12, 0)
_MODELS = (
    _Model(r"apple|mac\w*|mps|m [1-9]", "apple", is_unified=True),
    _Model(r"gb 10|(dgx )?spark", (12, 1), is_unified=True),
    _Model(r"80[456]0 s|strix halo|ai max|[78][468-9]0 m", "gfx11", is_unified=True),
    _Model(r"(rtx )?pro \d+( blackwell)?|blackwell", _BLACKWELL),
    _Model(r"ada", _ADA),
    _Model(r"5090 d v 2", _BLACKWELL, 24),
    _Model(r"5090", _BLACKWELL, 32, 24),
    _Model(r"5080", _BLACKWELL, 16, 16),
    _Model(r"5070 ti", _BLACKWELL, 16, 12),
    _Model(r"5070", _BLACKWELL, 12),
    _Model(r"5060 ti", _BLACKWELL),
    _Model(r"50[56]0", _BLACKWELL, 8, 8),
    _Model(r"4090", _ADA, 24, 16),
    _Model(r"4080", _ADA, 16, 12),
    _Model(r"4070 ti (super|s)", _ADA, 16),
    _Model(r"4070", _ADA, 12, 8),
    _Model(r"4060 ti", _ADA),
    _Model(r"4060", _ADA, 8, 8),
    _Model(r"4050", _ADA, 6, 6),
    _Model(r"l 40( s)?", _ADA, 48),
    _Model(r"l 4", _ADA, 24),
    _Model(r"3090", _AMPERE, 24),
    _Model(r"3080 ti", _AMPERE, 12, 16),
    _Model(r"3080", _AMPERE),
    _Model(r"3070|3060 ti", _AMPERE, 8, 8),
    _Model(r"3060", _AMPERE, 12, 6),
    _Model(r"3050 ti|2050", _AMPERE, 4, 4),
    _Model(r"3050", _AMPERE),
    _Model(r"a (40|6000)", _AMPERE, 48),
    _Model(r"a (10( g)?|5[05]00)", _AMPERE, 24, 16),
    _Model(r"a 4000", _AMPERE, 16, 8),
    _Model(r"a [1-4][05]00", _AMPERE),
    _Model(r"a ([18]00|30)", (8, 0)),
    _Model(r"g?h ([128]00|20)", (9, 0)),
    _Model(r"g?b [123]00", (10, 0)),
    _Model(r"titan rtx", _TURING, 24),
    _Model(r"2080 ti", _TURING, 11),
    _Model(r"20[78]0|2060 (super|s)", _TURING, 8, 8),
    _Model(r"2060|1660", _TURING, 6, 6),
    _Model(r"16[35]0", _TURING, 4, 4),
    _Model(r"t 4", _TURING, 16),
    _Model(r"quadro rtx|mx [45]50|t ([456]|10|12|20)00", _TURING),
    _Model(r"v 100|titan v", (7, 0)),
    _Model(r"1080 ti", (6, 1), 11),
    _Model(r"10[78]0", (6, 1), 8, 8),
    _Model(r"p 40", (6, 1), 24),
    _Model(r"10[356]0|p 100", (6, 1)),
    _Model(r"r 9700", "gfx12", 32),
    _Model(r"9070 gre", "gfx12", 12),
    _Model(r"9070", "gfx12", 16),
    _Model(r"90\d0", "gfx12"),
    _Model(r"w 7\d00", "gfx11"),
    _Model(r"7900 xtx", "gfx11", 24),
    _Model(r"7900 xt", "gfx11", 20),
    _Model(r"7900 (gre|m)|7800 xt|7800(?! m)|7600 xt", "gfx11", 16),
    _Model(r"7700 xt|7800 m", "gfx11", 12),
    _Model(r"7600|7700 s", "gfx11", 8, 8),
    _Model(r"7\d[05]0", "gfx11"),
    _Model(r"6[89][05]0(?! [ms])", "gfx10", 16),
    _Model(r"67[05]0 xt", "gfx10", 12),
    _Model(r"6700(?! s)", "gfx10", 10, 10),
    _Model(r"66[05]0|5700", "gfx10", 8, 8),
    _Model(r"b 580", "intel", 12),
    _Model(r"b 570", "intel", 10),
    _Model(r"a (580|750)", "intel", 8),
    _Model(r"intel|arc", "intel"),
    _Model(r"rx|radeon|amd", "gfx10"),
)
"""The first match wins."""
_MEMORY = re.compile(r"(?<![\d.,])(\d{1,3}(?:[.,]\d+)?) ?g(?:i?b)?(?![a-z])", re.I)
_LAPTOP = re.compile(r"\b(laptop|mobile|notebook|max q)\b")


def as_gpu(given: Gpu | str | None) -> Gpu | None:
    """The GPU that an option names, or None if the option is not set."""
    return (named_gpu(given) if given.strip() else None) if isinstance(given, str) else given


def named_gpu(given: str) -> Gpu:
    """Look up a GPU by model (``RTX 3060``) or by architecture (``sm_89``, ``gfx1100``).

    A size in the name, as in ``RTX 4060 Ti 16GB``, overrules the model's. A GPU that is not in the
    table is accepted only with its size, and no format counts as native on it.
    """
    name = " ".join(given.split())
    size = _MEMORY.search(name)
    text = re.sub(r"\((tm|r)\)", " ", _MEMORY.sub(" ", name).lower()).strip(" ,()")
    memory = round(float(size[1].replace(",", ".")) * 2**30) if size else None
    if match := re.fullmatch(r"(?:sm[ _-]?)?(1?\d)\.?(\d)", text):
        capability = int(match[1]), int(match[2])
        return nvidia_gpu(f"SM {match[1]}.{match[2]}", capability)._replace(memory=memory)
    if re.fullmatch(r"gfx\w+", text):
        return amd_gpu(name, text)._replace(memory=memory)
    words = " ".join(re.findall(r"[a-z]+|\d+", text))
    if (model := _model_in(words)) is None:
        if memory:
            return Gpu(name, frozenset(), "weightpress does not know it.", memory=memory)
        remedy = (
            "Add its memory, as in 'Name 16GB', or name a model such as 'RTX 3060', 'RX 7900 XT' "
            "or 'Apple M3 24GB'."
        )
        raise WeightpressError(f"The GPU {brief(given)} is unknown.", remedy)
    usual = model.in_laptop if _LAPTOP.search(words) else model.gibibytes
    if isinstance(model.architecture, tuple):
        gpu = nvidia_gpu(name, model.architecture)
    elif model.architecture == "apple":
        gpu = apple_gpu(name)
    else:
        gpu = amd_gpu(name, model.architecture)  # No format is native on an unknown architecture.
    return gpu._replace(memory=memory or (usual and usual << 30), is_unified=model.is_unified)


def _model_in(words: str) -> _Model | None:
    words = re.sub(r"\bti ?super\b", "ti super", words)
    is_amd = re.search(r"\b(rx|radeon|amd)\b", words)
    for model in _MODELS:
        is_other_maker = is_amd and not str(model.architecture).startswith("gfx")
        if not is_other_maker and re.search(rf"\b(?:{model.pattern})\b", words):
            return model
    return None
