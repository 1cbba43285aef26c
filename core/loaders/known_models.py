"""The models that were seen to load in stock ComfyUI, for when no ComfyUI can be asked.

``tests/host/make_table.py`` writes ``known_models.json`` from what the real loaders made of each
model's header. An entry lists a model's kinds of layer. A kind is a weight's name with ``#`` in
place of each number, such as ``blocks.#.ffn.#``. So a file matches whatever its number of blocks,
but not if many of its kinds are new. A file that matches may still lack a layer that it needs.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..architectures.layers import in_block, other_part
from ..architectures.prefixes import BUNDLED_ENCODERS, BUNDLED_PARTS, stripped_prefix
from ..base.dtypes import Shape
from .verdict import Identity, Survey

UNSCALED, UNUSED = "unscaled", "unused"
"""What an entry says of a kind of layer that cannot be quantized, in place of its role: that the
loader uses the weight but ignores its scale, or that it does not use the weight at all."""
OPTIONAL = re.compile(r"text_projection|logit_scale|lm_head|audio_projector")
"""Parameters that text encoders have, but that many good files leave out."""
_DETECTED_PARTS = ("guidance_in.", "vector_in.")
"""ComfyUI builds each of these only if the file has it."""
_LAYERS = (".weight", "adaln_t_table")
"""How the names of layers end. A pruned MiniMax H3 has that table in place of its embedder."""
_NUMBER = re.compile(r"(?:(?<![^.])|(?<=\.block))\d+(?![^.])")
_LEAST_SHARE = 0.75
"""The kinds that a file and an entry have in common must be this share of the kinds of each."""


class KnownModel(NamedTuple):
    node: str
    models: Mapping[str, list[str]]
    """For each signature that was seen, the names of the models that have it."""
    any_size: bool
    """Whether the loader works out the sizes from the file. Otherwise they must be those seen."""
    layers: Mapping[str, str]
    widths_read: Collection[str]
    steps: Collection[str]
    """What ``steps_of`` found in all of these models."""
    gaps: Collection[str]
    """What ``gaps_in`` found in any of these models. Such a gap is no sign of damage."""


@cache
def entries() -> tuple[str, list[KnownModel]]:
    """The release that was asked, and what it said."""
    table: dict[str, Any] = json.loads(Path(__file__).with_name("known_models.json").read_bytes())
    return table["comfyui"], [
        KnownModel(
            entry["node"],
            entry["models"],
            entry["any_size"],
            {kind: role for role, kinds in entry["layers"].items() for kind in kinds.split()},
            entry["widths_read"],
            entry["steps"].split(),
            entry["gaps"].split(),
        )
        for entry in table["entries"]
    ]


def survey_from_table(shapes: Mapping[str, Shape]) -> Survey | None:
    return _survey(tuple(shapes.items()))


@lru_cache(maxsize=2)
def _survey(named_shapes: tuple[tuple[str, Shape], ...]) -> Survey | None:
    shapes = dict(named_shapes)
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
    is_bundle = entry.node == "UNETLoader" and any(n.startswith(BUNDLED_PARTS) for n in shapes)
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
        lacking=_lacking(entry, kinds),
    )


def layer_kinds(shapes: Mapping[str, Shape]) -> dict[str, str]:
    """The kind of each weight that has two or more dimensions.

    With more than two, the kind ends in their number, as in ``patch_embedding.5D``.
    """
    names = [name for name, shape in shapes.items() if len(shape) > 1 and name.endswith(_LAYERS)]
    kinds = {}
    for name, short in short_names(names).items():
        kind, dimensions = _NUMBER.sub("#", short).removesuffix(".weight"), len(shapes[name])
        kinds[name] = kind if dimensions == 2 else f"{kind}.{dimensions}D"
    return kinds


def needed_layers(kinds: Mapping[str, str], layers: Mapping[str, str]) -> list[str]:
    """The short names, without ``.weight``, of the layers that an entry's model depends on."""
    needed = {kind for kind, role in layers.items() if _is_needed(kind, role)}
    names = short_names(kinds)
    return [names[name].removesuffix(".weight") for name, kind in kinds.items() if kind in needed]


def steps_of(names: Collection[str]) -> set[str]:
    """The layers whose name ends in a number, such as ``blocks.#.ffn.2``, with that number kept.

    They are the steps of a Sequential, which all have one kind.
    """
    split = (name.rpartition(".") for name in names)
    return {f"{_NUMBER.sub('#', parent)}.{last}" for parent, _, last in split if last.isdecimal()}


def gaps_in(names: Collection[str]) -> dict[str, str]:
    """The numbers that are skipped, and the layers that some blocks have and their siblings lack.

    Each key has ``*`` for a skipped number and ``#`` for any other. Its value is the name of one
    such block or layer.
    """
    numbers, holders = defaultdict(set), defaultdict(set)
    for name in names:
        for index, match in enumerate(_NUMBER.finditer(name)):
            stack, rest = name[: match.start()], name[match.end() :]
            numbers[stack].add(match[0])
            if index == 0:
                holders[stack, rest].add(match[0])
    skipped = {
        _NUMBER.sub("#", stack) + "*": stack + str(number)
        for stack, present in numbers.items()
        for number in range(len(present))
        if str(number) not in present
    }
    return skipped | {
        _NUMBER.sub("#", f"{stack}#{rest}"): stack + min(numbers[stack] - present) + rest
        for (stack, rest), present in holders.items()
        if len(present) < len(numbers[stack])
    }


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


def _has_layers_of(entry: KnownModel, present: set[str]) -> bool:
    shared = present & entry.layers.keys()
    if not shared:
        return False
    # A vision tower may be absent, and a VAE may be bundled, without changing the model.
    lacking = [kind for kind in entry.layers.keys() - shared if not _is_optional(kind)]
    if any(in_block(kind.replace("#", "0") + ".weight") for kind in lacking):
        return False
    extra = [kind for kind in present - shared if not other_part(kind)]
    return max(len(lacking), len(extra)) <= len(shared) * (1 / _LEAST_SHARE - 1)


def _lacking(entry: KnownModel, kinds: Mapping[str, str]) -> str | None:
    """A layer or a block that the entry's model needs and the file lacks, or None."""
    names, present = needed_layers(kinds, entry.layers), set(kinds.values())
    absent = [k for k, role in entry.layers.items() if k not in present and _is_needed(k, role)]
    absent += sorted(set(entry.steps) - steps_of(names))
    left_out = tuple(p for p in _DETECTED_PARTS if not any(k.startswith(p) for k in present))
    absent = [re.sub(r"\.\dD$", "", kind) for kind in absent if not kind.startswith(left_out)]
    absent += [name for gap, name in gaps_in(names).items() if gap not in entry.gaps]
    return next(iter(absent), None)


def _is_needed(kind: str, role: str) -> bool:
    return role != UNUSED and not _is_optional(kind) and not OPTIONAL.search(kind)


def _is_optional(kind: str) -> bool:
    return bool(other_part(kind)) and not kind.startswith(BUNDLED_ENCODERS)
