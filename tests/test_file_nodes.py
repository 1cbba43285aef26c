"""The nodes that need no model, run against a stand-in for ComfyUI."""

import pytest
import torch
from helpers import block_model, noise, read, write
from stub_host import StubHost


@pytest.fixture
def host(tmp_path, monkeypatch):
    return StubHost(tmp_path, monkeypatch)


@pytest.fixture
def source(host):
    return write(host.models / "diffusion_models" / "m.safetensors", block_model())


@pytest.mark.parametrize(
    ("source_folder", "expected"),
    [
        *((kind, kind) for kind in ("vae", "loras", "controlnet", "clip_vision", "text_encoders")),
        ("diffusers/pipeline/vae", "vae"),
        ("diffusers/pipeline/transformer", "diffusion_models"),
    ],
)
def test_the_auto_folder_is_of_the_sources_kind(host, source_folder, expected):
    source = write(host.models / source_folder / "m.safetensors", block_model())
    host.run("SaveSafetensors", checkpoint=host.load(source))
    assert (host.models / expected / "m_converted.safetensors").exists()


def test_save_does_not_replace_the_like_file(host, source):
    plan = host.run("QuantizeFP8Scaled", checkpoint=host.load(source)).outputs[0]
    host.run("SaveSafetensors", checkpoint=plan, filename="like")
    like = host.load(source.with_name("like.safetensors"))
    plan = host.run("WeightpressQuantize", checkpoint=host.load(source), like=like).outputs[0]
    with pytest.raises(Exception, match="is the input"):
        host.run("SaveSafetensors", checkpoint=plan, filename="like", overwrite=True)


def test_save_refuses_the_name_of_another_container(host, source):
    with pytest.raises(Exception, match=r"does not write \.ckpt"):
        host.run("SaveSafetensors", checkpoint=host.load(source), filename="x.ckpt")


def test_load_chooses_among_a_pickles_weights(host, source):
    sets = {"params": {"a.weight": noise(4, 4)}, "params_ema": {"a.weight": noise(4, 4, seed=1)}}
    torch.save(sets, path := source.with_name("a.pth"))
    with pytest.raises(Exception, match="the weights_key input"):
        host.load(path)
    checkpoint = host.load(path, weights_key="params_ema")
    assert "Problems" in host.run("WeightpressInspect", checkpoint=checkpoint).outputs[0]
    host.run("SaveSafetensors", checkpoint=checkpoint, filename="ema")
    assert torch.equal(read(path.with_name("ema.safetensors"))["a.weight"], noise(4, 4, seed=1))
