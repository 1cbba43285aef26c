"""The models that were seen to load in stock ComfyUI, for when no ComfyUI can be asked.

``table.json`` is written by ``tests/host/make_table.py``, from what the real loaders made of each
model's header. A model is known by its kinds of layer: the names of its weights, with ``#`` for
each number. So a fine-tune or a pruned model matches, and a model with new layers does not.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..base.dtypes import Shape
from .layers import in_block, other_part
from .prefixes import BUNDLED_ENCODERS, stripped_prefix
from .verdict import Identity, Survey

UNSCALED, UNUSED = "unscaled", "unused"
"""Besides the roles, an entry has these two words for a kind of layer."""
_NUMBER = re.compile(r"(?:(?<![^.])|(?<=\.block))\d+(?![^.])")
_LEAST_SHARE = 0.75
"""A file must have this share of an entry's kinds of layer, and the entry this share of its."""


class Entry(NamedTuple):
    node: str
    models: Mapping[str, list[str]]
    """For each signature that was seen, the names of the models that have it."""
    any_size: bool
    """Whether the loader works out the sizes from the file. Otherwise they must be those seen."""
    layers: Mapping[str, str]
    widths_read: Collection[str]


@cache
def entries() -> tuple[str, list[Entry]]:
    """The release that was asked, and what it said."""
    table: dict[str, Any] = json.loads(Path(__file__).with_name("table.json").read_bytes())
    return table["comfyui"], [
        Entry(
            entry["node"],
            entry["models"],
            entry["any_size"],
            {kind: role for role, kinds in entry["layers"].items() for kind in kinds.split()},
            entry["widths_read"],
        )
        for entry in table["entries"]
    ]


def survey_from_table(shapes: Mapping[str, Shape]) -> Survey | None:
    kinds = layer_kinds(shapes)
    present = set(kinds.values())
    release, table = entries()
    matches = [entry for entry in table if _has_layers_of(entry, present)]
    signature = signature_of(shapes) if matches else ""
    matches = [entry for entry in matches if entry.any_size or signature in entry.models]
    if not matches:
        return None
    entry = min(matches, key=lambda e: (len(present ^ e.layers.keys()), signature not in e.models))
    seen = {name: entry.layers.get(kind) for name, kind in kinds.items()}
    models = entry.models.get(signature) or [m for some in entry.models.values() for m in some]
    is_bundle = entry.node == "UNETLoader" and any(map(_is_bundled, shapes))
    node = "CheckpointLoaderSimple" if is_bundle else entry.node
    roles: dict[str, Any] = {k: v for k, v in seen.items() if v not in (None, UNSCALED, UNUSED)}
    return Survey(
        Identity(node, " or ".join(dict.fromkeys(models)), "table", release),
        roles,
        unscaled={name for name, role in seen.items() if role == UNSCALED},
        unused={name for name, role in seen.items() if role == UNUSED},
        widths_read={
            name for name, short in short_names(kinds).items() if short in entry.widths_read
        },
    )


def layer_kinds(shapes: Mapping[str, Shape]) -> dict[str, str]:
    """The kind of each weight with two or more dimensions. It gives that number if it is more."""
    names = [name for name, shape in shapes.items() if len(shape) > 1 and name.endswith(".weight")]
    kinds = {}
    for name, short in short_names(names).items():
        kind, dimensions = _NUMBER.sub("#", short).removesuffix(".weight"), len(shapes[name])
        kinds[name] = kind if dimensions == 2 else f"{kind}.{dimensions}D"
    return kinds


def signature_of(shapes: Mapping[str, Shape]) -> str:
    """What tells apart the models that have the same kinds of layer.

    That is the number of blocks, and the tallest matrix, which in a text encoder is the vocabulary.
    """
    own = [name for name in layer_kinds(shapes) if not other_part(name)]
    depth = max((int(number) for name in own for number in _NUMBER.findall(name)[:1]), default=-1)
    tallest = max((shapes[name] for name in own), default=())
    return f"{depth + 1} blocks, {'x'.join(map(str, tallest))}"


def short_names(names: Collection[str]) -> dict[str, str]:
    """Each name as the loader sees it, without the diffusion model's prefix."""
    prefix = next(filter(None, map(stripped_prefix, names)), "")
    return {name: name.removeprefix(prefix) for name in names}


def _is_bundled(name: str) -> bool:
    return name.startswith((*BUNDLED_ENCODERS, "vae.", "first_stage_model."))


def _has_layers_of(entry: Entry, present: set[str]) -> bool:
    shared = present & entry.layers.keys()
    if not shared:
        return False
    # A vision tower may be absent, and a VAE may be bundled, without changing the model.
    lacking = [kind for kind in entry.layers.keys() - shared if not _is_optional(kind)]
    if any(in_block(kind.replace("#", "0") + ".weight") for kind in lacking):
        return False
    extra = [kind for kind in present - shared if not other_part(kind)]
    return max(len(lacking), len(extra)) <= len(shared) * (1 / _LEAST_SHARE - 1)


def _is_optional(kind: str) -> bool:
    return bool(other_part(kind)) and not kind.startswith(BUNDLED_ENCODERS)
