"""Reading and switching ComfyUI's official templates, with the frontend's own prompt as judge."""

import os
import re

import pytest
from browser import SETTINGS, wait_for_frontend, watched_page
from comfy_server import serve
from official_templates import FOLDER, template, with_local_models

import weightpress as wp
from weightpress.core.workflows.documents import graph_of
from weightpress.core.workflows.switching import Replacement, switched
from weightpress.core.workflows.uses import loras_on, uses_in

IN_CI = (
    "video_wan2_2_14B_i2v",
    "image_qwen_image",
    "video_ltx2_t2v",
    "image_flux2_klein_text_to_image",
)
NAMES = [pytest.param(n, marks=[pytest.mark.ci] * (n in IN_CI)) for n in with_local_models()]
PROMPT = """async workflow => {
  await app.loadGraphData(workflow, true, false, app.extensionManager.workflow.activeWorkflow);
  return (await app.graphToPrompt()).output;
}"""
HAS_GGUF = bool(os.environ.get("COMFYUI_GGUF_ROOT"))
FILE = re.compile(r"[^\n]*\.(safetensors|sft|gguf|ckpt|pth?|bin)")


@pytest.fixture(scope="module")
def prompt_of(tmp_path_factory, browser, frontend):
    with serve("COMFYUI_ROOT", tmp_path_factory.mktemp("templates"), frontend) as server:
        server.call("/settings", SETTINGS)
        with watched_page(browser, server.url, viewport={"width": 400, "height": 300}) as page:
            page.goto(server.url)
            wait_for_frontend(page)
            page.evaluate("app.canvas.draw = () => {}")
            yield lambda workflow: without_snapshots(page.evaluate(PROMPT, workflow))


def without_snapshots(prompt):
    """A 3D viewer puts a new picture of itself into each prompt."""
    for node in prompt.values():
        if "3D" in str(node["class_type"]):
            node["inputs"].pop("image", None)
    return prompt


def files_in(prompt):
    values = (value for node in prompt.values() for value in node["inputs"].values())
    return {value for value in values if isinstance(value, str) and FILE.fullmatch(value)}


def replacements_for(workflow):
    """With that pack every other model becomes GGUF, and every LoRA is baked that can be."""
    graph, found = graph_of(workflow), {}
    for number, use in enumerate(use for use in uses_in(graph) if use.role):
        baked = len(loras_on(use, graph).common) if use.role == "model" else 0
        gguf, stock = (f"new{number}.{suffix}" for suffix in ("gguf", "safetensors"))
        tries = [Replacement(gguf, True, baked)] * (HAS_GGUF and number % 2 == 0) + [
            Replacement(stock, False, baked)
        ]
        for replacement in tries:
            try:
                switched(workflow, {use.key: replacement})
                break
            except wp.WeightpressError:
                continue
        else:
            replacement = Replacement(stock, False)
        found[use.key] = replacement
    return found


@pytest.mark.parametrize("name", NAMES)
def test_the_same_files_are_found_and_only_loaders_change(prompt_of, name, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    workflow = template(name)
    before = prompt_of(workflow)
    report = wp.fit(FOLDER / f"{name}.json", models=tmp_path, dry_run=True).to_dict()
    assert {model["file"] for model in report["models"]} == files_in(before)

    replacements = replacements_for(workflow)
    after = prompt_of(switched(workflow, replacements))
    new_names = {key[1]: new.name for key, new in replacements.items()}
    gone = before.keys() - after.keys()
    assert after.keys() <= before.keys() and not new_names.keys() & files_in(after)
    assert all(before[id]["class_type"].startswith("LoraLoader") for id in gone)
    assert bool(gone) == any(new.baked for new in replacements.values())

    def expected(value):
        while isinstance(value, list) and value[0] in gone:
            value = before[value[0]]["inputs"]["clip" if value[1] else "model"]
        return new_names.get(value, value) if isinstance(value, str) else value

    for id, node in after.items():
        old = {key: expected(value) for key, value in before[id]["inputs"].items()}
        if node["inputs"].get("unet_name") in new_names.values():
            old["weight_dtype"] = "default"
        if str(node["inputs"].get("unet_name", node["inputs"].get("clip_name"))).endswith(".gguf"):
            assert node["class_type"] in ("UnetLoaderGGUF", "CLIPLoaderGGUF")
            old = {key: old[key] for key in old.keys() - {"weight_dtype", "device"}}
        else:
            assert node["class_type"] == before[id]["class_type"]
        assert node["inputs"] == old, id
