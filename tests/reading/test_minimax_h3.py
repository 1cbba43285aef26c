"""LoRAs for MiniMax H3: with the names of diffusers, and on the pruned model."""

import pytest
import torch
from helpers import converted, noise, relative_error, write

import weightpress as wp

MODEL = {
    "video_patch_proj.weight": noise(192, 96),
    "blocks.0.attn.qkv_proj.weight": noise(768, 192),  # The heads are wider than the model.
    "blocks.0.mlp.fc1.weight": noise(512, 192),
    "blocks.0.adaln_proj.linear.weight": noise(384, 8),
    "adaln_t_table": noise(1025, 8),
}


def merged(tmp_path, shapes, partial=False):
    """The model with a LoRA for these layers, and the change of each."""
    lora, changes = {}, {}
    for seed, (name, (rows, columns)) in enumerate(shapes.items()):
        up, down = noise(rows, 4, seed=seed).float() * 9, noise(4, columns, seed=-seed).float() * 9
        lora |= {f"{name}.lora_B.default.weight": up, f"{name}.lora_A.default.weight": down}
        changes[name] = up @ down
    model = write(tmp_path / "h3.safetensors", {name: t.float() for name, t in MODEL.items()})
    path = write(tmp_path / "lora.safetensors", lora)
    return converted(wp.apply_lora(wp.load(model), path, lora_partial=partial)), changes


def test_a_lora_with_the_names_of_diffusers_reaches_its_rows(tmp_path):
    shapes = {f"transformer_blocks.0.attn.to_{x}": (256, 192) for x in "qkv"}
    result, changes = merged(tmp_path, shapes | {"transformer_blocks.0.ff.net.0.proj": (512, 192)})
    *qkv, gated = changes.values()
    for name, change in {"attn.qkv_proj": torch.cat(qkv), "mlp.fc1": gated.roll(256, 0)}.items():
        key = f"blocks.0.{name}.weight"
        assert relative_error(result[key] - MODEL[key], change) < 1e-4


@pytest.mark.parametrize(
    "layer", ["transformer_blocks.0.adaln_proj.linear", "time_embedder.linear_2"]
)
def test_a_lora_of_the_full_model_is_refused_on_a_pruned_one(tmp_path, layer):
    shapes = {"blocks.0.mlp.fc1": (512, 192), layer: (384, 64)}
    with pytest.raises(wp.WeightpressError, match=r"h3\.safetensors is pruned"):
        merged(tmp_path, shapes)
    result, _ = merged(tmp_path, shapes, partial=True)
    assert not result["blocks.0.mlp.fc1.weight"].equal(MODEL["blocks.0.mlp.fc1.weight"].float())


def test_a_lora_of_the_pruned_model_fits_it(tmp_path):
    result, changes = merged(tmp_path, {"blocks.0.adaln_proj.linear": (384, 8)})
    key = "blocks.0.adaln_proj.linear"
    assert relative_error(result[f"{key}.weight"] - MODEL[f"{key}.weight"], changes[key]) < 1e-4
