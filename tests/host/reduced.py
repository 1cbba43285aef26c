"""Makes reduced models of random weights, and runs them through ComfyUI's stock loaders.

reduced.py make NAME PATH
reduced.py run NAME PATH...     writes each model's output beside it, as PATH.pt
"""

import logging
import sys

import comfy.cli_args
import torch
from safetensors.torch import save_file

comfy.cli_args.args.cpu = True
import comfy.model_detection  # noqa: E402
import comfy.ops  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
from comfy.text_encoders import gemma4, gpt_oss, llama, qwen3vl, qwen35, sd3_clip  # noqa: E402

SMALL = {"vocab_size": 2048, "intermediate_size": 256, "num_attention_heads": 8}
T5 = {"d_model": 256, "d_ff": 256, "num_heads": 4, "num_layers": 24, "vocab_size": 2048}
ENCODERS = {
    "gemma4": (gemma4.Gemma4_E2B_Config, {"hidden_size": 256, "num_attention_heads": 2}),
    "qwen3vl": (llama.Qwen3VL_8BConfig, {"hidden_size": 256, "num_hidden_layers": 2}),
    "qwen35": (qwen35.Qwen35Config, {"num_hidden_layers": 4, "linear_num_value_heads": 16}),
    "gpt-oss": (gpt_oss.GptOss20BConfig, {"hidden_size": 288, "num_local_experts": 4}),
}
"""ComfyUI has these sizes in its code, so they are changed there."""
DIFFUSION = {
    "krea2": {
        "first.weight": (256, 64), "txtfusion.projector.weight": (1, 12),
        "blocks.0.attn.wq.weight": (256, 256), "blocks.0.attn.wk.weight": (256, 256),
        "txtfusion.layerwise_blocks.0.prenorm.scale": (640,),
    },
    "z-image": {
        "cap_embedder.1.weight": (3840, 2560), "noise_refiner.0.attention.k_norm.weight": (128,),
        "layers.0.attention.qkv.weight": (1,),
    },
    "flux": {
        "img_in.weight": (256, 64), "txt_in.weight": (256, 256),
        "vector_in.in_layer.weight": (256, 768), "single_blocks.0.linear1.weight": (1792, 256),
        "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
    },
}  # fmt: skip
TEXT_WIDTHS = {"krea2": 12 * 640, "z-image": 2560}
TOKENS = [[(token, 1.0) for token in range(5, 125)]]


def shrink(name):
    config, sizes = ENCODERS[name]
    build = config.__init__
    config.__init__ = lambda self, **given: build(self, **given | SMALL | sizes)


def shapes_of(name):
    arguments = {}, torch.bfloat16, "meta", comfy.ops.manual_cast
    if name == "gpt-oss":
        operations = comfy.ops.mixed_precision_ops()
        model = gpt_oss.GptOssModel(gpt_oss.GptOss20BConfig(), "meta", torch.bfloat16, operations)
        shapes = {key: tensor.shape for key, tensor in model.named_parameters()}
        modules = ((key, getattr(m, "_orig_shape", None)) for key, m in model.named_modules())
        return shapes | {f"{key}.weight": shape for key, shape in modules if shape}
    if name == "gemma4":
        state = gemma4.Gemma4_E2B(*arguments).state_dict()
        return {key: tensor.shape for key, tensor in state.items() if key.startswith("model.")}
    if name in ENCODERS:
        base, kind = (
            (qwen35.Qwen35, "qwen35_9b") if name == "qwen35" else (qwen3vl.Qwen3VL, "qwen3vl_8b")
        )
        state = type("Sized", (base,), {"model_type": kind})(*arguments).state_dict()
        told_by = "visual.deepstack_merger_list.0.norm.", "visual.merger.linear_fc2."
        return {
            published(key): tensor.shape
            for key, tensor in state.items()
            if key.startswith(("model.", *told_by))
        }
    probes = {key: torch.empty(shape, device="meta") for key, shape in DIFFUSION[name].items()}
    config = comfy.model_detection.model_config_from_unet(probes, "")
    config.set_inference_dtype(torch.bfloat16, None)
    state = config.get_model(probes, "", device="meta").diffusion_model.state_dict()
    if name == "flux":
        t5 = sd3_clip.T5XXLModel(device="meta", model_options={"t5xxl_model_config": T5})
        state = {f"model.diffusion_model.{key}": tensor for key, tensor in state.items()}
        state |= {f"text_encoders.t5xxl.{key}": t for key, t in t5.state_dict().items()}
    return {key: tensor.shape for key, tensor in state.items()}


def published(key):
    if key.startswith("visual."):
        return f"model.{key}"
    return key[6:] if "lm_head" in key else key.replace("model.", "model.language_model.", 1)


def make(name, path):
    torch.manual_seed(0)
    tensors = {}
    for key, shape in shapes_of(name).items():
        values = torch.randn(shape, dtype=torch.bfloat16)
        if len(shape) > 1:
            values *= 0.3 * shape[-1] ** -0.5
        else:
            values = values * 0.02 + (("norm" in key or "scalar" in key) and "bias" not in key)
        # With random queries and keys at full size, attention would amplify any difference.
        tensors[key] = values * 0.1 if name == "gemma4" and "q_norm" in key else values
    save_file(tensors, path)


def encode(clip):
    """The hidden states, and the logits of a model that can generate text."""
    clip.load_model()
    wrapper = clip.cond_stage_model
    encoder = wrapper.t5xxl if hasattr(wrapper, "t5xxl") else getattr(wrapper, wrapper.clip)
    encoder.set_clip_options({"execution_device": "cpu"})
    hidden = encoder.encode_token_weights(TOKENS)[0].float()
    logits = [encoder.transformer.logits(hidden)] if hasattr(encoder.transformer, "logits") else []
    return [hidden, *logits]


def run(name, path):
    if name in ENCODERS:
        return encode(comfy.sd.load_clip([path]))
    if name == "flux":
        options = {"output_vae": False, "te_model_options": {"t5xxl_model_config": T5}}
        model, clip, *_ = comfy.sd.load_checkpoint_guess_config(path, **options)
        (text,) = encode(clip)
    else:
        model = comfy.sd.load_diffusion_model(path)
        text = torch.randn(1, 8, TEXT_WIDTHS[name], generator=torch.Generator().manual_seed(0))
    latent = comfy.sample.fix_empty_latent_channels(model, torch.zeros(1, 16, 8, 8))
    noise, prompt = (
        comfy.sample.prepare_noise(latent, 1),
        [[text, {"pooled_output": torch.ones(1, 768)}]],
    )
    result = comfy.sample.sample(model, noise, 1, 1, "euler", "simple", prompt, prompt, latent)
    return [text, result - noise]


def without_tokenizer(clip, target=None, build=comfy.sd.CLIP.__init__, **options):
    """The files hold no tokenizers, and the tests give tokens."""
    target.tokenizer = lambda **options: None
    build(clip, target, **options)


if __name__ == "__main__":
    command, name, *paths = sys.argv[1:]
    logging.disable(logging.WARNING)  # The vision towers are left out, tensor by tensor.
    comfy.sd.CLIP.__init__ = without_tokenizer
    if name in ENCODERS:
        shrink(name)
    with torch.inference_mode():
        for path in paths:
            make(name, path) if command == "make" else torch.save(run(name, path), f"{path}.pt")
