"""The HTML report, and the panel in ComfyUI's real frontend, in Chromium."""

import json
import uuid
from types import SimpleNamespace

import pytest
from browser import set_widget, wait_for_frontend, watched_page
from fake_host import ORIGIN, ROOT, FakeHost
from helpers import block_model, noise, write
from small_model import Model, inputs

import weightpress as wp
from weightpress.core.reports.html import document_bytes
from weightpress.nodes.comfy.pictures import with_pictures

HOSTILE = "blocks.2.</script><img src=x onerror=alert(1)>\"'&amp;\x1b[31m\u202e{data}.weight"
AS_TEXT = HOSTILE.replace("\x1b", "\\u001b").replace("\u202e", "\\u202e")
SHRINK, REPAIR = "Shrink a model to FP8", "Repair a download"
LOAD, QUANTIZE, INSPECT, SAVE = 2, 3, 3, 4  # The nodes' ids in those templates.
FILES = [f"diffusion_models/{name}.safetensors" for name in ("download", "flux1-dev")]
LAYER = "blocks.0.attn.weight"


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
        "Problems: none": wp.inspect(small).view("graph"),
        "Differing4 tensors": wp.compare(wp.load(hostile), wp.load(small)).to_dict(),
    }
    with watched_page(browser) as page:
        for number, (text, document) in enumerate(documents.items()):
            path = tmp_path / f"{number}.html"
            path.write_bytes(document_bytes(document, path, "<b>"))
            page.goto(path.as_uri())
            assert text in page.locator(".panel").text_content() and AS_TEXT in names(page)
        assert not page.errors


def test_a_measurement_is_charted_with_its_best_trade_offs(browser, tmp_path):
    source = write(tmp_path / "a&b'.safetensors", Model().bfloat16().state_dict())
    plans = [wp.quantize(wp.load(source), format) for format in ("w4a4", "mxfp8", "int8")]
    document = wp.measure(Model(), inputs(1, 64), plans).to_dict("graph")
    document["candidates"][1]["name"] = HOSTILE
    document["candidates"][2]["number"] = 5
    document["candidates"].append(document["candidates"][0] | {"error": None, "best": False})
    path = tmp_path / "chart.html"
    path.write_bytes(document_bytes(document, path, "chart"))
    with watched_page(browser) as page:
        page.goto(path.as_uri())
        assert page.locator(".point.best text").all_text_contents() == ["1", "5"]
        small, large, exact = (dot.bounding_box() for dot in page.locator(".point circle").all())
        assert small["x"] < exact["x"] < large["x"] and small["y"] < large["y"] < exact["y"]
        assert names(page)[1] == AS_TEXT and "NaN" in page.locator("tr").last.text_content()
        assert not page.errors and not page.locator("img").count()


def test_finished_pictures_are_shown_side_by_side(browser, tmp_path):
    source = write(tmp_path / "m.safetensors", Model().bfloat16().state_dict())
    plans = [wp.quantize(wp.load(source), format) for format in ("w4a4", "int8")]
    model = Model()
    result = wp.measure(model, inputs(1, 64), plans, runs=[lambda: model(inputs(2, 64))])
    vae = SimpleNamespace(decode=lambda latent: latent.reshape(1, 64, -1, 4).sigmoid())
    document = with_pictures(result, vae)[0].to_dict("graph")
    document["candidates"][1]["picture"] = "elsewhere.jpg"
    path = tmp_path / "pictures.html"
    path.write_bytes(document_bytes(document, path, "pictures"))
    with watched_page(browser) as page:
        page.goto(path.as_uri())
        reference, candidate = page.locator(".pictures img").all()
        assert reference.evaluate("image => image.naturalHeight") == 64
        assert reference.bounding_box()["y"] == candidate.bounding_box()["y"]
        assert "dB" in page.locator("figcaption").last.text_content() and not page.errors
        assert "Finished" in page.locator("th").all_text_contents()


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


# Loading the frontend takes seconds, so the tests below share a page, each in workflows of its own.

