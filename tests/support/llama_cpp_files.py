"""Small text encoders, laid out as llama.cpp's converter does it and named by its own table."""

import gguf
from helpers import noise, write_gguf

HEADS, KEY_HEADS = 32, 8


def _written(path, architecture, shapes, reorder=lambda name, values: values, add_fields=None):
    """Gives the file, and the values that it decodes to under their original names."""
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, tensors, expected = gguf.get_tensor_name_map(kind, 2), {}, {}
    for seed, (name, shape) in enumerate(shapes.items()):
        values, type_name = (
            noise(*shape, seed=seed).float(),
            "Q8_0" if shape[1:] == (256,) else "F32",
        )
        ggml_type = gguf.GGMLQuantizationType[type_name]
        expected[name] = gguf.dequantize(gguf.quantize(values.numpy(), ggml_type), ggml_type)
        tensors[table.get_name(name, (".weight", ".bias"))] = reorder(name, values), type_name
    if architecture == "llama":
        tensors["rope_freqs.weight"] = noise(4)
    return write_gguf(path, architecture, tensors, add_fields or (lambda writer: None)), expected


def t5_file(path, inputs=("wi_0", "wi_1"), add_fields=None):
    shapes = {"shared.weight": (300, 256), "encoder.final_layer_norm.weight": (256,)}
    shapes["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = 32, 4
    for stem in ("encoder.block.0.layer", "encoder.block.1.layer"):
        shapes |= {f"{stem}.0.SelfAttention.{x}.weight": (256, 256) for x in "qkvo"}
        shapes |= {f"{stem}.1.DenseReluDense.{x}.weight": (256, 256) for x in (*inputs, "wo")}
        shapes |= {f"{stem}.{x}.layer_norm.weight": (256,) for x in "01"}
    return _written(path, "t5encoder", shapes, add_fields=add_fields)


def llama_file(path, architecture="llama", heads=HEADS, key_heads=KEY_HEADS, add_fields=None):
    shapes = {"model.embed_tokens.weight": (300, 256), "model.norm.weight": (256,)}
    shapes["lm_head.weight"] = 300, 256
    for stem in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{stem}.self_attn.{x}_proj.weight": (256, 256) for x in "qo"}
        shapes |= {f"{stem}.self_attn.{x}_proj.weight": (64, 256) for x in "kv"}
        shapes |= {f"{stem}.mlp.{x}_proj.weight": (256, 256) for x in ("gate", "up", "down")}
        shapes |= {f"{stem}.{x}_layernorm.weight": (256,) for x in ("input", "post_attention")}
        if architecture.startswith("qwen3"):
            shapes |= {f"{stem}.self_attn.{x}_norm.weight": (8,) for x in "qk"}
        elif architecture.startswith("qwen2") or heads != HEADS:
            shapes[f"{stem}.self_attn.k_proj.bias"] = (64,)

    def interleave_halves(name, values):
        count = {"q_proj": heads, "k_proj": key_heads}.get(name.split(".")[-2])
        if architecture != "llama" or not count:
            return values
        return values.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)

    def add_all_fields(writer):
        writer.add_head_count(heads)
        writer.add_head_count_kv(key_heads)
        if add_fields:
            add_fields(writer)

    return _written(path, architecture, shapes, interleave_halves, add_all_fields)
