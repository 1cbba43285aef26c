"""Finding the layer that a LoRA's module name refers to, for any trainer and any prefix.

Names are compared with every dot replaced by ``_``, because kohya's names do not distinguish them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path

from ..architectures.prefixes import PREFIXES
from ..base.errors import WeightpressError
from ..base.text import some
from ..weights.weights import Weight
from .aliases import Piece, Place, aliases

_MODEL = ""
"""The key of a file's main model. Its text encoders have keys such as ``clip_l``."""
_MODEL_PREFIX = re.compile(
    r"lora_(?:prior_)?unet_+|(?:lora_transformer|lycoris|base_model_model|transformer|unet"
    r"|(?:model_)?diffusion_model|model)_"
)
_NUMBERED = re.compile(r"(?:lora_(?:prior_)?te([123]?)_|text_encoder(?:_([23]))?\.)(.*)", re.DOTALL)
_NAMED = re.compile(r"text_encoders\.(?:(\w+)\.)?transformer\.(.*)", re.DOTALL)
_ENCODERS = {"1": ("clip_l", "clip_h", "clip_g"), "2": ("clip_g", "t5xxl"), "3": ("t5xxl",)}
"""The candidates for a trainer's first, second and third text encoder, best first."""
_BUNDLED = {
    "cond_stage_model.transformer.": "clip_l",
    "conditioner.embedders.0.transformer.": "clip_l",
    "cond_stage_model.model.": "clip_h",
    "conditioner.embedders.0.model.": "clip_g",
    "conditioner.embedders.1.model.": "clip_g",
}
_NOT_THE_MODEL = re.compile(
    r"(vae|first_stage_model|audio_vae|vocoder|text_encoders|conditioner|cond_stage_model)\."
)
_SYNONYMS = {
    "_processor_to_": "_to_",
    "_processor_qkv_lora1": "_img_attn_qkv",
    "_processor_qkv_lora2": "_txt_attn_qkv",
    "_processor_proj_lora1": "_img_attn_proj",
    "_processor_proj_lora2": "_txt_attn_proj",
    "_processor_qkv": "_linear1_qkv",
    "_processor_proj": "_linear2",
    "_to_out_0": "_to_out",
    "_mod_linear": "_mod_lin",
    "_modulation_linear": "_modulation_lin",
    "_mlp_fc1": "_mlp_0",
    "_mlp_fc2": "_mlp_2",
}


def for_text_encoder(module: str) -> bool:
    return bool(_NUMBERED.fullmatch(module) or _NAMED.fullmatch(module))


class Modules:
    """An index of a checkpoint's layers by every name that a LoRA may use for them."""

    def __init__(self, weights: Mapping[str, Weight], lora: Path) -> None:
        self._lora = lora
        self._index: dict[str, dict[str, set[Place]]] = defaultdict(lambda: defaultdict(set))
        for part, root, names in _parts(list(weights)):
            layers = dict(_layer(name, root, weights[name]) for name in names)
            places: dict[str, Place] = {module: (piece,) for module, piece in layers.items()}
            for module, place in (dict(aliases(layers, weights)) | places).items():
                self._index[part][_flat(module)].add(place)

    def find(self, module: str) -> Place:
        """The channels that a LoRA's module name refers to. Empty if there is no such layer."""
        for part, name in self._readings(module):
            places = self._index.get(part, {}).get(name, ())
            if len(places) > 1:
                cause = f"it could mean {some(sorted(place[0].weight for place in places))}."
                raise WeightpressError(cause, "Use a file with one model.", self._lora, module)
            if places:
                return next(iter(places))
        return ()

    def _readings(self, module: str) -> Iterator[tuple[str, str]]:
        """Each (model in the file, flattened layer name) that the name could mean, best first."""
        encoders = [part for part in self._index if part != _MODEL]
        if named := _NAMED.fullmatch(module):
            parts = [named[1]] if named[1] else encoders
            rest = named[2]
        elif numbered := _NUMBERED.fullmatch(module):
            number = numbered[1] or numbered[2] or "1"
            parts = list(_ENCODERS[number])
            if number == "1":
                parts += encoders
            rest = numbered[3]
        else:
            name = _flat(module)
            yield _MODEL, name
            while prefix := _MODEL_PREFIX.match(name):
                name = name[prefix.end() :]
                yield _MODEL, name
            return
        if not encoders:  # The file's main model may itself be a text encoder.
            parts = [_MODEL]
        for part in parts:
            yield part, _flat(rest)


def _flat(module: str) -> str:
    name = module.replace(".", "_").removeprefix("text_model_")
    for spelling, usual in _SYNONYMS.items():
        name = name.replace(spelling, usual)
    return name


def _parts(names: list[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield (model in the file, prefix that a LoRA may leave out, names with that prefix)."""
    roots = dict(_BUNDLED)
    for name in names:
        if (named := _NAMED.fullmatch(name)) and named[1]:
            roots[name[: named.start(2)]] = named[1]
    model = [name for name in names if not _NOT_THE_MODEL.match(name)]
    words = zip(*(name.split(".")[:-1] for name in model if "." in name), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, words)]
    outer = ["".join(f"{word}." for word in shared[:n]) for n in range(len(shared) + 1)]
    candidates = [
        (part, root + inner, names) for root, part in roots.items() for inner in ("", "model.")
    ]
    if any(name.startswith("encoder.lyric_encoder.") for name in model):
        outer.append("decoder.")  # The LoRAs of ACE-Step 1.5 are named within its decoder.
    candidates += [(_MODEL, root, model) for root in dict.fromkeys([*outer, *PREFIXES, "model."])]
    for part, root, among in candidates:
        if under := [name for name in among if name.startswith(root)]:
            yield part, root, under


def _layer(name: str, root: str, weight: Weight) -> tuple[str, Piece]:
    stem = re.sub(r"\.weight$|(?<=norm)\.scale$|(?<=in_proj)_weight$", "", name)
    bias = stem + ("_bias" if name.endswith("in_proj_weight") else ".bias")
    channels = weight.shape[0] if weight.shape else 1
    return stem.removeprefix(root), Piece(name, bias, range(channels))
