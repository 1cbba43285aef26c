"""Restoring the shapes that ggml loses when stable-diffusion.cpp or llama.cpp writes a model.

ggml has at most four axes, and does not store leading axes of size 1. stable-diffusion.cpp folds
the first two axes of a tensor that has five. ``gguf_shapes.json`` has the true shapes in the models
that ComfyUI loads. It is written by ``tests/fixtures/make_gguf_shapes.py``.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..base.dtypes import Shape

MOST_AXES = 4
_PART = re.compile(
    r"(model\.)?diffusion_model\.|first_stage_model\.|vae\.|net\."
    r"|text_encoders\.\w+\.transformer\.|conditioner\.main_image_encoder\.model\.|"
)
"""The prefix of one model in a file that may hold several. It is empty if there is none."""
_NUMBER = re.compile(r"\d+")
_LEAST_SHARE = 0.75
"""A known model must have this share of the modules in the file."""


class _Model(NamedTuple):
    modules: frozenset[str]
    shapes: Mapping[str, Sequence[Sequence[int]]]
    """The true shapes of this model's tensors, for each kind of tensor that ggml may reshape."""


def kind_of_tensor(name: str) -> str:
    """The name without its model's prefix, and with ``#`` in place of each number."""
    return _NUMBER.sub("#", _PART.sub("", name, count=1))


def modules_of(names: Iterable[str]) -> frozenset[str]:
    """The outer modules that tell one model from another, such as ``blocks.#.ffn``."""
    stems = (re.sub(r"\.(weight|bias|scale)$", "", kind_of_tensor(name)) for name in names)
    return frozenset(".".join(stem.split(".")[:3]) for stem in stems)


@cache
def _models() -> list[_Model]:
    entries = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return [_Model(frozenset(entry["modules"].split()), entry["shapes"]) for entry in entries]


def lost_shapes(stored: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the true shape of each tensor that is known to be stored in another shape."""
    parts = defaultdict(list)
    for name in stored:
        parts[name.removesuffix(_PART.sub("", name, count=1))].append(name)
    lost = {}
    for names in parts.values():
        known = _known_shapes(modules_of(names))
        for name in names:
            bias = stored.get(name.removesuffix("weight") + "bias", ())
            outputs = bias[0] if len(bias) == 1 else None
            shape = _true_shape(stored[name], known.get(kind_of_tensor(name), ()), outputs)
            if shape != stored[name]:
                lost[name] = shape
    return lost


def _known_shapes(modules: frozenset[str]) -> dict[str, Sequence[Sequence[int]]]:
    """Collect the shapes of the known models that resemble this one. The closest model wins."""
    alike = [m for m in _models() if len(modules & m.modules) >= _LEAST_SHARE * len(modules)]
    alike.sort(key=lambda model: len(modules ^ model.modules), reverse=True)
    return {kind: shapes for model in alike for kind, shapes in model.shapes.items()}


def _true_shape(stored: Shape, known: Sequence[Sequence[int]], outputs: int | None) -> Shape:
    """Restore one tensor's shape. ``outputs`` is the length of the layer's bias, if it has one."""
    if 0 in stored or len(stored) > MOST_AXES:
        return stored
    folded, *rest = (1,) * (MOST_AXES - len(stored)) + stored
    unfolded = (outputs, folded // outputs, *rest) if outputs and not folded % outputs else None
    # A convolution has a bias for each index of its first axis, or if transposed of its second.
    may_be_whole = outputs in (stored[:1] if known else stored[:2])
    if unfolded and len(stored) == MOST_AXES and not may_be_whole:
        return unfolded
    if any(len(shape) == len(stored) for shape in known):
        return stored
    for shape in known:
        dropped = len(shape) - len(stored)
        if len(stored) < len(shape) <= MOST_AXES and set(shape[:dropped]) == {1}:
            return (1,) * dropped + stored
        if len(shape) == MOST_AXES + 1 and (unfolded or not folded % shape[1]):
            return unfolded or (folded // shape[1], shape[1], *rest)
    return stored
