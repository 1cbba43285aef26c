"""Every template, from the template browser of a real server, on tiny models."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from browser import SETTINGS, set_widget, wait_for_frontend, watched_page
from comfy_server import PACK, serve
from faulty_files import undeclared
from helpers import clip_l, noise, read, write

import weightpress as wp

TEMPLATES = sorted((Path(__file__).parents[2] / "example_workflows").glob("*.json"))
SMALL = {"width": 64, "height": 64, "steps": 2, "size": "6MB"}
SHRINK = """small => {
  for (const widget of app.graph.nodes.flatMap(node => node.widgets ?? []))
    if (widget.name in small && widget.value) widget.value = small[widget.name];
}"""
SAVED = """() => JSON.stringify(
  app.graph.serialize(), ["nodes", "links", "type", "pos", "size", "widgets_values"]
).replaceAll(',"widgets_values":[]', "")"""

HEADLINES = ".old, h1, .figure:has-text('Problems') b"


@pytest.fixture(scope="module")
def host(tmp_path_factory, frontend):
    with serve("COMFYUI_ROOT", tmp_path_factory.mktemp("browsed"), frontend) as server:
        flux, models = server.make("flux"), server.base / "models"
        for name in ("flux1-dev", "my-fine-tune", "z_image_turbo_bf16"):
            shutil.copy(flux, server.models / f"{name}.safetensors")
        wp.save(wp.quantize(wp.load(flux)), server.models / "flux1-dev-fp8.safetensors")
        faulty = undeclared(read(flux), "single_blocks.0.linear1")
        write(server.models / "download.safetensors", *faulty)
        for seed, name in enumerate(("style", "detail")):
            parts = {"up": noise(256, 4, seed=seed), "down": noise(4, 1280, seed=seed + 2) * 20}
            lora = {
                f"lora_unet_single_blocks_0_linear2.lora_{k}.weight": v for k, v in parts.items()
            }
            write(models / "loras" / f"{name}.safetensors", lora)
        write(models / "text_encoders" / "qwen_3_4b.safetensors", clip_l())
        server.run(vae=("ProbeMakeVae", {"name": "ae.safetensors"}))
        server.call("/settings", SETTINGS)
        yield server


@pytest.fixture(scope="module")
def page(host, browser):
    with watched_page(browser, host.url) as page:
        page.goto(host.url)
        wait_for_frontend(page)
        assert not [error for error in page.errors if "press" in error]
        yield page


def open_template(page, name):
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text(PACK, exact=True).first.click()
    dialog.get_by_test_id(f"template-workflow-{name}").click()
    dialog.wait_for(state="hidden")
    note = (
        "name => app.graph.nodes.some(node => node.widgets?.[0]?.value.startsWith?.('## ' + name))"
    )
    page.wait_for_function(note, arg=name)
    # The stock templates' pictures are a separate download.
    page.errors[:] = [error for error in page.errors if "press.v1" in error]


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_template_runs_and_shows_its_panel(host, page, path):
    open_template(page, path.stem)
    page.evaluate(SHRINK, SMALL)
    with page.expect_response("**/api/prompt") as queued:
        page.evaluate("app.queuePrompt(0)")
    host.wait(queued.value.json()["prompt_id"])
    page.locator(".weightpress-view :is(.cell, .point)").first.wait_for()
    page.get_by_text("Queue the workflow").wait_for(state="detached")
    assert not page.locator(".weightpress-view .old").filter(visible=True).count()
    for theme in ("light", "dark") if (folder := os.environ.get("SCREENSHOTS")) else ():
        page.evaluate(
            "theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme
        )
        page.wait_for_timeout(1000)
        page.screenshot(path=Path(folder) / f"{path.stem} {theme}.png")
    saved, whole = page.evaluate(SAVED), page.evaluate("JSON.stringify(app.graph.serialize())")
    assert "output_bytes" not in whole and host.base.name not in whole
    page.evaluate("workflow => app.loadGraphData(workflow)", json.loads(whole))
    assert page.evaluate(SAVED) == saved
    assert not page.errors and not page.outside


def test_inspect_shows_each_runs_own_report(host, page):
    """The nodes are instant, so their result often arrives before the reply to the prompt."""
    load, save, shown, expected = 2, 4, [], []
    open_template(page, "Repair a download")
    page.evaluate("id => app.graph.remove(app.graph.getNodeById(id))", save)
    view = page.locator(".weightpress-view").filter(visible=True)
    for name, problems in [("flux1-dev", "none"), ("download", "1")] * 10:
        set_widget(page, load, "ckpt_name", f"diffusion_models/{name}.safetensors")
        with page.expect_response("**/api/prompt") as queued:
            page.evaluate("app.queuePrompt(0)")
        host.wait(queued.value.json()["prompt_id"])
        expected.append([f"{name}.safetensors", problems])
        deadline = time.monotonic() + 5
        while (texts := view.locator(HEADLINES).all_text_contents()) != expected[-1]:
            if time.monotonic() > deadline:
                break
            page.wait_for_timeout(50)
        shown.append(texts)
    assert shown == expected


def test_a_missing_model_gets_comfyuis_own_message(host, page):
    (host.models / "download.safetensors").unlink()
    page.reload()
    wait_for_frontend(page)
    open_template(page, "Repair a download")
    page.get_by_text("missing", exact=False).first.wait_for()


def test_help_pages_are_served(host, page):
    for name, title in wp.NODE_DISPLAY_NAME_MAPPINGS.items():
        assert (
            title in page.request.get(f"{host.url}/extensions/weight press/docs/{name}.md").text()
        )
