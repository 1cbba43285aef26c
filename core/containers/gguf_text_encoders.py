"""Giving a text encoder that llama.cpp converted the names and the values that ComfyUI knows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..disk.tensors import Tensor
from .gguf_reader import ARCHITECTURE, Field
from .gguf_tensors import (
    reshaped,
    shape_of,
    some_rows,
    transposed_runs,
    with_values,
    with_zero_rows,
)

Tensors = dict[str, Tensor]
Setting = Callable[[str], int]
"""Gives a number from the file's metadata, by its key without the architecture."""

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
_GEMMA = _LLAMA | {
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_norm": "model.layers.#.pre_feedforward_layernorm",
    "blk.#.post_ffw_norm": "model.layers.#.post_feedforward_layernorm",
}
_GEMMA_4 = _GEMMA | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "blk.#.inp_gate": "model.layers.#.per_layer_input_gate",
    "blk.#.proj": "model.layers.#.per_layer_projection",
    "blk.#.post_norm": "model.layers.#.post_per_layer_input_norm",
    "blk.#.layer_output_scale.weight": "model.layers.#.layer_scalar",
}
_QWEN_35 = _LLAMA | {
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.attn_qkv": "model.layers.#.linear_attn.in_proj_qkv",
    "blk.#.attn_gate": "model.layers.#.linear_attn.in_proj_z",
    "blk.#.ssm_alpha": "model.layers.#.linear_attn.in_proj_a",
    "blk.#.ssm_beta": "model.layers.#.linear_attn.in_proj_b",
    "blk.#.attn_qkv_gate": "model.layers.#.linear_attn.in_proj_qkv+z",
    "blk.#.ssm_beta_alpha": "model.layers.#.linear_attn.in_proj_b+a",
    "blk.#.ssm_conv1d": "model.layers.#.linear_attn.conv1d",
    "blk.#.ssm_norm": "model.layers.#.linear_attn.norm",
    "blk.#.ssm_out": "model.layers.#.linear_attn.out_proj",
    "blk.#.ssm_a": "model.layers.#.linear_attn.A_log",
    "blk.#.ssm_dt.bias": "model.layers.#.linear_attn.dt_bias",
}
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_GEMMA_3_TOKENS = range(262144, 262208)
"""ComfyUI's table has 262,208 rows. llama.cpp may leave out the last ones, which no text uses."""


def _unchanged(tensors: Tensors, setting: Setting) -> Tensors:
    return tensors


def _t5(tensors: Tensors, setting: Setting) -> Tensors:
    if any(".wi_0." in name for name in tensors):
        return tensors
    return {name.replace(".wi_1.", ".wi."): tensor for name, tensor in tensors.items()}


