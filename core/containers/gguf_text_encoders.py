"""Giving a text encoder that llama.cpp converted the names and the row order that ComfyUI knows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ...kernels.numbers import Array
from ..disk.tensors import Tensor
from .gguf_reader import Field
from .gguf_tokenizers import embedded_tokenizer

_T5 = {
    "token_embd": "shared",
    "enc.output_norm": "encoder.final_layer_norm",
    **{f"enc.blk.#.attn_{x}": f"encoder.block.#.layer.0.SelfAttention.{x}" for x in "qkvo"},
    "enc.blk.#.attn_rel_b": "encoder.block.#.layer.0.SelfAttention.relative_attention_bias",
    "enc.blk.#.attn_norm": "encoder.block.#.layer.0.layer_norm",
    "enc.blk.#.ffn_norm": "encoder.block.#.layer.1.layer_norm",
    "enc.blk.#.ffn_gate": "encoder.block.#.layer.1.DenseReluDense.wi_0",
    "enc.blk.#.ffn_up": "encoder.block.#.layer.1.DenseReluDense.wi_1",
    "enc.blk.#.ffn_down": "encoder.block.#.layer.1.DenseReluDense.wo",
}
_T5_WITHOUT_GATE = _T5 | {"enc.blk.#.ffn_up": "encoder.block.#.layer.1.DenseReluDense.wi"}
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **{f"blk.#.attn_{x}": f"model.layers.#.self_attn.{x}_proj" for x in "qkv"},
    **{f"blk.#.attn_{x}_norm": f"model.layers.#.self_attn.{x}_norm" for x in "qk"},
    **{f"blk.#.ffn_{x}": f"model.layers.#.mlp.{x}_proj" for x in ("gate", "up", "down")},
    "blk.#.attn_output": "model.layers.#.self_attn.o_proj",
    "blk.#.attn_norm": "model.layers.#.input_layernorm",
    "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
}
_TABLES = dict.fromkeys(("t5", "t5encoder"), _T5) | dict.fromkeys(
    ("llama", "qwen2", "qwen2vl", "qwen3", "qwen3vl"), _LLAMA
)
WITH_VISION_TOWER = ("qwen2vl", "qwen3vl")
_UNUSED = re.compile(r"rope_freqs\.|dec\.")
"""Tensors to drop: ComfyUI computes the RoPE frequencies itself, and does not use T5's decoder."""
_NUMBER = re.compile(r"(?<=blk\.)\d+")


class Encoder(NamedTuple):
    names: Mapping[str, str]
    """ComfyUI's name for each tensor that it uses."""
    heads: Mapping[str, int]
    """For each tensor whose rows llama.cpp has reordered, its number of attention heads."""
    added: Mapping[str, Tensor]


def encoder_of(tensors: Mapping[str, Tensor], fields: Mapping[str, Field]) -> Encoder | None:
    """How to translate the file, or None if its architecture or one of its tensors is unknown."""
    architecture = fields["general.architecture"].value
    if (table := _TABLES.get(architecture)) is None:
        return None
    if table is _T5 and "enc.blk.0.ffn_gate.weight" not in tensors:
        table = _T5_WITHOUT_GATE
    names, heads = {}, {}
    for name in tensors:
        module, _, parameter = name.rpartition(".")
        kind, number = _NUMBER.sub("#", module), "".join(_NUMBER.findall(module))
        if _UNUSED.match(name) or (architecture == "t5" and module == "output"):
            continue
        if kind not in table:
            return None
        names[name] = f"{table[kind].replace('#', number)}.{parameter}"
        if architecture == "llama" and kind in ("blk.#.attn_q", "blk.#.attn_k"):
            of_keys = fields.get("llama.attention.head_count_kv") if kind.endswith("k") else None
            heads[name] = int((of_keys or fields["llama.attention.head_count"]).value)
    return Encoder(names, heads, embedded_tokenizer(fields))


def unpaired_rows(stored: Array, head_rows: int, row_bytes: int) -> Array:
    """Restore the rows of whole heads. llama.cpp interleaves the two halves of each head."""
    return stored.reshape(-1, head_rows // 2, 2, row_bytes).swapaxes(1, 2)
