"""Small models whose modulation only the timestep drives, and their embedder written in torch."""

import torch

QWEN = "time_text_embed.timestep_embedder.linear_1", "time_text_embed.timestep_embedder.linear_2"
H3 = "time_embedder.proj_in", "time_embedder.proj_out"


def _layers(shapes, seed):
    random, tensors = torch.Generator().manual_seed(seed), {}
    for name, (rows, columns) in shapes.items():
        tensors[f"{name}.weight"] = torch.randn(rows, columns, generator=random) / columns**0.5
        tensors[f"{name}.bias"] = torch.randn(rows, generator=random) * 0.1
    return tensors


def qwen_like(seed=0):
    """Four blocks. As in a trained embedder, the fast sinusoids have little weight."""
    shapes = {QWEN[0]: (256, 256), QWEN[1]: (512, 256)}
    for block in range(4):
        shapes[f"transformer_blocks.{block}.txt_mod.1"] = 256, 512
        shapes[f"transformer_blocks.{block}.attn.to_q"] = 256, 256
    tensors = _layers(shapes, seed)
    tensors[f"{QWEN[0]}.weight"] *= torch.linspace(0, 1.5, 128).pow(6).repeat(2)
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def h3_like(seed=0):
    shapes = {H3[0]: (256, 256), H3[1]: (256, 256), "final_layer.adaln_proj.linear": (64, 256)}
    for block in range(2):
        shapes[f"blocks.{block}.adaln_proj.linear"] = 2304, 256
        shapes[f"blocks.{block}.mlp.fc1"] = 256, 256
    return {name: tensor.bfloat16() for name, tensor in _layers(shapes, seed).items()}


def linear(tensors, name, x):
    return x @ tensors[f"{name}.weight"].float().T + tensors[f"{name}.bias"].float()


def modulation_input(tensors, names, timesteps):
    angles = timesteps[:, None] * 10_000 ** -(torch.arange(128) / 128)
    x = torch.cat([angles.cos(), angles.sin()], 1)
    for name in names:
        x = torch.nn.functional.silu(linear(tensors, name, x))
    return x