HELPERS = """() => {
  window.node = id => app.graph.getNodeById(id);
  window.widget = (node, name) => node.widgets.find(widget => widget.name === name);
  window.add = type => {
    const added = LiteGraph.createNode(type);
    added.pos = [1200, 200];
    app.graph.add(added);
    return added;
  };
  window.chain = (...nodes) => nodes.reduce((from, to) => (from.connect(0, to, 0), to));
  window.pack = (...nodes) => app.graph.convertToSubgraph(new Set(nodes)).node;
  window.enter = host => {
    app.canvas.openSubgraph(host.subgraph, host);
    app.canvas.centerOnNode(host.subgraph.nodes.at(-1));
  };
}"""
KEEP_TEXTS = """async () => Object.values((await app.graphToPrompt()).output)
  .filter(node => "keep" in node.inputs).map(node => node.inputs.keep)"""


@pytest.fixture(scope="module")
def shared_host(browser, frontend):
    with watched_page(browser, ORIGIN) as page:
        page.set_default_timeout(20_000)
        yield FakeHost(page, frontend, FILES)


@pytest.fixture
def host(shared_host):
    shared_host.page.evaluate(HELPERS)
    shared_host.page.errors.clear()
    yield shared_host
    assert not [error for error in shared_host.page.errors if "weightpress" in error]


@pytest.fixture
def page(host):
    return host.page


@pytest.fixture
def titled(model):
    """Gives a node's output: a report with the given title."""
    report = wp.save(wp.quantize(wp.load(model), "int8")).to_dict("graph")
    return lambda title: {"text": [""], "weightpress": [json.dumps(report | {"output": title})]}


def workflow_of(template, graph_id=None):
    workflow = json.loads(
        (ROOT / "tests/fixtures/released/7520d26/workflows" / f"{template}.json").read_text()
    )
    workflow["id"] = graph_id or str(uuid.uuid4())
    workflow["nodes"] = [node for node in workflow["nodes"] if node["type"] != "MarkdownNote"]
    return workflow


def open_workflow(page, template, graph_id=None):
    """Opens a template in a new tab, and gives the tab's path."""
    load = "async ([workflow, name]) => { await app.loadGraphData(workflow, true, true, name) }"
    page.evaluate(load, [workflow_of(template, graph_id), uuid.uuid4().hex[:6]])
    return page.evaluate("app.extensionManager.workflow.activeWorkflow.path")


def switch_to(page, path):
    name = path.removeprefix("workflows/").removesuffix(".json")
    page.locator(".workflow-tab", has_text=name).click()
    active = "path => app.extensionManager.workflow.activeWorkflow.path === path"
    page.wait_for_function(active, arg=path)


def expect_texts(page, selector, texts):
    """Waits until the visible matches in the views contain these texts, and there are no more."""
    from playwright.sync_api import expect

    found = page.locator(f".weightpress-view {selector}").filter(visible=True)
    expect(found).to_have_count(len(texts), timeout=20_000)
    if texts:
        expect(found).to_contain_text(texts, timeout=20_000)


def expect_report(page, title, old=None):
    expect_texts(page, "h1", [title])
    expect_texts(page, ".old", [old] if old else [])


def expect_no_report(page):
    page.wait_for_timeout(700)  # A report that is on its way shows within this time.
    expect_texts(page, "h1", [])


def keep_button(page, layer=LAYER):
    return page.locator("tr", has_text=layer).locator(".keep").filter(visible=True)


def expect_keep_button(page, label, layer=LAYER):
    expect_texts(page, f"tr:has-text('{layer}') .keep:text-is('{label}')", [label])


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
def test_panel_on_a_node(host, page, report, vue, request):
    def setting(name, value):
        page.evaluate("given => app.extensionManager.setting.set(...given)", [name, value])

    request.addfinalizer(lambda: setting("Comfy.VueNodes.Enabled", False))
    request.addfinalizer(lambda: setting("Comfy.ColorPalette", "dark"))
    setting("Comfy.VueNodes.Enabled", vue)
    open_workflow(page, SHRINK)
    prompt = host.queue()
    page.errors.clear()
    host.finish(prompt, {SAVE: {"text": ["summary"], "weightpress": [json.dumps(report)]}})
    panel = page.locator(".panel", has=page.locator("h1")).filter(visible=True)
    expect_report(page, report["output"])
    assert panel.locator("td.name").first.text_content() == AS_TEXT
    assert not panel.locator("img").count()
    panel.locator(".keep").first.click()
    assert page.evaluate(KEEP_TEXTS) == [HOSTILE.replace(" ", "*").replace("\x1b", "*")]
    expect_texts(page, "tr:first-child .keep", ["kept"])
    panel.get_by_role("searchbox").press_sequentially("mlp")
    assert panel.locator("td.name").all_text_contents() == ["blocks.1.mlp.weight"]
    page.locator("textarea").filter(visible=True).fill("mlp")
    expect_keep_button(page, "kept", "blocks.1.mlp.weight")
    assert "int8" not in page.evaluate("JSON.stringify(app.graph.serialize())")
    assert "weightpress_view" not in host.prompts[prompt]["prompt"][str(SAVE)]["inputs"]

    lightness = "panel => +getComputedStyle(panel).backgroundColor.match(/\\d+/)[0]"
    assert panel.evaluate(lightness) < 80
    setting("Comfy.ColorPalette", "light")
    page.wait_for_function(f"panel => ({lightness})(panel) > 180", arg=panel.element_handle())
    wider = f"panel => panel.clientWidth > {panel.evaluate('panel => panel.clientWidth') + 100}"
    page.evaluate(f"node({SAVE}).setSize([740, 700]), app.canvas.draw(true)")
    page.wait_for_function(wider, arg=panel.element_handle())
    assert not page.errors


