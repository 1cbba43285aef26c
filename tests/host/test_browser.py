"""Every template, from the template browser of a real server, on tiny models."""

import itertools
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from browser import SETTINGS, set_widget, wait_for_frontend, watched_page
from comfy_server import PACK, serve
from faulty_files import undeclared
from helpers import clip_l, noise, read, relative_error, write
from host_marks import is_older_than

import weightpress as wp

ROOT = Path(__file__).parents[2]
TEMPLATES = sorted((ROOT / "example_workflows").glob("*.json"))
RELEASED = sorted((ROOT / "tests/fixtures/released").glob("*/workflows/*.json"))
CHOOSE = """files => {
  for (const node of app.graph.nodes)
    if (/^choose /.test(node.widgets?.[0]?.value)) node.widgets[0].value = files[node.type];
}"""
CHOICES = {
    "LoadCheckpointFP8": "diffusion_models/flux1-dev.safetensors",
    "UNETLoader": "flux1-dev.safetensors",
    "LoraLoaderModelOnly": "style.safetensors",
    "CLIPLoader": "qwen_3_4b.safetensors",
    "VAELoader": "ae.safetensors",
}
BOXES = "() => app.graph.nodes.map(node => [node.title, ...node.getBounding()])"
VALUES = """() => Object.fromEntries(app.graph.nodes.map(node => [node.id,
  (node.widgets ?? []).filter(one => one.serialize !== false).map(one => one.value)]))"""
SMALL = {"width": 64, "height": 64, "steps": 2, "size": "6MB"}
SHRINK = """small => {
  for (const widget of app.graph.nodes.flatMap(node => node.widgets ?? []))
    if (widget.name in small && widget.value) widget.value = small[widget.name];
}"""
WITHOUT_W4A8 = """() => {
  for (const widget of app.graph.nodes.flatMap(node => node.widgets ?? []))
    if (widget.value === "w4a8") widget.value = "w4a4";
}"""
SAVED = """() => JSON.stringify(
  app.graph.serialize(), ["nodes", "links", "type", "pos", "size", "widgets_values"]
).replaceAll(',"widgets_values":[]', "")"""
ADD_TWO_NODES = """() => {
  const nodes = ["LoadCheckpointFP8", "WeightpressQuantize"].map(id => LiteGraph.createNode(id));
  nodes.forEach((node, at) => { node.pos = [40 + 320 * at, 70]; app.graph.add(node); });
  nodes[0].connect(0, nodes[1], 0);
  Object.assign(app.canvas.ds, { scale: 0.9, offset: [60, 110] });
  return nodes.map(node => node.id);
}"""
HEADLINES = ".old, .outcome strong, h1"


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
    with watched_page(browser, host.url, viewport={"width": 1366, "height": 768}) as page:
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
    page.wait_for_function("name => app.graph.nodes.some(n => n.title === name)", arg=name[2:])
    # The stock templates' pictures are a separate download.
    page.errors[:] = [error for error in page.errors if "press.v1" in error]


def set_setting(page, name, value):
    page.evaluate("given => app.extensionManager.setting.set(...given)", [name, value])


def look(page, name):
    """With ``SCREENSHOTS`` set to a folder, this leaves a picture in each renderer there."""
    if not (folder := os.environ.get("SCREENSHOTS")):
        return
    version = page.evaluate("window.__COMFYUI_FRONTEND_VERSION__")
    for is_vue, theme in (True, "light"), (False, "dark"):
        set_setting(page, "Comfy.VueNodes.Enabled", is_vue)
        set_setting(page, "Comfy.ColorPalette", theme)
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder) / f"{name} {version} {theme}.png")


def assert_apart(page):
    for a, b in itertools.combinations(page.evaluate(BOXES), 2):
        ends = (one[i] + one[i + 2] <= other[i] for one, other in ((a, b), (b, a)) for i in (1, 2))
        assert any(ends), (a, b)


def run_small(host, page):
    page.evaluate(SHRINK, SMALL)
    if is_older_than("0.31"):  # Such a release cannot load w4a8.
        page.evaluate(WITHOUT_W4A8)
    with page.expect_response("**/api/prompt") as queued:
        page.evaluate("app.queuePrompt(0)")
    host.wait(queued.value.json()["prompt_id"])
    page.locator(".weightpress-view h1").first.wait_for()
    for text in ("Click Run to see", "Working…"):
        page.locator(".weightpress-view").get_by_text(text).first.wait_for(state="detached")
    assert not page.locator(".weightpress-view .old").filter(visible=True).count()


@pytest.mark.ci
@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parts[-3]} {path.stem}")
def test_a_released_workflow_opens_with_its_settings_and_runs(host, page, path):
    workflow = json.loads(path.read_text("utf-8"))
    page.evaluate("workflow => app.loadGraphData(workflow)", workflow)
    values = page.evaluate(VALUES)
    for node in workflow["nodes"]:
        stored = node.get("widgets_values") or []
        assert values[str(node["id"])][: len(stored)] == stored
    assert_apart(page)
    run_small(host, page)


