"""A converted model of diffusers or transformers gives the same output in ComfyUI."""

import os
import shutil

import pytest
from comfy_script import script_in_comfyui
from headers import headers, write_header

import weightpress as wp
from weightpress.core.job import prepare
from weightpress.core.loaders.options import HostOptions
from weightpress.core.saving.options import SaveOptions

MODELS = [
    "wan", "wan image", "wan vace", "flux", "flux2", "chroma", "longcat", "qwen_image", "krea2",
    "hunyuan_video", "hunyuan_video_15", "ltx", "ltx2", "ltx2 newer", "ltx2 with_audio",
    "ltx2 newer with_audio", "cogvideox", "cosmos_predict2", "unet", "unet xl", "minimax_h3",
]  # fmt: skip
"""Each is a function in ``diffusers_models.py``, and the options to turn on."""


@pytest.fixture(scope="module")
def script():
    with script_in_comfyui("diffusers_models.py", needs=["diffusers"]) as ask:
        yield ask


def converted(script, tmp_path, *model):
    script("save", folder := tmp_path / "pipeline", *model)
    return folder, wp.save(wp.convert(wp.load(folder))).output


@pytest.mark.parametrize("name", MODELS)
def test_the_output_is_that_of_diffusers(script, tmp_path, name):
    error = script("error_in_comfyui", *converted(script, tmp_path, *name.split()))
    shutil.rmtree(tmp_path)
    assert error < 1e-4


def test_cosmos_1_converts_back(script, tmp_path):
    """ComfyUI builds this model only with 7 or 14 billion weights."""
    assert script("converts_back", *converted(script, tmp_path, "cosmos1"))


@pytest.fixture(scope="module")
def encoders():
    with script_in_comfyui("transformers_models.py") as ask:
        yield ask


@pytest.mark.parametrize("name", ["UMT5", "CLIP", "Gemma 2", "Gemma 3", "Mistral 3", "Qwen2.5-VL"])
def test_the_output_is_that_of_transformers(encoders, tmp_path, name):
    kind, folder = "encoder" if name in ("UMT5", "CLIP") else "decoder", tmp_path / "pipeline"
    encoders(f"save_{kind}", folder, name)
    output = wp.save(wp.convert(wp.load(folder, part="text_encoder"))).output
    # CLIP's projection is a part of another class of transformers, and few models use it.
    lacks_projection = "clip missing: ['text_projection.weight']"
    error = encoders(f"{kind}_error", folder, name, output, complaints=(lacks_projection,))
    shutil.rmtree(tmp_path)
    assert error < 1e-4


@pytest.mark.skipif(not os.environ.get("COMFYUI_ROOT"), reason="set COMFYUI_ROOT")
def test_each_part_of_an_all_in_one_file_opens_in_its_loader(tmp_path):
    host = {
        "comfyui": os.environ["COMFYUI_ROOT"],
        "comfyui_python": os.environ.get("COMFYUI_PYTHON"),
    }
    verdicts = {}
    with HostOptions(**host).opened() as loader:
        for name in ("SDXL", "SD1.5", "Flux schnell+T5+clip+VAE", "Wan+UMT5", "Lumina2+Gemma2"):
            path = write_header(tmp_path / "all.safetensors", headers()[f"all-in-one {name}"])
            for part in wp.inspect(path).to_dict()["parts"]:
                checkpoint = wp.load(path, part=part["name"])
                verdict = prepare(checkpoint, SaveOptions(), loader).layout.verdict
                verdicts[name, part["name"]] = verdict.verdict, verdict.checked_by
    assert len(verdicts) > 12 and set(verdicts.values()) == {("loads", "host")}, verdicts