def test_a_result_that_overtakes_the_reply_is_shown(host, page, titled):
    open_workflow(page, REPAIR)
    for file in FILES:
        set_widget(page, LOAD, "ckpt_name", file)
        prompt = host.submit()
        host.finish(prompt, {INSPECT: titled(file)})
        page.wait_for_timeout(100)  # The messages must reach the page before the reply does.
        host.accept(prompt)
        expect_report(page, file)


def test_an_old_report_says_why_it_is_old(host, page, titled):
    open_workflow(page, SHRINK)
    host.finish(host.queue(), {SAVE: titled("first")})
    expect_report(page, "first")
    set_widget(page, LOAD, "ckpt_name", FILES[0])
    expect_report(page, "first", old="has changed")
    set_widget(page, LOAD, "ckpt_name", FILES[1])
    expect_report(page, "first")

    host.queue()
    expect_report(page, "first", old="a newer run")
    host.empty_queue()  # The user has cleared the queue.
    expect_report(page, "first")

    host.send("execution_interrupted", prompt_id=host.queue(), node_id=str(SAVE), executed=[])
    expect_report(page, "first", old="failed or was cancelled")
    host.finish(host.queue(), {SAVE: titled("second")})
    expect_report(page, "second")
    host.submit()
    host.refuse()
    expect_report(page, "second", old="failed or was cancelled")
    page.keyboard.press("Escape")


@pytest.fixture
def set_hidden(page):
    """Tells the page that it is hidden or visible. A headless browser never hides one itself."""
    script = """value => {
      Object.defineProperty(document, "hidden", { value, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }"""
    yield lambda hidden: page.evaluate(script, hidden)
    page.evaluate(script, False)


def test_events_update_the_panel_without_the_timer(host, page, titled, set_hidden):
    set_hidden(True)
    open_workflow(page, SHRINK)
    host.finish(host.queue(), {SAVE: titled("saved")})
    expect_report(page, "saved")
    page.locator("textarea").filter(visible=True).press_sequentially("mlp")
    expect_keep_button(page, "kept", "blocks.1.mlp.weight")
    expect_report(page, "saved", old="has changed")
    page.locator("textarea").filter(visible=True).fill("")
    expect_report(page, "saved")
    keep_button(page).click()
    expect_keep_button(page, "kept")
    page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    expect_keep_button(page, "keep")
    expect_report(page, "saved")
    page.evaluate(f"app.canvas.selectItems([node({QUANTIZE})])")
    page.evaluate("app.extensionManager.command.execute('Comfy.Canvas.DeleteSelectedItems')")
    expect_report(page, "saved", old="has changed")


def test_the_timer_finds_a_scripts_change_only_while_visible(host, page, titled, set_hidden):
    open_workflow(page, SHRINK)
    host.finish(host.queue(), {SAVE: titled("saved")})
    expect_report(page, "saved")
    set_hidden(True)
    page.wait_for_timeout(700)  # The run's last events arrive within this time.
    set_widget(page, LOAD, "ckpt_name", FILES[0])
    page.wait_for_timeout(2500)  # The timer would fire twice within this time.
    assert not page.locator(".weightpress-view .old").filter(visible=True).count()
    set_hidden(False)
    expect_report(page, "saved", old="has changed")
    set_widget(page, LOAD, "ckpt_name", FILES[1])
    expect_report(page, "saved")


