"""What the host says of files that are incomplete, odd, or meant for something else."""

import os
import re
import sys
from pathlib import Path

import pytest
from headers import headers, write_header

import weightpress as wp
from weightpress.cli.demo import write_demo_model
from weightpress.core.analysis.inspection import inspect_with
from weightpress.core.job import prepare
from weightpress.core.loaders.comfyui import ComfyUI
from weightpress.core.loaders.host_process import host_in
from weightpress.core.opening import LoadOptions
from weightpress.core.saving.options import SaveOptions

ROOT, PYTHON = os.environ.get("COMFYUI_ROOT"), os.environ.get("COMFYUI_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(not ROOT, reason="set COMFYUI_ROOT to run the host tests")


@pytest.fixture(scope="module")
def host():
    with host_in(Path(ROOT), PYTHON) as host:
        yield host


@pytest.fixture
def inspected(host, tmp_path):
    def inspected(tensors):
        path = write_header(tmp_path / "model.safetensors", {"tensors": tensors})
        return inspect_with(ComfyUI(host=host), path, LoadOptions(), None)

    return inspected


def without(name, pattern):
    return {k: v for k, v in headers()[name]["tensors"].items() if not re.search(pattern, k)}


def verdict_on(checkpoint, convention, loader):
    return prepare(checkpoint, SaveOptions(convention=convention), loader).layout.verdict


@pytest.mark.parametrize(
    ("name", "pattern", "lacking"),
    [
        ("t5xxl (+clip_l)", "^shared", "shared.weight"),
        ("t5-base", r"^(?!encoder\.block\.)", "shared.weight"),
        ("Qwen3 0.6B anima", r"embed_tokens|^model\.norm", "embed_tokens.weight"),
        ("VAE SD", "^encoder|quant_conv", "encoder.conv_in.weight"),
    ],
)
def test_a_model_that_lacks_a_whole_part_is_wrong(inspected, name, pattern, lacking):
    inspection = inspected(without(name, pattern))
    assert (inspection.loader.verdict, inspection.loader.checked_by) == ("wrong", "host")
    assert lacking in {problem.message.tensor for problem in inspection.problems}


@pytest.mark.parametrize(
    ("name", "pattern"), [("Qwen3 0.6B anima", r"^model\.norm"), ("Wan 1.3B", r"head\.bias")]
)
def test_a_model_that_lacks_a_vector_is_not_verified(inspected, name, pattern):
    inspection = inspected(without(name, pattern))
    assert inspection.loader.verdict == "unverified" and "damaged" not in str(inspection)
    assert "missing_tensor" in {problem.kind for problem in inspection.problems}


def test_no_loader_opens_a_file_without_tensors(inspected):
    verdict = inspected({}).loader
    assert (verdict.verdict, verdict.identity) == ("unverified", None)


def test_a_trainers_prefix_is_named(inspected):
    text = str(inspected({f"module.{k}": v for k, v in headers()["Wan 1.3B"]["tensors"].items()}))
    assert "prefix 'module.'" in text and "newer ComfyUI" not in text


@pytest.fixture
def demo(tmp_path):
    return wp.load(write_demo_model(tmp_path / "demo.safetensors"))


def test_the_demo_model_loads(host, demo):
    verdict = verdict_on(wp.quantize(demo), "comfy", ComfyUI(host=host))
    assert (verdict.verdict, verdict.checked_by, list(verdict.notes)) == ("loads", "host", [])


def test_a_named_release_counts_beside_the_host(host, demo):
    loader = ComfyUI(host=host, release=(0, 3, 60))
    verdict = verdict_on(wp.quantize(demo), "comfy", loader)
    assert verdict.verdict == "wrong" and "0.3.60 cannot load it" in verdict.notes[0].cause
    assert verdict_on(wp.quantize(demo), "legacy", loader).verdict == "loads"


def test_the_host_judges_a_plain_file_for_another_program(host, demo):
    verdict = verdict_on(wp.dequantize(demo), "deepseek", ComfyUI(host=host))
    assert (verdict.verdict, verdict.checked_by) == ("loads", "host")


def test_a_language_model_that_comfyui_lacks_is_not_a_failure_of_the_check(inspected):
    shapes = {"self_attn.q_proj": [576, 576], "post_attention_layernorm": [576]}
    tensors = {f"model.layers.0.{name}.weight": ["BF16", shape] for name, shape in shapes.items()}
    verdict = inspected(tensors).loader
    assert verdict.verdict == "unverified" and "cannot open this model" in verdict.reason.cause
