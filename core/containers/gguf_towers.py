"""Joining a text encoder with its vision tower, which llama.cpp keeps in an ``mmproj`` file."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path

from ..disk.tensors import Tensor
from .gguf_tensors import in_float32, reshaped, shape_of, stacked_rows, transposed_runs
from .gguf_text_encoders import Tensors, in_language_model, translated, without_added_one

_QWEN = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.blk.#.attn_qkv": "visual.blocks.#.attn.qkv",
    "v.blk.#.attn_out": "visual.blocks.#.attn.proj",
    **{f"v.blk.#.ln{n}": f"visual.blocks.#.norm{n}" for n in "12"},
}
_QWEN_25 = _QWEN | {
    **{f"v.blk.#.ffn_{x}": f"visual.blocks.#.mlp.{x}_proj" for x in ("gate", "up", "down")},
    "v.post_ln": "visual.merger.ln_q",
    "mm.#": "visual.merger.mlp.#",
}
_QWEN_35 = _QWEN | {
    "v.position_embd": "visual.pos_embed",
    "v.blk.#.ffn_up": "visual.blocks.#.mlp.linear_fc1",
    "v.blk.#.ffn_down": "visual.blocks.#.mlp.linear_fc2",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
_QWEN_3 = _QWEN_35 | {
    "v.deepstack.#.norm": "visual.deepstack_merger_list.#.norm",
    **{f"v.deepstack.#.fc{n}": f"visual.deepstack_merger_list.#.linear_fc{n}" for n in "12"},
}
_SIGLIP_BLOCK = "vision_model.encoder.layers.#"
_GEMMA_3 = {
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    **{f"v.blk.#.attn_{x}": f"{_SIGLIP_BLOCK}.self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
    **{f"v.blk.#.ln{n}": f"{_SIGLIP_BLOCK}.layer_norm{n}" for n in "12"},
    "v.blk.#.ffn_up": f"{_SIGLIP_BLOCK}.mlp.fc1",
    "v.blk.#.ffn_down": f"{_SIGLIP_BLOCK}.mlp.fc2",
    "v.post_ln": "vision_model.post_layernorm",
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
TOWERS = {"qwen2vl": _QWEN_25, "qwen3vl": _QWEN_3, "qwen35": _QWEN_35, "gemma3": _GEMMA_3}
"""For each architecture of a text encoder, ComfyUI's names for the tensors of its tower."""
_H3_WIDTH = 5120
"""ComfyUI knows the Qwen3-VL of this width only as MiniMax H3's encoder, which has other names."""
_TYPE = re.compile(r"(?<![a-z0-9])(ud[-_])?(i?q\d(_[a-z0-9]{1,3}){0,2}|b?fp?(16|32))(?![a-z0-9])")


def mmproj_files(encoder: Path) -> list[Path]:
    """The files beside an encoder that may hold its tower, with the most likely first.

    Their name is the encoder's, but for its type and the word mmproj, or else names no model.
    """
    model = _model_in(encoder.stem)
    files = [
        path
        for path in encoder.parent.glob("*[mM][mM][pP][rR][oO][jJ]*")
        if path.suffix.lower() == ".gguf" and path != encoder and path.is_file()
        if _model_in(path.stem) in (model, "", "model")
    ]
    return sorted(files, key=lambda p: (_model_in(p.stem) != model, -p.stat().st_size, p.name))


def _model_in(stem: str) -> str:
    return re.sub(r"mmproj|[\W_]", "", _TYPE.sub("", stem.lower()))


def with_tower(architecture: str, text: Tensors, mmproj: Mapping[str, Tensor]) -> Tensors | None:
    """Both models under ComfyUI's names, or None if the tower is for another text encoder."""
    is_gemma = architecture == "gemma3"
    table = next((t for name, t in text.items() if name.endswith("embed_tokens.weight")), None)
    last = mmproj.get("mm.input_projection.weight" if is_gemma else "mm.2.weight")
    if not (table and last) or shape_of(last)[is_gemma] != (width := shape_of(table)[-1]):
        return None
    restored = _restored_siglip(mmproj) if is_gemma else _restored_qwen(mmproj)
    if (tower := translated(restored, TOWERS[architecture])) is None:
        return None
    if architecture == "qwen3vl" and not any("deepstack" in name for name in tower):
        return None
    if architecture == "qwen35" or (architecture == "qwen3vl" and width != _H3_WIDTH):
        return in_language_model(text) | {f"model.{name}": t for name, t in tower.items()}
    return text | tower


def _restored_siglip(mmproj: Mapping[str, Tensor]) -> Tensors:
    tensors = dict(mmproj)
    tensors["mm.soft_emb_norm.weight"] = without_added_one(mmproj["mm.soft_emb_norm.weight"])
    tensors["mm.input_projection.weight"] = in_float32(mmproj["mm.input_projection.weight"])
    rows, columns = shape_of(mmproj["v.blk.0.ffn_up.weight"])
    if rows >= columns:
        return tensors
    # llama.cpp's converter once had the names of these two layers the wrong way round.
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_(up|down)", lambda m: other[m[0]], n): t for n, t in tensors.items()}


def _restored_qwen(mmproj: Mapping[str, Tensor]) -> Tensors:
    """Join what llama.cpp has split, and number the DeepStack mergers from 0 and not by block."""
    tensors = dict(mmproj)
    for name in [name for name in mmproj if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{x}")) for x in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = stacked_rows(parts)
    frames = [tensors.pop(name) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1")]
    rows, channels, *patch = shape_of(frames[0])
    paired = transposed_runs(stacked_rows(frames), (2, rows * channels), math.prod(patch))
    tensors["v.patch_embd.weight"] = reshaped(paired, (rows, channels, 2, *patch))
    block = re.compile(r"(?<=^v\.deepstack\.)\d+")
    blocks = sorted({number for name in tensors for number in block.findall(name)}, key=int)
    return {block.sub(lambda m: str(blocks.index(m[0])), n): t for n, t in tensors.items()}