def test_a_run_leaves_the_nodes_that_it_does_not_run(host, page, titled):
    open_workflow(page, REPAIR)
    host.finish(host.queue(), {INSPECT: titled("inspected"), SAVE: titled("saved")})
    partial = host.queue(targets=[str(SAVE)])
    expect_texts(page, ".old", ["a newer run"])
    host.finish(partial, {})
    failing = host.queue()
    host.send("execution_cached", prompt_id=failing, nodes=[str(LOAD), str(INSPECT)])
    host.send("execution_interrupted", prompt_id=failing, node_id=str(SAVE), executed=[])
    expect_texts(page, ".old", ["failed or was cancelled"])


def test_a_report_goes_to_its_own_tab(host, page, titled):
    graph_id = str(uuid.uuid4())
    first = open_workflow(page, SHRINK, graph_id)
    prompt = host.queue()
    second = open_workflow(page, SHRINK, graph_id)
    host.finish(prompt, {SAVE: titled("of the first")})
    expect_no_report(page)
    prompt = host.queue()
    switch_to(page, first)
    expect_report(page, "of the first")
    host.finish(prompt, {SAVE: titled("from the cache")}, cached=[LOAD, QUANTIZE, SAVE])
    page.wait_for_timeout(700)
    expect_report(page, "of the first")
    switch_to(page, second)
    expect_report(page, "from the cache")


def test_a_run_started_while_its_workflow_opens_goes_to_the_new_tab(host, page, titled):
    if page.evaluate("__COMFYUI_FRONTEND_VERSION__") != "1.49.6":
        pytest.skip("newer frontends queue nothing while a workflow opens")
    open_slowly = """workflow => new Promise(configured => {
      const extension = {
        name: "slow",
        afterConfigureGraph() {
          delete extension.afterConfigureGraph;
          configured();
          return new Promise(resolve => setTimeout(resolve, 700));
        },
      };
      app.registerExtension(extension);
      app.loadGraphData(workflow);
    })"""
    open_workflow(page, SHRINK)
    page.evaluate(open_slowly, workflow_of(SHRINK))
    host.finish(host.queue(), {SAVE: titled("early")})
    page.wait_for_timeout(1000)
    expect_report(page, "early")


def test_each_use_of_a_subgraph_has_its_own_report(host, page, titled):
    tab = open_workflow(page, SHRINK)
    uses = page.evaluate(f"""() => {{
      const first = pack(node({SAVE})), second = first.clone();
      app.graph.add(second);
      chain(node({QUANTIZE}), second);
      return [first.id, second.id];
    }}""")
    prompt = host.queue()
    saves = [node for node in host.prompts[prompt]["prompt"] if ":" in node]
    open_workflow(page, SHRINK)
    host.finish(prompt, {node: titled(f"use {node.partition(':')[0]}") for node in saves})
    switch_to(page, tab)
    for use in uses:
        page.evaluate("id => { app.canvas.setGraph(app.graph); enter(node(id)) }", use)
        expect_report(page, f"use {use}")
    keep_button(page).click()
    assert page.evaluate(KEEP_TEXTS) == [LAYER]


def test_a_prompt_queued_from_elsewhere_goes_by_its_workflow_id(host, page, titled):
    post = """async () => {
      const { workflow, output } = await app.graphToPrompt();
      return { prompt: output, extra_data: { extra_pnginfo: { workflow } } };
    }"""

    def run(prompt):
        host.finish(prompt, {SAVE: titled(prompt)})
        host.finish_unheard(prompt, {SAVE: titled(prompt)})

    for prompt in ("closed", "open"):
        open_workflow(page, SHRINK)
        host.prompts[prompt] = page.evaluate(post)
    run("closed")
    expect_no_report(page)
    run("open")
    expect_report(page, "open", old="queued from elsewhere")


