"""Encodes a prompt with reduced text encoders, in Load CLIP and in ComfyUI-GGUF's CLIPLoader.

It runs in ComfyUI's Python, and shares no code with weightpress. ComfyUI has each encoder's sizes
in its code, so they are changed there. The tokenizers, real or small, come from the files.
"""

import importlib
import os
import sys
import types
import zipfile
from pathlib import Path

import comfy.ops
import comfy.sd
import folder_paths
import torch
from comfy.text_encoders import gemma4, llama, qwen3vl, qwen35, qwen_vl, t5
from safetensors.torch import save_file

sys.modules["pack"] = types.ModuleType("pack")
sys.modules["pack"].__path__ = [os.environ["COMFYUI_GGUF_ROOT"]]
nodes, dequant = (importlib.import_module(f"pack.{name}") for name in ("nodes", "dequant"))
TEXT = "The café's for statement iterates over 12 items."
KINDS = comfy.sd.TEModel
SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TOWER = {"hidden_size": 256, "intermediate_size": 256}
ENCODERS = {
    "t5": (KINDS.T5_XXL, "mochi", None),
    "umt5": (KINDS.T5_XXL, "wan", "spiece_model"),
    "llama": (KINDS.LLAMA3_8, "hidream", None),
    "mistral": (KINDS.MINISTRAL_3_3B, "flux2", "tekken_model"),
    "qwen2.5-vl": (KINDS.QWEN25_7B, "qwen_image", None),
    "qwen3": (KINDS.QWEN3_4B, "lumina2", None),
    "qwen3-vl": (KINDS.QWEN3VL_8B, "stable_diffusion", None),
    "qwen3.5": (KINDS.QWEN35_2B, "stable_diffusion", None),
    "gemma2": (KINDS.GEMMA_2_2B, "lumina2", "spiece_model"),
    "gemma3": (KINDS.GEMMA_3_4B, "lumina2", "spiece_model"),
    "gemma4": (KINDS.GEMMA_4_E2B, "stable_diffusion", "tokenizer_json"),
}
"""Each has what ComfyUI would detect at full size, the loader's type, and its tokenizer's name."""


def shrink_config(config, **sizes):
    build = config.__init__
    config.__init__ = lambda self, **given: build(self, **given | SMALL | sizes)


def shrink():
    for name in ("Llama2", "Ministral3_3B", "Qwen25_7BVLI_", "Qwen3_4B", "Qwen3VL_8B"):
        shrink_config(getattr(llama, f"{name}Config"))
    shrink_config(llama.Gemma2_2B_Config)
    shrink_config(llama.Gemma3_4B_Config)
    shrink_config(qwen35.Qwen35Config, lm_head=True)
    per_layer = {"hidden_size_per_layer_input": 4, "num_kv_shared_layers": 0}
    shrink_config(gemma4.Gemma4_E2B_Config, **per_layer, num_hidden_layers=5)
    gemma4.GEMMA4_VISION_CONFIG |= {"num_hidden_layers": 1}
    gemma4.GEMMA4_AUDIO_CONFIG |= {"num_hidden_layers": 1}
    qwen3vl.QWEN3VL_VISION["qwen3vl_8b"] |= TOWER | {"depth": 2, "deepstack_visual_indexes": [0]}
    qwen35.QWEN35_VISION_DEFAULTS |= TOWER | {"depth": 1}
    qwen35.QWEN35_MODELS["qwen35_2b"]["vision"] = {}
    tower, encoder = qwen_vl.Qwen2VLVisionTransformer.__init__, t5.T5.__init__
    qwen_vl.Qwen2VLVisionTransformer.__init__ = lambda self, **given: tower(
        self, **given | TOWER | {"num_layers": 2}
    )
    sizes = {"d_model": 256, "d_ff": 256, "num_heads": 4, "num_layers": 3}
    t5.T5.__init__ = lambda self, config, *rest: encoder(self, config | sizes, *rest)


def tokenizer_of(name):
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/llama_cpp/models.zip") as archive:
        file = (
            "gemma4/source/tokenizer.json" if name == "gemma4" else "gemma3/source/tokenizer.model"
        )
        return archive.read(file)


def make(name, path, tekken):
    """``tekken`` is the text of a small tokenizer for Mistral."""
    kind, loader_type, key = ENCODERS[name]
    comfy.sd.detect_te_model = lambda state: kind
    data = tekken.encode() if name == "mistral" else tokenizer_of(name)
    tensors = {key: torch.tensor(list(data), dtype=torch.uint8)} if key else {}
    clip_type = getattr(comfy.sd.CLIPType, loader_type.upper())
    load_state, comfy.sd.CLIP.load_sd = comfy.sd.CLIP.load_sd, lambda *_, **__: ([], [])
    clip = comfy.sd.load_text_encoder_state_dicts([dict(tensors)], clip_type=clip_type)
    comfy.sd.CLIP.load_sd = load_state
    torch.manual_seed(0)
    for full_name, meta in clip.cond_stage_model.state_dict().items():
        if not (key := full_name.partition(".transformer.")[2]):
            continue
        values = torch.randn(meta.shape, dtype=torch.bfloat16)
        if meta.ndim > 1:
            values *= 0.3 * meta[0].numel() ** -0.5
        else:
            values = values * 0.02 + usual_value(name, key)
        if key.endswith(("_max", "_min")):
            values = torch.tensor(1e4 if key.endswith("_max") else -1e4, dtype=torch.bfloat16)
        # With random queries and keys at full size, attention would amplify any difference.
        tensors[published(name, key)] = values * 0.1 if "q_norm" in key else values
    save_file(tensors, path)


def usual_value(name, key):
    """Gemma's norms after a layer are small, or each layer would add its whole error."""
    if "bias" in key or not ("norm" in key or "scalar" in key):
        return 0
    scale = 0.2 if name.startswith("gemma") and ".post_" in key else 1
    adds_one = name in ("gemma2", "gemma3", "qwen3.5") and not (
        "visual" in key or "attn.norm" in key
    )
    return scale - adds_one


def published(name, key):
    if name not in ("qwen3-vl", "qwen3.5"):
        return key
    if key.startswith("visual."):
        return f"model.{key}"
    return key[6:] if "lm_head" in key else key.replace("model.", "model.language_model.", 1)


def load(path, loader_type):
    if not path.endswith(".gguf"):
        clip_type = getattr(comfy.sd.CLIPType, loader_type.upper())
        return comfy.sd.load_clip([path], clip_type=clip_type)
    folder_paths.add_model_folder_path("text_encoders", str(Path(path).parent), is_default=True)
    return nodes.CLIPLoaderGGUF().load_clip(Path(path).name, loader_type)[0]


def encode(name, path):
    """Save the conditioning beside the file. A model with a tower gets an image too."""
    clip = load(path, ENCODERS[name][1])
    image = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))
    extra = {"images": [image]} if name in ("qwen2.5-vl", "qwen3-vl", "qwen3.5") else {}
    tokens = clip.tokenize(TEXT, **({"image": image} if name == "gemma4" else extra))
    result = clip.encode_from_tokens(tokens, return_dict=True)
    torch.save(torch.Tensor(result.get("conditioning_llama3", result["cond"])), f"{path}.pt")
    for module in clip.cond_stage_model.modules():  # It must still be able to generate text.
        assert (
            not hasattr(module, "logits") or module.logits(torch.ones(1, 1, 256)).isfinite().all()
        )
    comfy.model_management.unload_all_models()
    return sum(map(dequant.is_quantized, clip.cond_stage_model.parameters()))


shrink()
