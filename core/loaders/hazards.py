"""The kinds of model for which ComfyUI's stock loader silently drops the scales."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..weights.weights import Weight


class Hazard(NamedTuple):
    """A kind of model whose stock loader loses the scales of some or all layers."""

    cause: str
    applies: Callable[[Mapping[str, Weight]], bool]
    layers: re.Pattern[str] = re.compile("")
    """Matches the names of the affected layers. The default matches every name."""

    @property
    def kind(self) -> str:
        return "diffusers_names" if self.cause == _RENAMED else "loader_ignores_scales"


def _has(*patterns: str) -> Callable[[Mapping[str, Weight]], bool]:
    """Make a test that passes if every pattern matches at least one tensor name."""
    searches = [re.compile(pattern).search for pattern in patterns]
    return lambda weights: all(any(map(search, weights)) for search in searches)


def _is_small_t5(weights: Mapping[str, Weight]) -> bool:
    last = weights.get("encoder.block.23.layer.1.DenseReluDense.wi_1.weight")
    large_or_xl = last is not None and last.shape[:1] in ((2816,), (5120,))
    has_24_blocks = any(name.startswith("encoder.block.23.") for name in weights)
    is_t5 = any(name.startswith("encoder.block.0.") for name in weights)
    return is_t5 and (large_or_xl or not has_24_blocks)


_RENAMED = "has diffusers names, and ComfyUI drops the scales as it renames and fuses its layers"
HAZARDS = (
    Hazard(
        "is a CLIP text encoder, and ComfyUI's loader for those ignores scales",
        _has(r"^(text_model\.encoder\.layers|transformer\.resblocks)\.\d|\.0\.mixer\.Wqkv\."),
    ),
    Hazard("is a T5 smaller than XXL, and ComfyUI's loader for those ignores scales", _is_small_t5),
    Hazard(
        "is a VAE, and ComfyUI's loader for those ignores scales",
        _has(r"^decoder\.(conv_in|conv1|up_blocks|upsamples)\."),
        re.compile(r"^(en|de)coder\."),
    ),
    Hazard(
        "is a ControlNet, and ComfyUI's loader for those ignores scales",
        _has(r"^(control_model|zero_convs|controlnet_\w+|after_proj_list|control_img_in)\."),
    ),
    Hazard(
        _RENAMED,
        # This is Z-Image. ComfyUI renames only some of its layers.
        _has(r"(^|\.)layers\.\d+\.attention\.to_[qkv]\."),
        re.compile(r"\.attention\.to_|all_x_embedder|all_final_layer"),
    ),
    Hazard(_RENAMED, _has(r"(^|\.)(single|joint)_transformer_blocks\.\d+\.attn\.to_[qkv]\.")),
    Hazard(
        _RENAMED,
        _has(
            r"(^|\.)transformer_blocks\.\d+\.attn1?\.to_[qkv]\.",
            r"(^|\.)(x_embedder\.weight|context_embedder\.weight|pos_embed\.proj\.)",
        ),
    ),
    Hazard(_RENAMED, _has(r"^down_blocks\.\d+\.(attentions|resnets)\.")),
)


def misread_layers(weights: Mapping[str, Weight]) -> tuple[Hazard, list[str]] | None:
    """The first hazard that affects any quantized layer, and the names of the affected layers."""
    layers = [name for name, weight in weights.items() if weight.format.quantized]
    if not layers:
        return None
    for hazard in HAZARDS:
        if hazard.applies(weights):
            affected = [name for name in layers if hazard.layers.search(name)]
            if affected:
                return hazard, affected
    return None
