"""The table of formats, the outcome and its button, in ComfyUI's real frontend."""

import json

import pytest
from browser import set_widget, watched_page
from fake_host import ORIGIN, ROOT, FakeHost
from faulty_files import undeclared
from headers import headers
from helpers import block_model, noise, write
from stub_host import StubHost

from weightpress.nodes.advice import advice

NAME = "diffusion_models/flux1-dev.safetensors"
LOAD, QUANTIZE, SAVE = 2, 3, 4  # The nodes' ids in the template.
FIND = "type => app.graph.nodes.find(node => node.type === type)"
WIDGET = "([id, name]) => app.graph.getNodeById(id).widgets.find(w => w.name === name).value"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It has a small model with the names of Wan's first block."""
    host, shapes = StubHost(tmp_path, monkeypatch), headers()["Wan 1.3B"]["tensors"]
    names = [name for name in shapes if not name.startswith("blocks.") or ".0." in name[:9]]
    write(host.models / NAME, {n: noise(*(256,) * len(shapes[n][1][:2])) for n in names})
    return host


def asked(**settings):
    return advice({"load": {"ckpt_name": NAME}, "quantize": {"format": "recommended", **settings}})


def test_the_sizes_are_those_of_the_files(server):
    settings = {"keep": "ffn.0", "gpu": "RTX 3060"}
    rows = {row["format"]: row for row in asked(**settings)["rows"]}
    assert {"int8-convrot", "w4a8", "q4_k_m"} < rows.keys() and "w6a8" not in rows
    assert rows["w4a8"]["native"] and not (rows["fp8"]["native"] or rows["q8_0"]["native"])
    assert rows.pop(None)["bytes"] == (server.models / NAME).stat().st_size
    for format, row in rows.items():
        source = server.load(server.models / NAME)
        plan = server.run("WeightpressQuantize", checkpoint=source, format=format, **settings)
        saved = server.run("SaveSafetensors", checkpoint=plan.outputs[0]).ui["weightpress"][0]
        name = json.loads(saved)["saved"]["name"]
        assert (server.models / "diffusion_models" / name).stat().st_size == row["bytes"]


def test_only_comfyuis_folders_are_read(server, tmp_path):
    outside = write(tmp_path / "outside.safetensors", block_model())
    for name in (str(outside), "diffusion_models/../../outside.safetensors"):
        assert "is not in" in advice({"load": {"ckpt_name": name}, "quantize": {}})["error"]
    assert asked(like=str(outside), calibration=str(outside)) == asked()
    assert "is not in" in asked(recipe=str(outside))["error"]


def test_a_repair_says_what_it_mended_or_that_nothing_was_wrong(server):
    folder = server.models / "diffusion_models"
    faulty = write(folder / "faulty.safetensors", *undeclared(block_model(), "blocks.0.attn"))
    texts = [
        server.run("SaveSafetensors", checkpoint=server.load(path)).outputs[0]
        for path in (faulty, server.models / NAME)
    ]
    assert "Mended: it has a scale but no declaration" in texts[0] and "Nothing was" not in texts[0]
    assert "no file was written" in texts[1]


@pytest.fixture(scope="module")
def shared_host(browser, frontend):
    with watched_page(browser, ORIGIN) as page:
        page.set_default_timeout(20_000)
        yield FakeHost(page, frontend, [NAME])


@pytest.fixture
def host(shared_host, server):
    shared_host.advise = advice
    template = (ROOT / "example_workflows" / "Shrink a model for your GPU.json").read_text()
    shared_host.page.evaluate("workflow => app.loadGraphData(workflow)", json.loads(template))
    yield shared_host
    shared_host.advise = lambda request: {}
    assert not [error for error in shared_host.page.errors if "weightpress" in error]


def test_the_table_follows_the_settings_and_a_click_chooses(host):
    page, chosen = host.page, host.page.locator(".choice.chosen button")
    page.get_by_text("No GPU was found").wait_for()
    assert chosen.text_content() == "int8-convrot"
    set_widget(page, QUANTIZE, "gpu", "RTX 3060")
    page.get_by_text("For RTX 3060 (12 GB)").wait_for()
    assert "faster" in page.locator(".choice.chosen").text_content()
    assert not page.get_by_role("button", name="nvfp4", exact=True).count()
    page.get_by_role("button", name="more formats").click()
    page.get_by_role("button", name="nvfp4", exact=True).click()
    assert page.evaluate(WIDGET, [QUANTIZE, "format"]) == "nvfp4"
    page.get_by_role("button", name="Use it").click()
    assert page.evaluate(WIDGET, [QUANTIZE, "format"]) == "recommended"
    set_widget(page, QUANTIZE, "keep", "<b>none")
    page.get_by_text("'<b>none'").wait_for()


def test_a_quantize_node_with_no_save_offers_one(host):
    host.page.evaluate("id => app.graph.remove(app.graph.getNodeById(id))", SAVE)
    host.page.get_by_role("button", name="Add Save Safetensors").click()
    source = host.page.wait_for_function(f"() => ({FIND})('SaveSafetensors')?.getInputNode(0).type")
    assert source.json_value() == "WeightpressQuantize"


def test_the_outcome_adds_the_loader_with_the_file(host, server):
    plan = server.run("QuantizeFP8Scaled", checkpoint=server.load(server.models / NAME)).outputs[0]
    saved = server.run("SaveSafetensors", checkpoint=plan, filename="sub/small").ui
    host.finish(host.queue(), {SAVE: saved})
    host.model_files.extend(
        ["other.safetensors", json.loads(saved["weightpress"][0])["saved"]["name"]]
    )
    outcome = host.page.locator(".outcome")
    assert "Saved in models/diffusion_models/sub. Try it with Load Diff" in outcome.text_content()
    assert "as usual for its format" in host.page.locator(".panel dl").text_content()
    outcome.get_by_role("button").click()
    chosen = host.page.wait_for_function(f"() => ({FIND})('UNETLoader')?.widgets[0].value")
    assert chosen.json_value() == host.model_files[1]


def test_an_error_shows_its_remedy_on_the_node(host):
    failure = {
        "exception_type": "pack.nodes.base.NodeError",
        "exception_message": "Full. Free some.",
    }
    failure |= {"node_id": str(SAVE), "node_type": "SaveSafetensors", "traceback": []}
    host.send("execution_error", prompt_id=host.queue(), **failure)
    host.page.locator(".weightpress-view .error", has_text="Free some.").first.wait_for()
