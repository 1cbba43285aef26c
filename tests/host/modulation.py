"""Reduced forms of Qwen-Image and MiniMax H3 in the stock loader, for ``test_modulation.py``."""

import comfy.cli_args
import torch
from safetensors.torch import save_file

comfy.cli_args.args.cpu = True
import comfy.model_detection  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
import comfy.supported_models  # noqa: E402
from comfy.nested_tensor import NestedTensor  # noqa: E402

PROBES = {
    "qwen": {
        "txt_norm.weight": (3584,), "img_in.weight": (1024, 64),
        **{f"transformer_blocks.{block}.img_mod.1.weight": (1,) for block in range(3)},
    },
    "h3": {
        "video_patch_proj.weight": (256, 96), "audio_patch_proj.weight": (256, 32),
        "final_layer.video_out.weight": (96, 256), "final_layer.audio_out.weight": (32, 256),
        "blocks.0.attn.q_norm.weight": (128,), "blocks.0.attn.qkv_proj.weight": (768, 256),
        "blocks.0.mlp.fc1.weight": (512, 256), "blocks.1.mlp.fc1.weight": (512, 256),
        "blocks.2.mlp.fc1.weight": (512, 256), "condition_proj.weight": (256, 64),
        "time_embedder.proj_in.weight": (256, 256), "time_embedder.proj_out.weight": (512, 256),
        "token_refiner.blocks.0.mlp.fc1.weight": (512, 256), "rope.inv_freq": (16,),
    },
}  # fmt: skip
# ComfyUI has Qwen-Image's width in its code, so it is changed there.
comfy.supported_models.QwenImage.unet_extra_config = {"num_attention_heads": 8}


def make(name, path, gain):
    probes = {key: torch.empty(shape, device="meta") for key, shape in PROBES[name].items()}
    config = comfy.model_detection.model_config_from_unet(probes, "")
    config.set_inference_dtype(torch.bfloat16, None)
    state = config.get_model(probes, "", device="meta").diffusion_model.state_dict()
    torch.manual_seed(0)
    tensors = {}
    for key, tensor in state.items():
        size = gain * tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.02
        values = torch.randn(tensor.shape) * size + ("norm" in key and tensor.ndim == 1)
        tensors[key] = values.bfloat16()
    save_file(tensors, path)


@torch.inference_mode()
def modulate(path):
    """Save the middle block's modulation at random timesteps, as ComfyUI's kernels compute it."""
    network = comfy.sd.load_diffusion_model(path).model.diffusion_model
    timesteps = torch.rand(64, generator=torch.Generator().manual_seed(0))
    embedded = network.time_text_embed(timesteps, torch.zeros(1))
    layer = network.transformer_blocks[1].img_mod
    torch.save(layer(embedded), f"{path}.pt")
    return getattr(layer[1], "quant_format", None)


@torch.inference_mode()
def sample(path):
    """Save what sampling H3 adds to the noise of its video and of its audio."""
    model = comfy.sd.load_diffusion_model(path)
    text = [[torch.randn(1, 8, 64, generator=torch.Generator().manual_seed(0)), {}]]
    latent = NestedTensor((torch.zeros(1, 24, 2, 4, 4), torch.zeros(1, 32, 2, 8)))
    noise = comfy.sample.prepare_noise(latent, 1)
    result = comfy.sample.sample(model, noise, 4, 1, "euler", "simple", text, text, latent, seed=1)
    torch.save([a - b for a, b in zip(result.unbind(), noise.unbind(), strict=True)], f"{path}.pt")
    return model.model.diffusion_model.use_adaln_curves
