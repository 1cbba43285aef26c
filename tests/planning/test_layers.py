"""Which layers are quantized, and what ComfyUI is told about them."""

import json

import pytest
import torch
from helpers import (
    block_model,
    converted,
    declaration_of,
    metadata_of,
    noise,
    raw,
    read,
    scaled,
    write,
)

import weightpress as wp

QUANTIZED = """
double_blocks.0.img_attn.qkv  single_blocks.7.modulation.lin  blocks.3  blocks.0.ffn.0
model.diffusion_model.transformer_blocks.1.attn.to_out.0  model.layers.0.mlp.gate_proj
encoder.block.23.layer.1.DenseReluDense.wo  h.0.attn.c_attn  layers.0.mlp.experts.3.w1
noise_refiner.0.feed_forward.w1  transformer_blocks.0.norm1.linear
"""
KEPT = """
img_in  time_embedding.0  time_projection.1  final_layer.adaLN_modulation.1  label_emb.0.0
caption_projection.0.linear  txt_in.individual_token_refiner.blocks.0.mlp.0  lm_head  shared
model.embed_tokens  encoder.block.0.layer.0.SelfAttention.relative_attention_bias
blocks.0.pos_embedding  double_stream_blocks.0.block.ff_i.gate  layers.0.mlp.router
vae.decoder.mid.0.to_q  first_stage_model.decoder.up.0.attn.q  vocoder.resblocks.0.fc
visual.blocks.0.mlp.fc1  model.vision_tower.encoder.layers.0.fc1  blocks.0.q.lora_A
text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1
conditioner.embedders.1.model.transformer.resblocks.0.mlp.c_fc
"""


def quantized_layers(tensors):
    return {name.removesuffix(".comfy_quant") for name in tensors if name.endswith("_quant")}


def layers_file(tmp_path, layers):
    return write(
        tmp_path / "m.safetensors", {f"{layer}.weight": noise(256, 256) for layer in layers}
    )


