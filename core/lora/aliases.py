"""The names that other libraries use for a model's layers, and for parts of its fused layers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..comfyui.diffusers_names import SCHEMES
from ..model.weights import Weight


class Piece(NamedTuple):
    """A range of a layer's output channels, with the names of the layer's weight and bias."""

    weight: str
    bias: str
    rows: range
    first: int = 0
    """The row of a LoRA's change that is added to the first of these channels."""


Place = tuple[Piece, ...]
"""All the channels that one module name of a LoRA refers to."""
Pieces = Mapping[str, Piece]
Aliases = Iterator[tuple[str, Place]]

_WHOLE = {
    r"double_blocks\.(\d+)\.img_mlp\.0": r"transformer_blocks.\1.ff.linear_in",
    r"double_blocks\.(\d+)\.img_mlp\.2": r"transformer_blocks.\1.ff.linear_out",
    r"double_blocks\.(\d+)\.txt_mlp\.0": r"transformer_blocks.\1.ff_context.linear_in",
    r"double_blocks\.(\d+)\.txt_mlp\.2": r"transformer_blocks.\1.ff_context.linear_out",
    r"single_blocks\.(\d+)\.linear1": r"single_transformer_blocks.\1.attn.to_qkv_mlp_proj",
    r"single_blocks\.(\d+)\.linear2": r"single_transformer_blocks.\1.attn.to_out",
    r"transformer\.resblocks\.(\d+)\.attn\.out_proj": r"encoder.layers.\1.self_attn.out_proj",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_fc": r"encoder.layers.\1.mlp.fc1",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_proj": r"encoder.layers.\1.mlp.fc2",
    r"transformer\.resblocks\.(\d+)\.ln_(\d)": r"encoder.layers.\1.layer_norm\2",
}
"""Aliases of whole layers: diffusers' names for Flux.2, and transformers' names for OpenCLIP."""
_UNET_ENDS = {
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
}
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}


def aliases(layers: Pieces, weights: Mapping[str, Weight]) -> Aliases:
    """Yield other names for these layers, each with the channels that it refers to.

    The keys of ``layers`` are the names in the file, without the prefix and without ``.weight``.
    """
    for name, layer in layers.items():
        for pattern, other in _WHOLE.items():
            if match := re.fullmatch(pattern, name):
                yield match.expand(other), (layer,)
        width = _width(weights[layer.weight])
        if re.fullmatch(r"single_blocks\.\d+\.linear1", name):
            yield f"{name}_qkv", (layer._replace(rows=layer.rows[: 3 * width]),)
        if match := re.fullmatch(r"transformer\.resblocks\.(\d+)\.attn\.in_proj", name):
            names = [f"encoder.layers.{match[1]}.self_attn.{letter}_proj" for letter in "qkv"]
            yield from _split(layer, names, width)
    yield from _transformer(layers, weights)
    yield from _unet(layers)


def _width(weight: Weight) -> int:
    return weight.shape[-1] if weight.shape else 0


def _transformer(layers: Pieces, weights: Mapping[str, Weight]) -> Aliases:
    """Diffusers' names for a model that has ComfyUI's, and the reverse."""
    numbers = {word for name in layers for word in name.split(".") if word.isdecimal()}
    for scheme in SCHEMES:
        table = {
            comfy.replace("#", number): [name.replace("#", number) for name in diffusers]
            for comfy, diffusers in scheme.modules.items()
            for number in (numbers if "#" in comfy else [""])
        }
        if any(name.endswith("qkv") and name in layers for name in table):
            for comfy in table.keys() & layers.keys():
                layer, diffusers = layers[comfy], table[comfy]
                if _swapped(comfy, layers):
                    yield diffusers[0], _halves(layer)
                else:
                    yield from _split(layer, diffusers, _width(weights[layer.weight]))
        elif scheme.marker.removesuffix(".weight") in layers:
            fused = {
                comfy: diffusers
                for comfy, diffusers in table.items()
                if all(name in layers for name in diffusers)
            }
            for comfy, diffusers in fused.items():
                parts = [layers[name] for name in diffusers]
                yield comfy, _halves(parts[0]) if _swapped(comfy, fused) else _stacked(parts)
            if scheme is not SCHEMES[0]:
                return  # SD3 and Flux share block names, so only the first match may apply.


def _swapped(comfy: str, names: Mapping[str, object]) -> bool:
    """Whether diffusers stores the two halves of this layer's rows in the opposite order.

    It puts the scale before the shift in a modulation layer with no gate, except in Z-Image.
    """
    block, modulation, _ = comfy.partition(".adaLN_modulation.1")
    if block == "final_layer":
        return bool(modulation) and "noise_refiner.0.attention.qkv" not in names
    return block.endswith(".context_block") and f"{block}.attn.proj" not in names


def _halves(layer: Piece) -> Place:
    half = len(layer.rows) // 2
    return layer._replace(rows=layer.rows[half:]), layer._replace(rows=range(half), first=half)


def _stacked(parts: Sequence[Piece]) -> Place:
    starts = accumulate((len(part.rows) for part in parts), initial=0)
    return tuple(part._replace(first=start) for part, start in zip(parts, starts, strict=False))


def _split(layer: Piece, names: Sequence[str], width: int) -> Aliases:
    """Divide a fused layer's rows among ``names``: one name, q k v, or q k v and an MLP.

    q has as many rows as the input is wide. k and v share the rest equally, or have as many rows as
    q if an MLP follows them.
    """
    height = len(layer.rows)
    cuts = {1: [], 3: [width, (width + height) // 2], 4: [width, 2 * width, 3 * width]}[len(names)]
    for name, (start, stop) in zip(names, pairwise([0, *cuts, height]), strict=True):
        yield name, (layer._replace(rows=layer.rows[start:stop]),)


def _unet(layers: Pieces) -> Aliases:
    """Diffusers' names for the UNet of SD1.5 or SDXL.

    Diffusers numbers the blocks within each level, and a level ends at a downsampler or upsampler.
    """
    if "input_blocks.0.0" in layers:
        yield from ((new, (layers[old],)) for old, new in _UNET_ENDS.items() if old in layers)
    pattern = re.compile(r"(input_blocks|output_blocks|middle_block)\.(?:(\d+)\.)?(\d)\.(.*)")
    matches = [match for name in layers if (match := pattern.fullmatch(name))]
    ends = {"input_blocks": [0], "output_blocks": [-1]}
    for match in matches:
        if match[4] in ("op", "conv") and match[2]:
            ends.setdefault(match[1], []).append(int(match[2]))
    for match in matches:
        stack, block, member, rest = match.groups()
        if stack == "middle_block":
            level = "mid_block"
            index = int(member) // 2
        elif before := [end for end in ends[stack] if block and end < int(block)]:
            level = f"{'down' if stack == 'input_blocks' else 'up'}_blocks.{len(before) - 1}"
            index = int(block) - max(before) - 1
        else:
            continue
        if rest in ("op", "conv"):
            name = f"{'down' if rest == 'op' else 'up'}samplers.0.conv"
        elif rest in _RESNET:
            name = f"resnets.{index}.{_RESNET[rest]}"
        else:
            name = f"attentions.{index}.{rest}"
        yield f"{level}.{name}", (layers[match[0]],)
