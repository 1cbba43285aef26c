"""The UNet of SD1.5 and SDXL.

diffusers numbers its blocks within each level, and ComfyUI numbers them throughout. So the table
depends on the model's size, which is read from the names in either form.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from .scheme import Modules, Scheme, alike, two_linears, under, within

_ENDS = {
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
    **two_linears("time_embed", "time_embedding", "0 2"),
    **two_linears("label_emb.0", "add_embedding", "0 2"),
}
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_LAYER = alike(
    "norm1 norm2 norm3 ff.net.0.proj ff.net.2 attn1.to_q attn1.to_k attn1.to_v attn1.to_out.0 "
    "attn2.to_q attn2.to_k attn2.to_v attn2.to_out.0"
)
_MOST = 64
"""No UNet has this many blocks or layers in a row, and a higher number would only cost time."""


def unet_scheme(names: Collection[str]) -> Scheme | None:
    """The table for a UNet with these tensors or modules, or None if they are not a UNet's."""
    names = [name for name in names if name.startswith(("down_b", "up_b", "input_b", "output_b"))]

    def numbers(pattern: str) -> set[int]:
        found = {int(match[1]) for name in names if (match := re.match(pattern, name))}
        return {number for number in found if number < _MOST}

    if resnets := numbers(r"down_blocks\.0\.resnets\.(\d{1,2})\."):
        per_level, levels = max(resnets) + 1, len(numbers(r"down_blocks\.(\d{1,2})\."))
        with_attention = numbers(r"up_blocks\.(\d{1,2})\.attentions\.")
    elif blocks := numbers(r"input_blocks\.(\d{1,2})\.") - {0}:
        downsamplers = numbers(r"input_blocks\.(\d{1,2})\.0\.op\b")
        per_level, levels = min(downsamplers, default=max(blocks) + 1) - 1, len(downsamplers) + 1
        attentions = numbers(r"output_blocks\.(\d{1,2})\.1\.(?!conv)")
        with_attention = {block // max(per_level + 1, 1) for block in attentions}
    else:
        return None
    depth = max(numbers(r".*\.transformer_blocks\.(\d{1,2})\."), default=0) + 1
    modules = _table(levels, per_level, with_attention, depth)
    return Scheme("SDXL or SD1.5", "conv_in.weight time_embedding.linear_1.weight", modules)


def _table(levels: int, per_level: int, up_with_attention: set[int], depth: int) -> Modules:
    attention = alike("norm proj_in proj_out")
    for layer in range(depth):
        attention |= within(f"transformer_blocks.{layer}", _LAYER)

    def block(comfy: str, level: str, index: int) -> Modules:
        resnet = under(f"{comfy}.0", f"{level}.resnets.{index}", _RESNET)
        return resnet | under(f"{comfy}.1", f"{level}.attentions.{index}", attention)

    modules = _ENDS | block("middle_block", "mid_block", 0)
    modules |= under("middle_block.2", "mid_block.resnets.1", _RESNET)
    for level in range(levels):
        first, down, up = level * (per_level + 1), f"down_blocks.{level}", f"up_blocks.{level}"
        for index in range(per_level):
            modules |= block(f"input_blocks.{first + index + 1}", down, index)
        for index in range(per_level + 1):
            modules |= block(f"output_blocks.{first + index}", up, index)
        last, member = first + per_level, 2 if level in up_with_attention else 1
        modules[f"input_blocks.{last + 1}.0.op"] = f"{down}.downsamplers.0.conv"
        modules[f"output_blocks.{last}.{member}.conv"] = f"{up}.upsamplers.0.conv"
    return modules