def test_the_rule_for_any_model(tmp_path):
    tensors = {f"{layer}.weight": noise(256, 256) for layer in (QUANTIZED + KEPT).split()}
    tensors |= {
        "blocks.0.narrow.weight": noise(255, 512),
        "blocks.0.conv.weight": noise(256, 256, 1, 1),
        "blocks.0.scale_shift_table": noise(256, 256),
        "blocks.0.index.weight": torch.ones(256, 256, dtype=torch.int32),
        "blocks.0.empty.weight": torch.zeros(256, 0),
        "blocks.0.scalar.weight": torch.tensor(float("nan")),
        "__index_timestep_zero__": torch.zeros(0),
    }
    result = converted(wp.quantize(wp.load(write(tmp_path / "m.safetensors", tensors))))
    assert quantized_layers(result) == set(QUANTIZED.split())
    for name in tensors.keys() - {f"{layer}.weight" for layer in QUANTIZED.split()}:
        assert raw(result[name]) == raw(tensors[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_codes_and_scale_are_the_plain_recipes(tmp_path, small_chunks, dtype):
    tensors = block_model(dtype=dtype)
    result = converted(wp.quantize(wp.load(write(tmp_path / "m.safetensors", tensors))))
    codes, scale = scaled(tensors["blocks.1.mlp.weight"])
    assert raw(result["blocks.1.mlp.weight"]) == raw(codes)
    assert raw(result["blocks.1.mlp.weight_scale"]) == raw(scale)


@pytest.mark.parametrize(
    ("keep", "left"),
    [("mlp", {"0.attn", "1.attn"}), ("1.*.weight", {"0.attn"}), (["0.a", "mlp"], {"1.attn"})],
)
def test_keep(model, keep, left):
    result = converted(wp.quantize(wp.load(model), keep=keep))
    assert quantized_layers(result) == {f"blocks.{layer}" for layer in left}


def test_keep_that_matches_nothing_offers_names(model, refused):
    error = refused("quantize", model, "--keep", "atn")
    assert "'atn' matches no tensor. The nearest names are attn" in error


def test_nothing_to_quantize(model, refused):
    assert "no layer would be quantized" in refused("quantize", model, "--keep", "blocks")


def test_uncalibrated_fp8_does_not_clip_unless_asked(model, run, tmp_path):
    _, summary, _ = run("quantize", model, "-o", tmp_path / "safe.safetensors")
    assert "saves memory but not time" in summary and "--fp8-matmul" in summary
    expected = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    assert declaration_of(read(tmp_path / "safe.safetensors"), "blocks.0.attn") == expected
    header = json.loads(metadata_of(tmp_path / "safe.safetensors")["_quantization_metadata"])
    assert header["format_version"] == "1.0" and header["layers"]["blocks.0.attn"] == expected
    _, _, warning = run("quantize", model, "-o", tmp_path / "fast.safetensors", "--fp8-matmul")
    assert "will clip" in warning
    fast = read(tmp_path / "fast.safetensors")
    assert declaration_of(fast, "blocks.0.attn") == {"format": "float8_e4m3fn"}


def test_prefixed_layers_are_not_declared_in_the_header(tmp_path):
    source = write(tmp_path / "m.safetensors", block_model("model.diffusion_model."))
    assert metadata_of(wp.save(wp.quantize(wp.load(source))).output) == {}


def test_metadata_stays_unless_it_became_false(tmp_path):
    true = {"config": '{"a": "<b>\\n"}', "modelspec.title": "Fuchs é\x1b", "format": "pt"}
    false = ["modelspec.hash_sha256", "sshs_model_hash", "total_size", "quantization_config"]
    source = write(tmp_path / "m.safetensors", block_model(), true | dict.fromkeys(false, "1"))
    fp8 = wp.save(wp.quantize(wp.load(source))).output
    assert metadata_of(fp8).keys() == {*true, "_quantization_metadata"}
    assert metadata_of(wp.save(wp.dequantize(wp.load(fp8))).output) == true


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ("text_model.encoder.layers.0.mlp.fc1", "CLIP"),
        ("transformer.resblocks.0.mlp.c_fc", "CLIP"),
        ("encoder.block.0.layer.0.SelfAttention.k", "T5 smaller than XXL"),
        ("decoder.conv_in decoder.mid_block.attentions.0.to_q", "VAE"),
        ("controlnet_blocks.0 double_blocks.0.img_mlp.0", "ControlNet"),
        ("single_transformer_blocks.0.attn.to_q", "diffusers names"),
        ("transformer_blocks.0.attn.to_q x_embedder", "diffusers names"),
        ("transformer_blocks.0.attn.to_k pos_embed.proj", "diffusers names"),
        ("layers.0.attention.to_v", "diffusers names"),
        ("down_blocks.0.attentions.0.proj_in", "diffusers names"),
    ],
)
def test_models_that_the_loader_would_misread(tmp_path, refused, run, layers, cause):
    path = layers_file(tmp_path, layers.split())
    error = refused("quantize", path)
    assert cause in error and "--target any" in error
    assert run("quantize", path, "--target", "any")[0] == 0
    assert cause in run("inspect", tmp_path / "m_fp8_scaled.safetensors")[1]


def test_qwen_image_keeps_its_diffusers_names(tmp_path):
    path = layers_file(tmp_path, ["transformer_blocks.0.attn.to_q", "img_in", "txt_in"])
    assert quantized_layers(converted(wp.quantize(wp.load(path)))) == {
        "transformer_blocks.0.attn.to_q"
    }


def test_nvfp4_falls_back_and_says_why(tmp_path):
    tensors = {
        "blocks.0.fits.weight": noise(256, 256),
        "blocks.0.wide.weight": noise(256, 260),
        "blocks.0.tall.weight": noise(260, 256),
        "transformer_blocks.0.attn2.to_k.weight": noise(256, 256),
    }
    report = wp.save(wp.quantize(wp.load(write(tmp_path / "m.safetensors", tensors)), "nvfp4"))
    packed = {name for name, t in read(report.output).items() if t.shape == (256, 128)}
    assert packed == {"blocks.0.fits.weight"}
    assert all(why in str(report) for why in ("of 16 columns", "of 16 rows", "detects the model"))
