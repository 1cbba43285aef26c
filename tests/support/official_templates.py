"""ComfyUI's official templates, and a copy of ComfyUI that runs some of them on tiny models."""

import contextlib
import io
import json
import shutil
from importlib import resources
from pathlib import Path

import sentencepiece
import torch
from browser import SETTINGS
from comfy_server import root_in, serve
from helpers import clip_l, noise, read, write

import weightpress as wp

FOLDER = Path(str(resources.files("comfyui_workflow_templates_json"))) / "templates"
WAN, FLUX, ALL_IN_ONE = "video_wan2_2_14B_t2v", "flux_dev_full_text_to_image", "flux_schnell"
EXPERTS = [f"wan2.2_t2v_{level}_noise_14B_fp8_scaled.safetensors" for level in ("high", "low")]
T5 = {"num_layers": 2, "d_ff": 256, "num_heads": 4}
T5_WORDS = 70_000
"""So many keep T5 larger than CLIP-L, as it really is."""
CONFIGS = {
    "text_encoders/t5_config_xxl.json": T5 | {"d_model": 768, "vocab_size": T5_WORDS},
    "text_encoders/umt5_config_xxl.json": T5 | {"vocab_size": 256},
    "sd1_clip_config.json": {"num_hidden_layers": 2},
}
"""ComfyUI takes the sizes of these encoders from its own files, and not from the weights."""


def template(name):
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


def all_nodes(workflow):
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    return [node for graph in graphs for node in graph["nodes"]]


def with_local_models():
    """The names of the templates that load a diffusion model."""
    loaders = "UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader"
    texts = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.json"))}
    return [name for name, text in texts.items() if any(f'"{one}"' in text for one in loaders)]


def t5(width, words, has_own_biases):
    shapes = {"shared.weight": (words, width), "encoder.final_layer_norm.weight": (width,)}
    for block in range(2):
        attention, forward = (f"encoder.block.{block}.layer.{number}" for number in range(2))
        shapes |= {f"{attention}.SelfAttention.{name}.weight": (256, width) for name in "qkv"}
        shapes |= {f"{forward}.DenseReluDense.wi_{n}.weight": (256, width) for n in range(2)}
        shapes[f"{attention}.SelfAttention.o.weight"] = width, 256
        shapes[f"{forward}.DenseReluDense.wo.weight"] = width, 256
        shapes |= {f"{layer}.layer_norm.weight": (width,) for layer in (attention, forward)}
        if has_own_biases or not block:
            shapes[f"{attention}.SelfAttention.relative_attention_bias.weight"] = 32, 4
    # ComfyUI knows T5-XXL by the rows of this tensor.
    shapes["encoder.block.23.layer.1.DenseReluDense.wi_1.weight"] = 10240, 1
    return {
        name: noise(*shape, seed=seed) + (len(shape) == 1)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def tokenizer():
    words = iter(["the quick brown fox jumps over the lazy dog, as A B C DEFGH do"] * 9)
    options = {"vocab_size": 64, "hard_vocab_limit": False, "minloglevel": 2, "model_type": "char"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=words, model_writer=(model := io.BytesIO()), **options
    )
    return torch.frombuffer(bytearray(model.getvalue()), dtype=torch.uint8)


def prefixed(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def add_models(server):
    models, wan, flux = server.base / "models", read(server.make("wan")), server.make("flux")
    server.run(vae=("ProbeMakeVae", {"name": "ae.safetensors"}))
    server.run(vae=("ProbeMakeWanVae", {"name": "wan_2.1_vae.safetensors"}))
    for seed, (name, level) in enumerate(zip(EXPERTS, ("high", "low"), strict=True)):
        expert = {key: value + noise(*value.shape, seed=seed) / 4 for key, value in wan.items()}
        source = write(server.base / "expert.safetensors", expert)
        wp.save(wp.quantize(wp.load(source), "fp8"), server.models / name)
        parts = {"up": noise(512, 4, seed=seed), "down": noise(4, 256, seed=seed + 2) * 20}
        lora = {f"diffusion_model.blocks.0.ffn.0.lora_{k}.weight": v for k, v in parts.items()}
        write(
            models / f"loras/wan2.2_t2v_lightx2v_4steps_lora_v1.1_{level}_noise.safetensors", lora
        )
    umt5 = t5(4096, 256, True) | {"spiece_model": tokenizer()}
    write(models / "text_encoders/umt5_xxl_fp8_e4m3fn_scaled.safetensors", umt5)
    clip = {k: v for k, v in clip_l().items() if ".layers." not in k or int(k.split(".")[3]) < 2}
    write(models / "text_encoders/clip_l.safetensors", clip)
    write(models / "text_encoders/t5xxl_fp16.safetensors", t5xxl := t5(768, T5_WORDS, False))
    shutil.copy(flux, server.models / "flux1-dev.safetensors")
    parts = prefixed("model.diffusion_model", read(flux))
    parts |= prefixed("text_encoders.clip_l.transformer", clip)
    parts |= prefixed("text_encoders.t5xxl.transformer", t5xxl)
    parts |= prefixed("vae", read(models / "vae/ae.safetensors"))
    write(models / "checkpoints/flux1-schnell-fp8.safetensors", parts)


@contextlib.contextmanager
def tiny_comfyui(folder, frontend):
    """A server whose base folder is its own root, so that ``fit --comfyui`` can start it too."""
    source, root = Path(root_in("COMFYUI_ROOT")), folder / "ComfyUI"
    left_out = {"models", "output", "custom_nodes", "user", "tests", "tests-unit", ".git"}
    shutil.copytree(source, root, ignore=lambda at, names: left_out if Path(at) == source else ())
    for name, sizes in CONFIGS.items():
        file = root / "comfy" / name
        file.write_text(json.dumps(json.loads(file.read_text()) | sizes))
    with serve("COMFYUI_ROOT", root, frontend, root=root) as server:
        add_models(server)
        server.call("/settings", SETTINGS)
        yield server


def shrunk(name):
    """The template, for a small picture or a short video."""
    workflow = template(name)
    for node in all_nodes(workflow):
        values = node.get("widgets_values") or []
        values[:] = [
            {640: 32, 1024: 64, "randomize": "fixed"}.get(value, value)
            if isinstance(value, int | str)
            else value
            for value in values
        ]
        if node["type"] == "PrimitiveFloat" and values == [5]:  # This is the video's seconds.
            values[0] = 0.25
        if node["type"] == "PrimitiveInt" and values[0] in (10, 20):  # These are Wan's steps.
            values[0] //= 5
        if "widgets_values_named" in node:
            del node["widgets_values_named"]
    return workflow
