"""Each silent fault shows in the real loader, and is gone after the repair that inspect gives."""

import shutil

import faulty_files
import pytest
import torch
from comfy_server import WorkflowFailed
from helpers import decoded, noise, read, relative_error, write

import weightpress as wp

LAYER = "blocks.0.ffn.0"


def loading_error(comfy, path, loader="UNETLoader"):
    """The worst relative error of a loaded weight against our decoding of the same file."""
    shutil.copy(path, comfy.base / "models" / "checkpoints")
    weights, errors = comfy.sample(path.name, loader)[1], []
    for name, ours in decoded(path).items():
        name = name.removeprefix(faulty_files.PREFIX).replace("_norm.scale", "_norm.weight")
        errors.append((weights[name] - ours).norm() / (ours.float().norm() + 1e-9))
    return torch.stack(errors).nan_to_num(torch.inf).max()


@pytest.mark.parametrize(
    "kind",
    [
        "undeclared",
        "zero_scale",
        "header_prefix",
        "legacy_not_e4m3",
        "scaled_16_bit",
        "ignored_scale",
    ],
)
def test_wrong_weights(comfy, run, kind):
    faulty = getattr(faulty_files, kind)(read(comfy.make("wan")), LAYER)
    path = write(comfy.models / f"{kind}.safetensors", *faulty)
    loader = "CheckpointLoaderSimple" if kind == "header_prefix" else "UNETLoader"
    assert loading_error(comfy, path, loader) > 0.02
    assert loading_error(comfy, faulty_files.repair(path, kind, run), loader) == 0


def test_packed_probe(comfy, run):
    faulty = faulty_files.packed_probe(read(comfy.make("flux")), None)
    path = write(comfy.models / "packed.safetensors", *faulty)
    with pytest.raises(WorkflowFailed, match="shape"):
        comfy.sample(path.name)
    assert loading_error(comfy, faulty_files.repair(path, "packed_probe", run)) == 0


def test_inputs_clip(comfy, run):
    path = write(
        comfy.models / "clips.safetensors",
        *faulty_files.input_clips(read(comfy.make("wan")), LAYER),
    )
    ours = wp.save(
        wp.quantize(wp.load(comfy.make("wan"))), comfy.models / "no_clip.safetensors"
    ).output
    errors = [
        comfy.run(probe=("ProbeLargeInputs", {"name": file.name, "layer": LAYER}))["probe"][
            "error"
        ][0]
        for file in (path, faulty_files.repair(path, "input_clips", run), ours)
    ]
    assert errors[0] > 0.5 and max(errors[1:]) < 0.01


def test_diffusers_names(comfy, run):
    comfy.make("flux")
    comfy.run(probe=("ProbeDiffusers", {"family": "flux", "name": "diffusers.safetensors"}))
    source = comfy.models / "diffusers.safetensors"
    expected = comfy.sample(source.name)[0]
    tensors = faulty_files.quantized(read(source), "transformer_blocks.0.attn.to_out.0")
    path = write(comfy.models / "diffusers_fp8.safetensors", tensors)
    assert not relative_error(comfy.sample(path.name)[0], expected) < 0.2
    repaired = faulty_files.repair(path, "diffusers_names", run)
    assert relative_error(comfy.sample(repaired.name)[0], expected) < 0.05


def test_clip_loader_ignores_scales(comfy, run):
    layer = "text_model.encoder.layers.0.mlp.fc1"
    tensors = faulty_files.quantized({f"{layer}.weight": noise(3072, 768)}, layer)
    path = write(comfy.base / "models" / "text_encoders" / "clip_l.safetensors", tensors)
    norms = [
        comfy.run(
            loader=("CLIPLoader", {"clip_name": file.name, "type": "stable_diffusion"}),
            probe=("ProbeClipNorm", {"clip": ["loader", 0], "layer": layer}),
        )["probe"]["norm"][0]
        for file in (path, faulty_files.repair(path, "loader_ignores_scales", run))
    ]
    true = noise(3072, 768).float().norm().item()
    assert norms[0] > 100 * true and norms[1] == pytest.approx(true, rel=0.01)


@pytest.mark.parametrize("server", ["comfy", "old_comfy"])
def test_only_legacy_serves_the_old_host(request, server):
    host = request.getfixturevalue(server)
    source = host.make("wan")
    legacy, modern = (host.models / f"{name}.safetensors" for name in ("legacy", "modern"))
    wp.save(wp.quantize(wp.load(source), "fp8"), legacy, convention="legacy")
    wp.save(wp.convert(wp.load(legacy)), modern, convention="comfy")
    expected = host.sample(source.name)[0]
    latent, weights, _ = host.sample(legacy.name)
    assert relative_error(latent, expected) < 0.1
    assert torch.equal(weights[f"{LAYER}.weight"], decoded(legacy)[f"{LAYER}.weight"])
    garbage = not relative_error(host.sample(modern.name)[0], expected) < 0.1
    assert garbage == (server == "old_comfy")
    assert "before 0.3.68 it loads as garbage" in str(wp.inspect(modern))