def _llama(tensors: Tensors, setting: Setting) -> Tensors:
    """llama.cpp interleaves the two halves of each head of the queries and the keys."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if match := re.search(r"\.([qk])_proj\.", name):
            heads = setting("attention.head_count_kv") if match[1] == "k" else 0
            rows, *others = shape_of(tensor)
            half = rows // max(2 * (heads or setting("attention.head_count")), 1)
            result[name] = transposed_runs(tensor, (half, 2), math.prod(others))
    return result


def without_added_one(tensor: Tensor) -> Tensor:
    """Some norms scale by 1 + weight. llama.cpp stores that sum, and ComfyUI the weight."""
    return with_values(tensor, lambda values: values - 1)


def _gemma(tensors: Tensors, setting: Setting) -> Tensors:
    result = {
        n: without_added_one(t) if n.endswith("norm.weight") else t for n, t in tensors.items()
    }
    table = result.get("model.embed_tokens.weight")
    if table and shape_of(table)[0] in _GEMMA_3_TOKENS:
        result["model.embed_tokens.weight"] = with_zero_rows(table, _GEMMA_3_TOKENS.stop)
    return result


def _qwen_35(tensors: Tensors, setting: Setting) -> Tensors:
    result, value_heads = {}, setting("ssm.time_step_rank")
    tensors = _split(tensors, "qkv", "z", setting("ssm.inner_size"))
    for name, tensor in _split(tensors, "b", "a", value_heads).items():
        if ".linear_attn." in name:
            tensor = _linear_attention(name.partition(".linear_attn.")[2], tensor, setting)
        elif name.endswith("norm.weight"):
            tensor = without_added_one(tensor)
        result[name] = tensor
    return in_language_model(result)


def _split(tensors: Tensors, first: str, second: str, second_rows: int) -> Tensors:
    """Newer releases of llama.cpp store two layers with the same input as one."""
    result, fused = dict(tensors), f"_{first}+{second}."
    for name in [name for name in tensors if fused in name]:
        rows = range(shape_of(tensors[name])[0])
        for part, its_rows in ((first, rows[:-second_rows]), (second, rows[-second_rows:])):
            result[name.replace(fused, f"_{part}.")] = some_rows(tensors[name], its_rows)
        del result[name]
    return result


def _linear_attention(name: str, tensor: Tensor, setting: Setting) -> Tensor:
    """ComfyUI has the value heads of one key head side by side. llama.cpp takes them in turns."""
    key_heads, value_heads = setting("ssm.group_count"), setting("ssm.time_step_rank")
    rows, *others = shape_of(tensor)
    width = math.prod(others)
    if name != "norm.weight" and key_heads != value_heads:
        has_keys = name in ("in_proj_qkv.weight", "conv1d.weight")
        skip = 2 * key_heads * setting("ssm.state_size") * width if has_keys else 0
        span = width if name == "out_proj.weight" else rows * width - skip
        grid = value_heads // max(key_heads, 1), key_heads
        tensor = transposed_runs(tensor, grid, span // max(value_heads, 1), skip)
    if name == "A_log":
        return with_values(tensor, lambda values: np.log(-values))
    return reshaped(tensor, (rows, 1, width)) if name == "conv1d.weight" else tensor


def in_language_model(tensors: Tensors) -> Tensors:
    """The names that a language model has as one part of Qwen3-VL or Qwen3.5."""
    prefix = re.compile(r"^model\.(?!language_model\.)")
    return {prefix.sub("model.language_model.", name): t for name, t in tensors.items()}


class _Architecture(NamedTuple):
    names: Mapping[str, str]
    restore: Callable[[Tensors, Setting], Tensors] = _unchanged
    """Takes the tensors under ComfyUI's names, and undoes what llama.cpp did to them."""
    unused: str = r"rope_freqs\."
    """Matches the names of the tensors that ComfyUI does not use."""


_ARCHITECTURES = {
    **dict.fromkeys(("t5", "t5encoder"), _Architecture(_T5, _t5, r"dec\.|output\.")),
    **dict.fromkeys(("llama", "mistral3"), _Architecture(_LLAMA, _llama)),
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen3", "qwen3vl"), _Architecture(_LLAMA)),
    **dict.fromkeys(("gemma2", "gemma3"), _Architecture(_GEMMA, _gemma)),
    "gemma4": _Architecture(_GEMMA_4),
    "qwen35": _Architecture(_QWEN_35, _qwen_35),
}


def text_model(tensors: Mapping[str, Tensor], fields: Mapping[str, Field]) -> Tensors | None:
    """The model as ComfyUI knows it, or None if its architecture or one of its tensors is new."""
    label = fields[ARCHITECTURE].value
    if (architecture := _ARCHITECTURES.get(label)) is None:
        return None

    def setting(key: str) -> int:
        return int(field.value) if (field := fields.get(f"{label}.{key}")) else 0

    # A block that predicts further tokens follows the model's own blocks.
    extra = tuple({name.partition("nextn.")[0] for name in tensors if ".nextn." in name})
    used = {
        name: tensor
        for name, tensor in tensors.items()
        if not (re.match(architecture.unused, name) or name.startswith(extra))
    }
    renamed = translated(used, architecture.names)
    return renamed and architecture.restore(renamed, setting)


def translated(tensors: Mapping[str, Tensor], table: Mapping[str, str]) -> Tensors | None:
    """Rename tensors by a table of modules and whole names, in which ``#`` is a block's number.

    Returns None if the table lacks one of them.
    """
    result = {}
    for name, tensor in tensors.items():
        kind = name if name.rpartition(".")[0] in table else _NUMBER.sub("#", name, count=1)
        module, _, parameter = kind.rpartition(".")
        if kind not in table and module not in table:
            return None
        new = table.get(kind) or f"{table[module]}.{parameter}"
        result[new.replace("#", "".join(_NUMBER.findall(name)[:1]))] = tensor
    return result