# Each script changes Load (2) -> Quantize (3) -> Save (4) after the report has been drawn.
REWIRINGS = {
    "bypassed": """
      const bypassed = add("WeightpressQuantize");
      chain(node(3), bypassed, node(4));
      bypassed.mode = 4;""",
    "replaced": """
      app.graph.remove(node(3));
      chain(node(2), add("WeightpressQuantize"), node(4));""",
    "reroutes": """
      chain(node(3), add("Reroute"), add("DequantizeToBF16"), node(4));
      app.graph.createReroute([500, 40], node(4).getInputLink(0));""",
    "nested subgraphs": "pack(pack(node(3)));",
    "promoted keep": """
      const host = pack(node(3)), [inner] = host.subgraph.nodes;
      const keep = inner.inputs.find(input => input.name === "keep");
      host.subgraph.addInput("layers", "STRING").connect(keep, inner);""",
    "two in a row": 'chain(node(3), add("WeightpressQuantize"), node(4));',
}


def test_keep_reaches_the_nodes_that_act(host, page, titled):
    for name, rewiring in REWIRINGS.items():
        open_workflow(page, SHRINK)
        host.finish(host.queue(), {SAVE: titled(name)})
        expect_report(page, name)
        page.evaluate(f"() => {{ {rewiring} }}")
        keep_button(page).click()
        assert page.evaluate(KEEP_TEXTS) == [LAYER] * (2 if name == "two in a row" else 1), name
        expect_keep_button(page, "kept")


def test_keep_says_why_it_cannot_act(host, page, titled):
    open_workflow(page, SHRINK)
    host.finish(host.queue(), {SAVE: titled("saved")})
    expect_report(page, "saved")
    obstacles = {
        "no active quantize node": "node(3).mode = 4",
        "no active node is connected": "node(3).mode = 2",
        "keep input of “<b>Mine” is linked": """
          Object.assign(node(3), { mode: 0, title: "<b>Mine" });
          add("WeightpressInspect").connect(0, node(3), node(3).findInputSlot("keep"))""",
        "“Apply Amax Artefact” has no keep": 'chain(node(2), add("ApplyAmaxArtefact"), node(4))',
    }
    for obstacle, rewiring in obstacles.items():
        page.evaluate(f"() => {{ {rewiring} }}")
        expect_texts(page, ".obstacle", [obstacle])
        assert keep_button(page).is_disabled() and keep_button(page).text_content() == "keep"


def test_kept_follows_the_keep_text_as_the_node_reads_it(host, page, titled, model):
    open_workflow(page, SHRINK)
    host.finish(host.queue(), {SAVE: titled("saved")})
    expect_report(page, "saved")
    for patterns in (["attn"], [LAYER], ["0.*.weight", "mlp"], []):
        plan = wp.quantize(wp.load(model), "int8", keep=patterns).plan()
        kept = [name for name, reason in plan.reasons.items() if reason.startswith("matches")]
        assert bool(kept) == bool(patterns)
        page.locator("textarea").filter(visible=True).fill(" , ".join(patterns))
        for layer in kept:
            expect_keep_button(page, "kept", layer)
        expect_texts(page, ".keep:text-is('kept')", ["kept"] * len(kept))


def test_reports_and_runs_survive_a_new_name_and_a_reload(host, page, titled):
    store_as_in_0_1_0 = """async ([key, report]) => {
      const { remember } = await import("/extensions/weightpress/store.js");
      await remember(`${app.graph.id}/${key}`, { report, text: "" });
    }"""
    rename = """async () => {
      const tabs = app.extensionManager.workflow;
      await tabs.renameWorkflow(tabs.activeWorkflow, "workflows/renamed.json");
    }"""
    open_workflow(page, REPAIR)
    released = titled("released")["weightpress"][0]
    page.evaluate(store_as_in_0_1_0, [f"{INSPECT}/WeightpressInspect", released])
    host.finish(host.queue(), {SAVE: titled("before")})
    prompt = host.queue(targets=[str(SAVE)])
    page.evaluate(rename)
    page.wait_for_timeout(2500)  # The timer must find the name, and the frontend store its tabs.
    page.reload()
    wait_for_frontend(page)
    expect_texts(page, "h1:text-is('before')", ["before"])
    expect_texts(page, "h1:text-is('released')", ["released"])
    expect_texts(page, ".old:has-text('before this page was loaded')", ["Old result"])
    expect_texts(page, ".old:has-text('a newer run')", ["Old result"])
    host.finish_unheard(prompt, {SAVE: titled("after")})
    expect_texts(page, "h1:text-is('after')", ["after"])
    expect_texts(page, ".old", ["before this page was loaded"])
