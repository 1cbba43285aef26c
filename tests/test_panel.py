"""The HTML report, and the panel in ComfyUI's real frontend, in Chromium."""

import json

import pytest
from browser import wait_for_frontend, watched_page
from fake_host import ORIGIN, ROOT, open_frontend
from helpers import block_model, noise, write

import weightpress as wp
from weightpress.core.page import document_bytes

HOSTILE = "blocks.2.</script><img src=x onerror=alert(1)>\"'&amp;\x1b[31m\u202e{data}.weight"
AS_TEXT = HOSTILE.replace("\x1b", "\\u001b").replace("\u202e", "\\u202e")
SAVE, QUANTIZE = 4, 3  # In the first template.


@pytest.fixture
def hostile(tmp_path):
    spiky = noise(256, 256)
    spiky[:, 0] = 1  # INT8 suits it worst.
    return write(tmp_path / "a&b'.safetensors", block_model() | {HOSTILE: spiky})


@pytest.fixture
def report(hostile):
    return wp.save(wp.quantize(wp.load(hostile), "int8")).to_dict("graph")


def names(page):
    return page.locator("td.name").all_text_contents()


def test_html_report(browser, hostile, run, tmp_path):
    path = tmp_path / "r.html"
    code, terminal, _ = run("quantize", hostile, "--format", "int8", "--report", path)
    assert code == 0 and "\x1b" not in terminal and "\\x1b[31m" in terminal
    assert str(tmp_path) not in path.read_text("utf-8")
    with watched_page(browser) as page:
        page.goto(path.as_uri())
        assert page.locator("h1").text_content() == page.title() == "a&b'_int8.safetensors"
        assert "ComfyUI 0.27 or newer" in page.locator("dl").text_content()
        assert names(page)[0] == AS_TEXT and not page.locator("img, .keep").count()
        cell = page.locator(".cell").first
        cell.hover()
        assert f"{AS_TEXT}bf16 → int8 · 256" in page.locator(".hover").text_content()
        by_error = cell.get_attribute("style")
        page.get_by_role("button", name="format", exact=True).click()
        assert cell.get_attribute("style") != by_error
        page.get_by_role("button", name="Size").click()
        assert names(page)[:2] == ["img_in.weight", "blocks.1.mlp.weight"]
        page.get_by_role("searchbox").fill("ATTN int8")
        assert sorted(names(page)) == ["blocks.0.attn.weight", "blocks.1.attn.weight"]
        assert not page.errors and not page.outside


def test_files_and_comparisons_are_drawn_too(browser, hostile, report, tmp_path):
    small = tmp_path / report["output"]
    documents = {
        "Problemsnone": wp.inspect(small).view("graph"),
        "Differing4 tensors": wp.compare(wp.load(hostile), wp.load(small)).to_dict(),
    }
    with watched_page(browser) as page:
        for number, (text, document) in enumerate(documents.items()):
            path = tmp_path / f"{number}.html"
            path.write_bytes(document_bytes(document, path, "<b>"))
            page.goto(path.as_uri())
            assert text in page.locator(".figures").text_content() and AS_TEXT in names(page)
        assert not page.errors


def test_100_000_tensors_make_few_elements(browser, report, tmp_path):
    layer = report["tensors"][1] | {"shape": [256, 256]}
    report["tensors"] = [
        layer | {"name": f"layers.{n // 1000}.experts.{n % 1000}.weight", "error": n / 1e7}
        for n in range(100_000)
    ]
    path = tmp_path / "large.html"
    path.write_bytes(document_bytes(report, path, "large"))
    with watched_page(browser) as page:
        page.goto(path.as_uri())
        assert names(page)[0] == "layers.99.experts.999.weight"
        assert page.locator(".cell").count() == 50 and page.locator(".panel *").count() < 500
        page.get_by_role("searchbox").fill("layers.12.experts.34.")
        assert names(page) == ["layers.12.experts.34.weight"] and not page.errors


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
def test_panel_on_a_node(browser, report, vue):
    template = json.loads((ROOT / "example_workflows" / "Shrink a model to FP8.json").read_text())
    with watched_page(browser, ORIGIN) as page:
        send = open_frontend(page, **{"Comfy.VueNodes.Enabled": vue})
        page.evaluate("workflow => app.loadGraphData(workflow)", template)
        page.errors.clear()
        send(SAVE, {"text": ["summary"], "weightpress": [json.dumps(report)]})
        panel = page.locator(".panel", has=page.locator("h1"))
        panel.wait_for()
        assert names(page)[0] == AS_TEXT and not panel.locator("img").count()
        panel.locator(".keep").first.click()
        keep = f"app.graph.getNodeById({QUANTIZE}).widgets.find(w => w.name == 'keep').value"
        assert page.evaluate(keep) == HOSTILE.replace(" ", "*").replace("\x1b", "*")
        panel.get_by_role("searchbox").press_sequentially("mlp")
        assert names(page) == ["blocks.1.mlp.weight"]
        assert "int8" not in page.evaluate("JSON.stringify(app.graph.serialize())")
        sent = page.evaluate("app.graphToPrompt()")["output"][str(SAVE)]["inputs"]
        assert "weightpress_view" not in sent

        lightness = "panel => +getComputedStyle(panel).backgroundColor.match(/\\d+/)[0]"
        assert panel.evaluate(lightness) < 80
        page.evaluate("app.extensionManager.setting.set('Comfy.ColorPalette', 'light')")
        page.wait_for_function(f"panel => ({lightness})(panel) > 180", arg=panel.element_handle())
        wider = f"panel => panel.clientWidth > {panel.evaluate('panel => panel.clientWidth') + 100}"
        page.evaluate(f"app.graph.getNodeById({SAVE}).setSize([740, 700]), app.canvas.draw(true)")
        page.wait_for_function(wider, arg=panel.element_handle())
        assert not page.errors

        page.wait_for_function("() => Object.values(localStorage).some(v => v.includes('onerror'))")
        page.reload()
        wait_for_frontend(page)
        panel.wait_for()
        assert panel.locator(".keep").first.text_content() == "kept"
