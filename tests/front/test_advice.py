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
    assert (
        "in the old file: it has a scale but no declaration" in texts[0]
        and "Nothing was" not in texts[0]
    )
    assert "no file was written" in texts[1]


@pytest.fixture(scope="module")
def shared_host(browser, frontend):
    with watched_page(browser, ORIGIN) as page:
        page.set_default_timeout(20_000)
        yield FakeHost(page, frontend, [NAME])


@pytest.fixture
def host(shared_host, server):
    shared_host.advise = advice
    template = (ROOT / "example_workflows" / "1 Shrink a model.json").read_text()
    shared_host.page.evaluate("workflow => app.loadGraphData(workflow)", json.loads(template))
    shared_host.page.get_by_text("Choose your model in Load Checkpoint").wait_for()
    set_widget(shared_host.page, LOAD, "ckpt_name", NAME)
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
    host.page.get_by_role("button", name="Add Save Model").click()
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
    assert "Saved in models/diffusion_models/sub." in outcome.text_content()
    assert (
        "as well as is usual" in outcome.text_content() and "Try it with" in outcome.text_content()
    )
    page, use = host.page, outcome.get_by_role("button", name="Use this file")
    loaders = "app.graph.nodes.filter(n => n.type === 'UNETLoader').map(n => n.widgets[0].value)"
    for words in ("A loader is added", "has it already"):
        use.click()
        outcome.get_by_text(words).wait_for()
        assert page.evaluate(loaders) == [host.model_files[1]]
    page.evaluate(f"({FIND})('UNETLoader').widgets[0].value = 'flux1-dev.safetensors'")
    use.click()
    outcome.get_by_text("is switched to it").wait_for()
    assert page.evaluate(loaders) == [host.model_files[1]]
    host.model_files.clear()
    use.click()
    outcome.get_by_text("That file is gone").wait_for()


def test_an_error_is_shown_once_until_its_cause_is_corrected(host):
    failure = {
        "exception_type": "pack.nodes.base.NodeError",
        "exception_message": "Full. Free some.",
    }
    failure |= {"node_id": str(SAVE), "node_type": "SaveSafetensors", "traceback": []}
    prompt = host.queue()
    host.page.get_by_text("Working…").last.wait_for()
    host.send("execution_error", prompt_id=prompt, **failure)
    error = host.page.locator(".weightpress-view .error", has_text="Free some.")
    error.wait_for()  # This fails if there are two.
    host.page.get_by_text("The last run failed or was cancelled.").last.wait_for()
    set_widget(host.page, SAVE, "filename", "other")
    error.wait_for(state="detached")
    host.finish(host.queue(), {}, cached=[SAVE])
    host.page.get_by_text("so it was skipped").wait_for()


def test_few_inputs_are_in_view_and_a_changed_one_always_is(host):
    page = host.page
    shown = """id => app.graph.getNodeById(id).widgets
      .filter(widget => widget.serialize !== false && !widget.hidden).map(w => w.name).join()"""
    assert [page.evaluate(shown, id) for id in (QUANTIZE, SAVE)] == [
        "format,size,gpu",
        "filename,overwrite",
    ]
    set_widget(page, QUANTIZE, "tables", True)
    page.wait_for_function(f"id => ({shown})(id) === 'format,size,gpu,tables'", arg=QUANTIZE)
    page.evaluate(
        f"app.graph.getNodeById({SAVE}).widgets.find(w => w.label === 'More inputs').callback()"
    )
    assert "convention" in page.evaluate(shown, SAVE)
    page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', true)")
    try:
        node = page.locator(f"[data-node-id='{QUANTIZE}']")
        node.get_by_text("tables", exact=True).wait_for()
        assert not node.get_by_text("effort", exact=True).count()
        set_widget(page, QUANTIZE, "effort", "best")
        node.get_by_text("effort", exact=True).wait_for()
        node.get_by_role("button", name="More inputs").click()
        node.get_by_text("preset", exact=True).wait_for()
    finally:
        page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', false)")


def test_behind_other_nodes_the_table_is_that_of_the_last_run(host, server):
    page = host.page
    page.evaluate(f"app.graph.getNodeById({QUANTIZE}).disconnectInput(0)")
    page.get_by_text("or after a run").wait_for()
    source = server.load(server.models / NAME)
    like = server.run("WeightpressQuantize", checkpoint=source, format="w4a8").outputs[0]
    ui = server.run("WeightpressQuantize", checkpoint=source, like=like, format="recommended").ui
    host.finish(host.queue(), {QUANTIZE: ui})
    page.get_by_text("A click on a row overrules them").wait_for()
    assert "w4a8" in page.locator(".choice.chosen").text_content()


def test_the_table_returns_after_a_reconnect(host):
    host.page.locator(".choice.chosen").wait_for()
    with host.page.expect_request("**/weightpress/advice"):
        host.page.evaluate("app.api.dispatchCustomEvent('reconnected')")
