"""The parts of an all-in-one file, each under the names that its own stock loader expects."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection

from .prefixes import diffusion_model_names, model_prefix

DIFFUSION_MODEL = "diffusion_model"
_PARTS = {
    r"(vae|first_stage_model)\.": "vae",
    r"(cond_stage_model|conditioner\.embedders\.0)\.transformer\.": "clip_l",
    r"cond_stage_model\.model\.": "clip_h",
    r"conditioner\.embedders\.[01]\.model\.": "clip_g",
    r"(?=audio_vae\.|vocoder\.)": "audio_vae",
    r"(?=text_embedding_projection\.)": "text_embedding_projection",
}
"""Maps a prefix, as a regular expression, to its part. The prefix is removed from the names."""
_ENCODER = re.compile(r"text_encoders\.(\w+)\.transformer\.")
_TOKENIZER = re.compile(r"text_encoders\.(?:(\w+)\.)?(spiece_model|tekken_model|tokenizer_json)")


def parts_in(names: Collection[str]) -> dict[str, dict[str, str]]:
    """Map each part to the new names of its tensors. A file of one model gives an empty dict."""
    if not model_prefix(names):
        return {}
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    parts[DIFFUSION_MODEL] = diffusion_model_names(names)
    for name in names:
        if name in parts[DIFFUSION_MODEL]:
            continue
        if encoder := _ENCODER.match(name):
            parts[encoder[1]][name] = name[encoder.end() :]
        for prefix, part in _PARTS.items():
            if match := re.match(prefix, name):
                parts[part][name] = name[match.end() :]
    encoders = [part for part, own in parts.items() if _ENCODER.match(next(iter(own), ""))]
    for tokenizer in filter(None, map(_TOKENIZER.fullmatch, names)):
        for part in encoders:
            if tokenizer[1] == part or not (tokenizer[1] or part.startswith("clip_")):
                parts[part][tokenizer[0]] = tokenizer[2]
    return dict(parts) if len(parts) > 1 else {}
