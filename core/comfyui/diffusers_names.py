"""Giving a model with diffusers' names the names that ComfyUI would give it as it loads.

The loader does this too, but leaves the scales behind, and cannot fuse q, k and v that have three.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..model.joined import stacked
from ..model.weights import Weight


class Scheme(NamedTuple):
    """Modules by ComfyUI's name, each with the diffusers modules whose rows it stacks, in order.

    ``#`` is a block's number. Where ``partial``, every other name stays as it is.
    """

    tell_by: str
    modules: Mapping[str, Sequence[str]]
    partial: bool = False


def _blocks(ours: str, theirs: str, modules: Mapping[str, str]) -> dict[str, list[str]]:
    return {f"{ours}.#.{k}": [f"{theirs}.#.{m}" for m in v.split()] for k, v in modules.items()}


def _embedder(ours: str, first: str, second: str, theirs: str) -> dict[str, list[str]]:
    linear = f"time_text_embed.{theirs}_embedder.linear_"
    return {f"{ours}.{first}": [f"{linear}1"], f"{ours}.{second}": [f"{linear}2"]}


def _two_streams(image: str, text: str, names: Sequence[str]) -> dict[str, str]:
    """``names`` are ComfyUI's for the modulation, qkv, projection, two norms and two MLP layers."""
    qkv, added = "attn.to_q attn.to_k attn.to_v", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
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
    return {s + name: part for s in streams for name, part in zip(names, streams[s], strict=True)}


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
    """The old names in each new one."""


def has_diffusers_names(names: Collection[str]) -> bool:
    """Whether ``to_comfy_names`` may rename these."""
    return any(scheme.tell_by in names for scheme in SCHEMES)


def to_comfy_names(weights: Mapping[str, Weight]) -> Renamed | None:
    """None unless the whole model is of one of the schemes."""
    scheme = next((scheme for scheme in SCHEMES if scheme.tell_by in weights), None)
    sources = scheme and _group(weights, scheme)
    if not sources or not any("blocks." in name or "layers." in name for name in sources):
        return None
    renamed = {}
    for name, parts in sources.items():
        pieces = [(weights[part], range(sum(weights[part].shape[:1]))) for part in parts]
        if _swaps_halves(parts[0], weights):
            whole, rows = pieces[0]
            pieces = [(whole, rows[len(rows) // 2 :]), (whole, rows[: len(rows) // 2])]
        if len(pieces) > 1 and len({w.shape[1:] for w, rows in pieces if rows and w.floating}) != 1:
            return None
        renamed[name] = pieces[0][0] if len(pieces) == 1 else stacked(pieces)
    return Renamed(renamed, sources)


def _group(weights: Mapping[str, Weight], scheme: Scheme) -> dict[str, list[str]] | None:
    places = {
        part: (ours, at) for ours, parts in scheme.modules.items() for at, part in enumerate(parts)
    }
    found: dict[str, dict[int, str]] = defaultdict(dict)
    wanted = {}
    for name in weights:
        module, ending = re.split(r"(?=\.(?:weight|bias)$)|$", name, maxsplit=1)
        block = re.match(r"(\w+)\.(\d+)(\..*)", module)
        ours, at = places.get(f"{block[1]}.#{block[3]}" if block else module, (None, 0))
        if ours is None and not scheme.partial:
            return None
        if ours and ours.endswith(("query_norm", "key_norm")):
            ending = ".scale"  # As Flux's own files spell it, and as every release reads it.
        new = ours.replace("#", block[2] if block else "") + ending if ours else name
        found[new][at], wanted[new] = name, len(scheme.modules[ours]) if ours else 1
    complete = all(len(parts) == wanted[name] for name, parts in found.items())
    return (
        {n: [parts[at] for at in sorted(parts)] for n, parts in found.items()} if complete else None
    )


def _swaps_halves(name: str, weights: Mapping[str, Weight]) -> bool:
    """Diffusers puts scale before shift in a modulation that no gate follows."""
    block, _, rest = name.partition(".norm1_context.linear.")
    last_of_sd3 = (
        rest
        and "pos_embed.proj.weight" in weights
        and f"{block}.attn.to_add_out.weight" not in weights
    )
    return bool(last_of_sd3) or name.startswith("norm_out.linear.")
