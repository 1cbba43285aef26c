import pytest
import torch
from helpers import E4M3, E5M2, metadata_of, noise, raw, read, scaled, write

import weightpress as wp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_save_takes_every_dtype_stride_and_device(tmp_path):
    names = (
        "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn complex64"
    )
    tensors = {}
    for name in names.split():
        whole = torch.arange(24.0, device=DEVICE).reshape(4, 6).to(getattr(torch, name))
        views = {
            "whole": whole,
            "T": whole.T,
            "column": whole[:, 1],
            "scalar": whole[1, 1],
            "none": whole[:0],
        }
        tensors |= {f"{name} {view}": tensor for view, tensor in views.items()}
    tensors["parameter"] = torch.nn.Parameter(noise(3))
    wp.save_safetensors(tensors, tmp_path / "a.safetensors")
    for result in (
        read(tmp_path / "a.safetensors"),
        wp.load_safetensors(tmp_path / "a.safetensors"),
    ):
        assert {n: raw(t) for n, t in result.items()} == {
            n: raw(t.detach().cpu().clone(memory_format=torch.contiguous_format))
            for n, t in tensors.items()
        }


def test_metadata(tmp_path):
    with pytest.warns(UserWarning, match="'steps'"):
        wp.save_safetensors({}, tmp_path / "a.safetensors", {"steps": 10, "name": "x"})
    with pytest.raises(wp.WeightpressError, match="key 1 is not a string"):
        wp.save_safetensors({}, tmp_path / "a.safetensors", {1: "x"})
    with pytest.raises(wp.WeightpressError, match="tensor 'a': it is a list"):
        wp.save_safetensors({"a": [1]}, tmp_path / "a.safetensors")
    assert metadata_of(tmp_path / "a.safetensors") == {"steps": "10", "name": "x"}


def test_numbered_splits_with_a_cast_and_a_device(tmp_path):
    write(tmp_path / "m-00001-of-00002.safetensors", {"a": noise(2, 3)}, {"k": "v"})
    second = write(tmp_path / "m-00002-of-00002.safetensors", {"ids": torch.arange(3)})
    with wp.open_safetensors(second) as file:
        assert (file.keys(), file.metadata()) == (["a", "ids"], {"k": "v"})
        assert raw(file.get_tensor("a")) == raw(noise(2, 3))
        with pytest.raises(KeyError):
            file.get_tensor("b")
    result = wp.load_safetensors(second, DEVICE, torch.float32)
    assert torch.equal(result["a"], noise(2, 3).float().to(DEVICE))
    assert result["ids"].dtype == torch.int64


@pytest.mark.parametrize(
    ("bits", "mantissa", "dtype"),
    [(8, 3, E4M3), (8, 2, E5M2), (16, 10, torch.half), (16, 7, torch.bfloat16)],
)
def test_small_floats_agree_with_torchs(bits, mantissa, dtype):
    largest = torch.finfo(dtype).max
    values = torch.arange(0, 0x7F800000, 1 << 12, dtype=torch.int32).view(torch.float32)
    assert wp.largest_float(bits, mantissa) == largest
    expected = -values.clamp(max=largest).to(dtype).float()
    assert torch.equal(wp.round_to_float(-values, bits, mantissa), expected)


def test_small_floats_without_a_dtype():
    assert [wp.largest_float(*width) for width in [(4, 1), (6, 3), (6, 2)]] == [6, 7.5, 28]
    assert wp.round_to_float(torch.tensor([0.25, 0.75, -2.5, 9]), 4, 1).tolist() == [0, 1, -2, 6]
    assert wp.round_to_float(torch.tensor([-1.0]), signed=False) == 0
    with pytest.raises(wp.WeightpressError, match="exponent"):
        wp.largest_float(4, 3)


def test_load_fp8_scales(tmp_path):
    for nothing in (None, {}, tmp_path, tmp_path / "absent.pth"):
        with pytest.raises(wp.WeightpressError):
            wp.load_fp8_scales(nothing)
    torch.save({"a": torch.tensor(1.0)}, tmp_path / "fp8_scales.pth")
    assert wp.load_fp8_scales(tmp_path) == wp.load_fp8_scales({"a": 1}) == {"a": 1}
    path = write(tmp_path / "fp8_scales.safetensors", {"a": torch.tensor(2.0)})
    assert wp.load_fp8_scales(tmp_path) == wp.load_fp8_scales(str(path)) == {"a": 2}


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(16, 8)


class Scaling(Plain):
    def __init__(self):
        super().__init__()
        self.fc.register_buffer("weight_scale", torch.ones(1))


class Pretrained(Plain):
    """Like transformers, it casts FP8 codes to its own dtype as it loads."""

    def save_pretrained(self, folder):
        wp.save_safetensors(self.state_dict(), f"{folder}/diffusion_pytorch_model.safetensors")

    @classmethod
    def from_pretrained(cls, folder):
        model = cls()
        model.load_state_dict(read(f"{folder}/diffusion_pytorch_model.safetensors"))
        return model


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (Plain, Plain),
        (Scaling, Plain),
        (Plain, Scaling),
        (Scaling, Scaling),
        (Pretrained, Pretrained),
    ],
)
@pytest.mark.parametrize("pickled", [False, True])
def test_scales_are_applied_exactly_once(tmp_path, saved, loaded, pickled):
    model, (codes, scale) = saved(), scaled(noise(8, 16))
    model.fc.weight = torch.nn.Parameter(codes, requires_grad=False)
    getattr(model.fc, "weight_scale", torch.ones(1)).fill_(scale)
    wp.save_quantized_model(model, tmp_path / "m", {"fc.weight_scale": scale})
    if pickled and saved is not Pretrained:
        (tmp_path / "m" / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "m" / "pytorch_model.bin")
    result = wp.load_quantized_model(loaded, tmp_path / "m", DEVICE).fc
    effective = result.weight * getattr(result, "weight_scale", 1)
    assert effective.device.type == DEVICE
    assert torch.equal(effective.cpu(), codes.float() * scale)
    assert torch.equal(result.bias.cpu(), model.fc.bias)


def test_a_model_of_another_class(tmp_path):
    write(tmp_path / "model.safetensors", {"fc.weight": noise(8, 16)})
    with pytest.raises(wp.WeightpressError, match=r"lacks the model's fc\.bias"):
        wp.load_quantized_model(Plain, tmp_path)
