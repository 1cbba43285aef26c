"""Renaming the tensors of a diffusers model to the names that ComfyUI uses.

ComfyUI's loader also renames them, but it drops their scales, and it cannot fuse q, k and v that
each have their own scale.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..model.joined import stacked
from ..model.weights import Weight


class Scheme(NamedTuple):
    """The mapping between ComfyUI's names and diffusers' names for one architecture."""

    marker: str
    """The name of a tensor that identifies the diffusers form of this architecture."""
    modules: Mapping[str, Sequence[str]]
    """For each ComfyUI module, the diffusers modules whose rows it stacks, in order.

    ``#`` stands for the number of a block.
    """
    partial: bool = False
    """If true, a name that is not listed is kept. If false, such a name rules out the scheme."""


def _blocks(comfy: str, diffusers: str, modules: Mapping[str, str]) -> dict[str, list[str]]:
    """Prefix each entry of ``modules`` with its list of blocks. Spaces separate fused modules."""
    return {
        f"{comfy}.#.{module}": [f"{diffusers}.#.{part}" for part in parts.split()]
        for module, parts in modules.items()
    }


def _embedder(comfy: str, first: str, second: str, diffusers: str) -> dict[str, list[str]]:
    linear = f"time_text_embed.{diffusers}_embedder.linear_"
    return {f"{comfy}.{first}": [f"{linear}1"], f"{comfy}.{second}": [f"{linear}2"]}


def _two_streams(image: str, text: str, names: Sequence[str]) -> dict[str, str]:
    """The modules of a block with an image stream and a text stream, given the prefix of each.

    ``names`` are ComfyUI's names for the modulation, the qkv layer, the output projection, the two
    norms and the two MLP layers, in that order.
    """
    qkv = "attn.to_q attn.to_k attn.to_v"
    added = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
    streams = {
        image: ["norm1.linear", qkv, "attn.to_out.0", "attn.norm_q", "attn.norm_k"],
        text: [
            "norm1_context.linear",
            added,
            "attn.to_add_out",
            "attn.norm_added_q",
            "attn.norm_added_k",
        ],
    }
    for stream, mlp in ((image, "ff"), (text, "ff_context")):
        streams[stream] += [f"{mlp}.net.0.proj", f"{mlp}.net.2"]
    return {
        prefix + name: part
        for prefix, parts in streams.items()
        for name, part in zip(names, parts, strict=True)
    }


_FINAL_MODULATION = "final_layer.adaLN_modulation.1"
_FINAL = {"final_layer.linear": ["proj_out"], _FINAL_MODULATION: ["norm_out.linear"]}
_FLUX_STREAM = (
    "mod.lin",
    "attn.qkv",
    "attn.proj",
    "attn.norm.query_norm",
    "attn.norm.key_norm",
    "mlp.0",
    "mlp.2",
)
_FLUX_SINGLE = {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_FLUX = {
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    **_embedder("time_in", "in_layer", "out_layer", "timestep"),
    **_embedder("vector_in", "in_layer", "out_layer", "text"),
    **_embedder("guidance_in", "in_layer", "out_layer", "guidance"),
    **_blocks("double_blocks", "transformer_blocks", _two_streams("img_", "txt_", _FLUX_STREAM)),
    **_blocks("single_blocks", "single_transformer_blocks", _FLUX_SINGLE),
    **_FINAL,
}
_SD3_STREAM = (
    "adaLN_modulation.1",
    "attn.qkv",
    "attn.proj",
    "attn.ln_q",
    "attn.ln_k",
    "mlp.fc1",
    "mlp.fc2",
)
_SD3_BLOCK = _two_streams("x_block.", "context_block.", _SD3_STREAM) | {
    "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
    "x_block.attn2.proj": "attn2.to_out.0",
    "x_block.attn2.ln_q": "attn2.norm_q",
    "x_block.attn2.ln_k": "attn2.norm_k",
}
_SD3 = {
    "context_embedder": ["context_embedder"],
    "x_embedder.proj": ["pos_embed.proj"],
    "pos_embed": ["pos_embed.pos_embed"],
    **_embedder("t_embedder.mlp", "0", "2", "timestep"),
    **_embedder("y_embedder.mlp", "0", "2", "text"),
    **_blocks("joint_blocks", "transformer_blocks", _SD3_BLOCK),
    **_FINAL,
}
_Z_ATTENTION = {
    "attention.qkv": "attention.to_q attention.to_k attention.to_v",
    "attention.out": "attention.to_out.0",
    "attention.q_norm": "attention.norm_q",
    "attention.k_norm": "attention.norm_k",
}
_Z_IMAGE = {
    "x_embedder": ["all_x_embedder.2-1"],
    "final_layer.linear": ["all_final_layer.2-1.linear"],
    _FINAL_MODULATION: ["all_final_layer.2-1.adaLN_modulation.1"],
    **_blocks("layers", "layers", _Z_ATTENTION),
    **_blocks("noise_refiner", "noise_refiner", _Z_ATTENTION),
    **_blocks("context_refiner", "context_refiner", _Z_ATTENTION),
}
SCHEMES = (
    Scheme("noise_refiner.0.attention.to_k.weight", _Z_IMAGE, partial=True),
    Scheme("pos_embed.proj.weight", _SD3),
    Scheme("x_embedder.weight", _FLUX),
)


class Renamed(NamedTuple):
    weights: dict[str, Weight]
    sources: dict[str, list[str]]
    """For each new name, the old names of the tensors that it was made from."""


def has_diffusers_names(names: Collection[str]) -> bool:
    """A quick test of whether ``to_comfy_names`` might rename a model with these tensors."""
    return any(scheme.marker in names for scheme in SCHEMES)


def to_comfy_names(weights: Mapping[str, Weight]) -> Renamed | None:
    """Rename and fuse the weights. Returns None unless the whole model fits one of the schemes."""
    scheme = next((scheme for scheme in SCHEMES if scheme.marker in weights), None)
    sources = _group(weights, scheme) if scheme else None
    if not sources or not any("blocks." in name or "layers." in name for name in sources):
        return None
    renamed = {}
    for name, parts in sources.items():
        pieces = [(weights[part], _all_rows(weights[part])) for part in parts]
        if _swaps_halves(parts[0], weights):
            whole, rows = pieces[0]
            pieces = [(whole, rows[len(rows) // 2 :]), (whole, rows[: len(rows) // 2])]
        if len(pieces) == 1:
            renamed[name] = pieces[0][0]
            continue
        row_shapes = {weight.shape[1:] for weight, rows in pieces if rows and weight.floating}
        if len(row_shapes) != 1:
            return None
        renamed[name] = stacked(pieces)
    return Renamed(renamed, sources)


def _all_rows(weight: Weight) -> range:
    return range(weight.shape[0] if weight.shape else 0)


def _group(weights: Mapping[str, Weight], scheme: Scheme) -> dict[str, list[str]] | None:
    """For each new name, the old names to stack in order, or None if the scheme does not fit."""
    places = {
        part: (comfy, position)
        for comfy, parts in scheme.modules.items()
        for position, part in enumerate(parts)
    }
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    expected_counts = {}
    for name in weights:
        module, ending = re.split(r"(?=\.(?:weight|bias)$)|$", name, maxsplit=1)
        block = re.match(r"(\w+)\.(\d+)(\..*)", module)
        template = f"{block[1]}.#{block[3]}" if block else module
        if template in places:
            comfy, position = places[template]
            if comfy.endswith(("query_norm", "key_norm")):
                ending = ".scale"  # Flux's own files use this name, and every release reads it.
            new_name = comfy.replace("#", block[2] if block else "") + ending
            groups[new_name][position] = name
            expected_counts[new_name] = len(scheme.modules[comfy])
        elif scheme.partial:
            groups[name][0] = name
            expected_counts[name] = 1
        else:
            return None
    if any(len(parts) != expected_counts[name] for name, parts in groups.items()):
        return None
    return {name: [parts[position] for position in sorted(parts)] for name, parts in groups.items()}


def _swaps_halves(name: str, weights: Mapping[str, Weight]) -> bool:
    """Whether the two halves of this tensor's rows must be swapped.

    In a modulation layer with no gate, diffusers puts the scale before the shift, and ComfyUI puts
    the shift first.
    """
    block, _, rest = name.partition(".norm1_context.linear.")
    last_of_sd3 = (
        rest
        and "pos_embed.proj.weight" in weights
        and f"{block}.attn.to_add_out.weight" not in weights
    )
    return bool(last_of_sd3) or name.startswith("norm_out.linear.")
