"""diffusers itself loads what is written for it."""

import pytest
import torch
from helpers import decoded, relative_error

import weightpress as wp

diffusers = pytest.importorskip("diffusers", "0.44", reason="diffusers 0.44 is not installed")
pytest.importorskip("accelerate", reason="accelerate is not installed")

SIZES = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 128}
WEIGHTS = "diffusion_pytorch_model.safetensors"


def wan():
    model = diffusers.WanTransformer3DModel(**SIZES, ffn_dim=512, text_dim=256)
    return model, {
        "hidden_states": torch.randn(1, 16, 2, 4, 8),
        "encoder_hidden_states": torch.randn(1, 16, 256),
        "timestep": torch.tensor([500.0]),
    }


def flux():
    model = diffusers.FluxTransformer2DModel(**SIZES, num_single_layers=1, joint_attention_dim=256)
    return model, {
        "hidden_states": torch.randn(1, 16, 64),
        "encoder_hidden_states": torch.randn(1, 16, 256),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.arange(48.0).reshape(16, 3),
        "txt_ids": torch.zeros(16, 3),
    }


def saved(make, folder):
    torch.manual_seed(0)
    model, inputs = make()
    model.eval().bfloat16().save_pretrained(folder, max_shard_size="3MB")
    return model, {name: value.bfloat16() for name, value in inputs.items()}


@torch.no_grad()
def output_of(model, inputs):
    return model(**inputs).sample


@pytest.mark.parametrize("format", ["fp8", "int8-convrot"])
@pytest.mark.parametrize("make", [wan, flux])
def test_a_quantized_folder_loads_with_the_error_of_its_format(tmp_path, make, format):
    pytest.importorskip("comfy_kitchen", reason="comfy-kitchen is not installed")
    model, inputs = saved(make, tmp_path / "in")
    exact, folder = output_of(model, inputs), tmp_path / "out"
    report = wp.save(wp.quantize(wp.load(tmp_path / "in"), format=format, target="any"), folder)
    assert "from_single_file" in str(report.to_dict())
    # from_pretrained cannot load such layers. Without the config, it would ignore their scales.
    with pytest.raises((TypeError, ValueError), match="Comfy"):
        type(model).from_pretrained(folder)
    loaded = type(model).from_single_file(
        str(folder / WEIGHTS),
        config=str(folder),
        quantization_config=diffusers.ComfyQuantizationConfig(),
    )
    model.load_state_dict(decoded(folder))
    error, of_the_format = (relative_error(output_of(m, inputs), exact) for m in (loaded, model))
    print(f"{make.__name__} {format}: {error:.2%}, and {of_the_format:.2%} when decoded")
    assert 0 < error < min(1.5 * of_the_format, 0.03)


def test_a_gguf_of_wan_loads(tmp_path):
    model, inputs = saved(wan, tmp_path / "in")
    output = wp.save(wp.quantize(wp.load(tmp_path / "in"), format="q8_0")).output
    loaded = type(model).from_single_file(
        str(output),
        config=str(tmp_path / "in"),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16),
        torch_dtype=torch.bfloat16,
    )
    error = relative_error(output_of(loaded, inputs), output_of(model, inputs))
    print(f"q8_0: {error:.2%}")
    assert error < 0.01