@pytest.mark.ci
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_template_runs_and_shows_its_panel(host, page, path):
    open_template(page, path.stem)
    page.wait_for_timeout(500)  # The frontend looks for missing models after it has opened.
    assert page.evaluate("app.canvas.ds.scale > 0.62 && !app.graph.nodes.some(n => n.has_errors)")
    assert_apart(page)
    look(page, f"{path.stem} opened")
    source = {"2": "download", "4": "flux1-dev-fp8"}.get(path.stem[0], "flux1-dev")
    page.evaluate(CHOOSE, CHOICES | {"LoadCheckpointFP8": f"diffusion_models/{source}.safetensors"})
    run_small(host, page)
    look(page, path.stem)
    saved, whole = page.evaluate(SAVED), page.evaluate("JSON.stringify(app.graph.serialize())")
    assert "output_bytes" not in whole and host.base.name not in whole
    page.evaluate("workflow => app.loadGraphData(workflow)", json.loads(whole))
    assert page.evaluate(SAVED) == saved
    assert not page.errors and not page.outside


@pytest.mark.parametrize(
    ("gpu", "is_vue", "theme", "expected"),
    [
        ("RTX 3060", False, "dark", "int8-convrot"),
        ("RTX 5090", True, "light", "int8-convrot"),
        ("Radeon RX 6700", True, "dark", "q8_0"),
        ("Apple M3", False, "light", "q8_0"),
    ],
)
def test_from_an_empty_graph_to_sampling(host, page, gpu, is_vue, theme, expected):
    """The server runs on the CPU, so the GPU is named in the node."""
    if expected == "q8_0" and not os.environ.get("COMFYUI_GGUF_ROOT"):
        pytest.skip("set COMFYUI_GGUF_ROOT to run the host tests of GGUF")
    setting = "([name, value]) => app.extensionManager.setting.set(name, value)"
    page.evaluate(setting, ["Comfy.VueNodes.Enabled", is_vue])
    page.evaluate(setting, ["Comfy.ColorPalette", theme])
    page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
    page.wait_for_function("() => !app.graph.nodes.length")
    load, quantize = page.evaluate(ADD_TWO_NODES)
    set_widget(page, load, "ckpt_name", "diffusion_models/flux1-dev.safetensors")
    set_widget(page, quantize, "gpu", gpu)
    page.get_by_text(f"For {gpu}").wait_for()
    row = page.locator(".choice.chosen")
    assert row.locator("button").text_content() == expected
    promised = int(row.get_attribute("title").split()[0].replace(",", ""))
    page.get_by_role("button", name="Add Save Model").click()
    page.evaluate("app.queuePrompt(0)")
    page.get_by_role("button", name="Use this file").click()
    page.wait_for_function("() => app.graph.nodes.length === 4")
    loader, name = page.evaluate("(n => [n.type, n.widgets[0].value])(app.graph.nodes.at(-1))")
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1000)
        version = page.evaluate("window.__COMFYUI_FRONTEND_VERSION__")
        page.screenshot(path=Path(folder) / f"{gpu} {version}.png")
    page.evaluate(setting, ["Comfy.VueNodes.Enabled", False])
    assert (host.models / name).stat().st_size == promised
    exact = host.sample("flux1-dev.safetensors")[0]
    assert 0 < relative_error(host.sample(name, loader)[0], exact) < 0.02


def test_inspect_shows_each_runs_own_report(host, page):
    """The nodes are instant, so their result often arrives before the reply to the prompt."""
    load, save, shown, expected = 2, 4, [], []
    open_template(page, "2 Repair a download")
    page.evaluate("id => app.graph.remove(app.graph.getNodeById(id))", save)
    broken = "ComfyUI cannot load this file correctly. "
    broken += "That is why it gives noise, black images or an error."
    view = page.locator(".weightpress-view").filter(visible=True)
    for name, problems in [("flux1-dev", "Problems: "), ("download", broken)] * 10:
        set_widget(page, load, "ckpt_name", f"diffusion_models/{name}.safetensors")
        with page.expect_response("**/api/prompt") as queued:
            page.evaluate("app.queuePrompt(0)")
        host.wait(queued.value.json()["prompt_id"])
        expected.append([problems, f"{name}.safetensors"])
        deadline = time.monotonic() + 5
        while (texts := view.locator(HEADLINES).all_text_contents()) != expected[-1]:
            if time.monotonic() > deadline:
                break
            page.wait_for_timeout(50)
        shown.append(texts)
    assert shown == expected


def test_help_pages_are_served(host, page):
    for name, title in wp.NODE_DISPLAY_NAME_MAPPINGS.items():
        assert (
            title in page.request.get(f"{host.url}/extensions/weight press/docs/{name}.md").text()
        )


@pytest.mark.ci
def test_the_table_of_all_models_repairs_a_file(host, page):
    faulty = undeclared(read(host.make("flux")), "single_blocks.0.linear1")
    path = write(host.base / "drive_d/big/&lt;b&gt; noise.safetensors", *faulty)
    page.evaluate("app.extensionManager.command.execute('Weightpress.InspectModels')")
    dialog = page.locator("dialog.weightpress-dialog")
    row = dialog.get_by_role("row").filter(has_text=f"diffusion_models/{path.name}")
    assert "no declaration" in row.inner_text() and host.base.name not in dialog.inner_text()
    assert dialog.get_by_text("as it is a copy of diffusion_models/flux1-dev.safetensors").count()
    row.get_by_role("button", name="Repair").click()
    row.get_by_text("Saved as").wait_for()
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / "all models.png")
    repaired = host.models / f"{path.stem}_converted.safetensors"
    assert path.exists() and not wp.inspect(repaired).to_dict()["problems"]
    dialog.get_by_role("button", name="Close").click()
    dialog.wait_for(state="detached")
