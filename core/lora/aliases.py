"""The names that other libraries give a model's layers, and parts of its fused layers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..comfyui.diffusers_names import SCHEMES
from ..model.weights import Weight


class Piece(NamedTuple):
    """Some output channels of a layer."""

    weight: str
    bias: str
    rows: range
    first: int = 0
    """Which row of a LoRA's change goes to the first of them."""


Place = tuple[Piece, ...]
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
"""Flux.2 as diffusers names it, and OpenCLIP as transformers does."""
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
    """``layers`` are by their names in the file, without its prefix or ``.weight``."""
    for name, layer in layers.items():
        for pattern, other in _WHOLE.items():
            if match := re.fullmatch(pattern, name):
                yield match.expand(other), (layer,)
        width = (0, *weights[layer.weight].shape)[-1]
        if re.fullmatch(r"single_blocks\.\d+\.linear1", name):
            yield f"{name}_qkv", (layer._replace(rows=layer.rows[: 3 * width]),)
        if match := re.fullmatch(r"transformer\.resblocks\.(\d+)\.attn\.in_proj", name):
            names = [f"encoder.layers.{match[1]}.self_attn.{letter}_proj" for letter in "qkv"]
            yield from _split(layer, names, width)
    yield from _transformer(layers, weights)
    yield from _unet(layers)


def _transformer(layers: Pieces, weights: Mapping[str, Weight]) -> Aliases:
    """Diffusers' names for a model that has ComfyUI's, and the reverse."""
    numbers = {word for name in layers for word in name.split(".") if word.isdecimal()}
    for scheme in SCHEMES:
        table = {
            ours.replace("#", number): [name.replace("#", number) for name in theirs]
            for ours, theirs in scheme.modules.items()
            for number in (numbers if "#" in ours else [""])
        }
        if any(name.endswith("qkv") and name in layers for name in table):
            for ours in table.keys() & layers.keys():
                layer, theirs = layers[ours], table[ours]
                if _swapped(ours, layers):
                    yield theirs[0], _halves(layer)
                else:
                    yield from _split(layer, theirs, (0, *weights[layer.weight].shape)[-1])
        elif scheme.tell_by.removesuffix(".weight") in layers:
            fused = {o: t for o, t in table.items() if all(name in layers for name in t)}
            for ours, theirs in fused.items():
                parts = [layers[name] for name in theirs]
                yield ours, _halves(parts[0]) if _swapped(ours, fused) else _stacked(parts)
            if scheme is not SCHEMES[0]:
                return  # SD3 and Flux spell their blocks alike.


def _swapped(ours: str, names: Mapping[str, object]) -> bool:
    """Diffusers puts scale before shift in a modulation that no gate follows, except Z-Image's."""
    block, found, _ = ours.partition(".adaLN_modulation.1")
    if block == "final_layer":
        return bool(found) and "noise_refiner.0.attention.qkv" not in names
    return block.endswith(".context_block") and f"{block}.attn.proj" not in names


def _halves(layer: Piece) -> Place:
    half = len(layer.rows) // 2
    return layer._replace(rows=layer.rows[half:]), layer._replace(rows=range(half), first=half)


def _stacked(parts: Sequence[Piece]) -> Place:
    starts = accumulate((len(part.rows) for part in parts), initial=0)
    return tuple(part._replace(first=start) for part, start in zip(parts, starts, strict=False))


def _split(layer: Piece, names: Sequence[str], width: int) -> Aliases:
    """q is as wide as the input. k and v share the rest, unless an MLP's rows follow them."""
    height = len(layer.rows)
    cuts = {1: [], 3: [width, (width + height) // 2], 4: [width, 2 * width, 3 * width]}[len(names)]
    for name, (start, stop) in zip(names, pairwise([0, *cuts, height]), strict=True):
        yield name, (layer._replace(rows=layer.rows[start:stop]),)


def _unet(layers: Pieces) -> Aliases:
    """SD1.5 and SDXL. Diffusers counts blocks by level, and a level ends where the size changes."""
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
            level, at = "mid_block", int(member) // 2
        elif before := [end for end in ends[stack] if block and end < int(block)]:
            level = f"{'down' if stack == 'input_blocks' else 'up'}_blocks.{len(before) - 1}"
            at = int(block) - max(before) - 1
        else:
            continue
        if rest in ("op", "conv"):
            name = f"{'down' if rest == 'op' else 'up'}samplers.0.conv"
        else:
            name = f"resnets.{at}.{_RESNET[rest]}" if rest in _RESNET else f"attentions.{at}.{rest}"
        yield f"{level}.{name}", (layers[match[0]],)
