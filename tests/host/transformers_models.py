"""Small text encoders that transformers saves and runs, and their conversions in ComfyUI.

ComfyUI's loader builds most of these only at their real size. So, except for UMT5 and CLIP, its
model classes are built here with the small sizes, and are given the converted file directly.
"""

import io
import json
from pathlib import Path
from pydoc_data.topics import topics

import comfy.ops
import comfy.sd
import sentencepiece
import tokenizers
import torch
import transformers
from comfy.text_encoders import flux, llama
from safetensors.torch import load_file

TEXT = "The café's for statement\n iterates  over 12 items."
SIZES = {
    "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 6, "vocab_size": 500,
    "num_attention_heads": 2, "num_key_value_heads": 1,
}  # fmt: skip
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
DECODERS = {
    "Gemma 2": ("Gemma2Model", llama.Gemma2_2B, {"attn_logit_softcapping": None}, None),
    "Gemma 3": (
        "Gemma3ForConditionalGeneration",
        llama.Gemma3_4B,
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        VISION | {"num_attention_heads": 1, "vision_use_head": False},
    ),
    "Mistral 3": (
        "Mistral3ForConditionalGeneration",
        llama.Mistral3Small24B,
        {"rope_theta": 1e9, "rms_norm_eps": 1e-5, "head_dim": 128, "vocab_size": 131072},
        VISION | {"num_attention_heads": 1},
    ),
    "Qwen2.5-VL": (
        "Qwen2_5_VLModel",
        llama.Qwen25_3B,
        {"rms_norm_eps": 1e-6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
        {"hidden_size": 32, "depth": 1, "num_heads": 1},
    ),
}
"""Each has transformers' class, ComfyUI's class, and the settings of the text and vision parts."""


def saved(model, folder):
    for parameter in model.eval().parameters():
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(Path(folder, "text_encoder"))
    Path(folder, "model_index.json").write_text("{}")
    Path(folder, "tokenizer").mkdir()
    models[folder] = model


def train_sentencepiece(path):
    with io.BytesIO() as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(topics["for"].splitlines()),
            **{"model_writer": model, "vocab_size": 100, "minloglevel": 2},
        )
        path.write_bytes(model.getvalue())


models = {}


def save_decoder(folder, name):
    kind, _, text, vision = DECODERS[name]
    kind, config = getattr(transformers, kind), SIZES | text
    config = {"text_config": config, "vision_config": vision} if vision else config
    saved(kind(kind.config_class(**config)), folder)
    train_sentencepiece(Path(folder, "tokenizer", "tokenizer.model"))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([topics["for"]], 400, 1, False, ["<unk>", "<s>", "</s>"])
    tokenizer.save(str(Path(folder, "tokenizer", "tokenizer.json")))


def decoder_error(folder, name, path):
    theirs, state, tokens = models.pop(folder), load_file(path), torch.randint(400, (1, 9))
    sizes = SIZES | {"vocab_size": len(state["model.embed_tokens.weight"])}
    ours = DECODERS[name][1](sizes, torch.float32, "cpu", comfy.ops.manual_cast)
    missing, unexpected = ours.load_state_dict(state, strict=False)
    assert not missing and not [key for key in unexpected if key.startswith(("model.", "lm_"))]
    if name == "Mistral 3":
        tokenizer = flux.load_mistral_tokenizer(state["tekken_model"])["tokenizer_object"]
        original = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer", "tokenizer.json")))
        expected_ids = original.encode("for items é").ids
        assert tokenizer("for items é")["input_ids"][-len(expected_ids) :] == expected_ids
    expected = theirs.base_model(input_ids=tokens).last_hidden_state
    return float((ours(tokens)[0] - expected).norm() / expected.norm())


def save_encoder(folder, name):
    if name == "UMT5":
        sizes = json.loads(Path("comfy/text_encoders/umt5_config_base.json").read_text())
        saved(transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)), folder)
        train_sentencepiece(Path(folder, "tokenizer", "spiece.model"))
    else:
        sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
        saved(transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)), folder)


def encoder_error(folder, name, path):
    """This goes through the stock loader and its tokenizer."""
    clip = comfy.sd.load_clip([path], model_options={"dtype": torch.float32})
    tokens = clip.tokenize(TEXT)
    key = "umt5base" if name == "UMT5" else "l"
    ids = torch.tensor([[token for token, _ in tokens[key][0]]])
    encoder = getattr(clip.cond_stage_model, "umt5base" if name == "UMT5" else "clip_l")
    expected = models.pop(folder)(input_ids=ids).last_hidden_state
    result = encoder.encode_token_weights(tokens[key])[0]
    return float((result - expected).norm() / expected.norm())
