"""Tables, banks of experts and bundled encoders compute the right result in the stock loaders."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import relative_error

import weightpress as wp

ROOT, PYTHON = os.environ.get("COMFYUI_ROOT"), os.environ.get("COMFYUI_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(not ROOT, reason="set COMFYUI_ROOT to run the host tests")
MOST_ERROR = {"int8-convrot": 0.12, "fp8": 0.35, "nvfp4": 0.35}
"""Deep models of random weights amplify the error. One lost scale gives an error of 1 or more."""


def in_comfyui(*arguments):
    script = Path(__file__).with_name("reduced.py").read_text()
    subprocess.run([PYTHON, "-c", script, *arguments], cwd=ROOT, check=True)


@pytest.mark.needs_comfyui("0.33", "the models of the table")
@pytest.mark.parametrize(
    ("name", "formats", "layer"),
    [
        ("krea2", ["fp8"], "blocks.0.attn.gate.weight"),
        ("z-image", ["int8-convrot"], "noise_refiner.0.attention.qkv.weight"),
        ("flux", ["fp8"], "text_encoders.t5xxl.transformer.shared.weight"),
        ("gemma4", ["int8-convrot", "fp8"], "model.embed_tokens_per_layer.weight"),
        ("qwen3vl", ["int8-convrot", "fp8"], "lm_head.weight"),
        ("qwen35", ["int8-convrot"], "model.language_model.embed_tokens.weight"),
        ("gpt-oss", ["nvfp4", "fp8"], "layers.9.mlp.experts.down_proj.weight"),
    ],
)
def test_it_samples_or_encodes_as_its_source_does(tmp_path, name, formats, layer):
    in_comfyui("make", name, source := tmp_path / "source.safetensors")
    reports = [wp.save(wp.quantize(wp.load(source), format, tables=True)) for format in formats]
    in_comfyui("run", name, source, *(report.output for report in reports))
    expected = torch.load(f"{source}.pt")
    for format, report in zip(formats, reports, strict=True):
        assert next(tensor.format for tensor in report.tensors if tensor.name == layer) == format
        errors = list(map(relative_error, torch.load(f"{report.output}.pt"), expected))
        assert 0 < max(errors) < MOST_ERROR[format]
