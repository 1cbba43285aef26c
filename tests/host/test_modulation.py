"""Modulation that is calibrated by the timestep, or pruned, is right in ComfyUI."""

import pytest
import torch
from comfy_script import script_in_comfyui
from helpers import relative_error

import weightpress as wp

pytestmark = pytest.mark.needs_comfyui("0.33", "MiniMax H3 and w4a8")


@pytest.fixture(scope="module")
def ask():
    with script_in_comfyui("modulation.py") as ask:
        yield ask


def test_qwen_images_modulation_in_4_bits_is_as_good_as_uncalibrated_int8(ask, tmp_path):
    ask("make", "qwen", source := tmp_path / "qwen.safetensors", 0.1)
    ask("modulate", source)

    def error(format, declared, **options):
        output = wp.save(wp.quantize(wp.load(source), format, **options)).output
        assert ask("modulate", output) == declared
        return relative_error(torch.load(f"{output}.pt"), torch.load(f"{source}.pt"))

    int8 = error("int8-convrot", "int8_tensorwise", effort="fast")
    assert error("w4a8", "asym_w4a8_int8") < int8 and error("nvfp4", "nvfp4") < int8


def test_a_pruned_h3_samples_as_its_source_does(ask, tmp_path):
    ask("make", "h3", source := tmp_path / "h3.safetensors", 1)
    assert not ask("sample", source)

    def errors(checkpoint, name):
        report = wp.save(checkpoint, tmp_path / f"{name}.safetensors")
        assert report.loader.verdict == "loads" and ask("sample", report.output)
        pairs = zip(torch.load(f"{report.output}.pt"), torch.load(f"{source}.pt"), strict=True)
        return [relative_error(*pair) for pair in pairs]

    assert max(errors(wp.convert(wp.load(source), prune_modulation=True), "pruned")) < 1e-4
    assert (
        max(errors(wp.quantize(wp.load(source), "int8-convrot", prune_modulation=True), "int8"))
        < 0.03
    )
