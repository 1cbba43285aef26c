"""Fitting official templates on tiny models: in a real browser, and from the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from browser import wait_for_frontend, watched_page
from comfy_server import until
from official_templates import ALL_IN_ONE, EXPERTS, FLUX, WAN, shrunk, tiny_comfyui

import weightpress as wp

PROMPT = "async () => (await app.graphToPrompt()).output"
CANCEL_AT = """(frame, phase) => new MutationObserver((_, observer) => {
  if (!frame.querySelector("[role=status]")?.textContent.includes(phase)) return;
  observer.disconnect();
  frame.querySelector("button.cancel").click();
}).observe(frame, { childList: true, subtree: true })"""
"""The page itself presses Cancel, because a phase can end before a test has seen it."""


@pytest.fixture(scope="module")
def host(tmp_path_factory, frontend):
    with tiny_comfyui(tmp_path_factory.mktemp("fit"), frontend) as server:
        server.sources = contents(server)
        yield server


@pytest.fixture(scope="module")
def shared_page(host, browser):
    with watched_page(browser, host.url, viewport={"width": 1366, "height": 768}) as page:
        page.set_default_timeout(180_000)
        page.goto(host.url)
        wait_for_frontend(page)
        if not os.environ.get("SCREENSHOTS"):  # Drawing the canvas would take a whole core.
            page.evaluate("app.canvas.draw = () => {}")
        yield page


@pytest.fixture
def page(host, shared_page):
    yield shared_page
    forget(host)
    for close in shared_page.locator(".weightpress-dialog .close").all():
        close.click()
    assert not [error for error in shared_page.errors if "press" in error]


def contents(host):
    files = (path for path in (host.base / "models").rglob("*") if path.is_file())
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}


def new_models(host):
    """The bytes of each file that has appeared among the models. None of the others may change."""
    now = contents(host)
    assert host.sources.items() <= now.items()
    return {path.name: path.read_bytes() for path in now.keys() - host.sources.keys()}


def forget(host):
    for path in contents(host).keys() - host.sources.keys():
        path.unlink()
    shutil.rmtree(host.base / "output")
    (host.base / "output").mkdir()


def look(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(300)
        page.screenshot(path=Path(folder) / f"fit {name}.png")


def open_fit(page, workflow, name="Mine"):
    page.evaluate("([data, name]) => app.loadGraphData(data, true, true, name)", [workflow, name])
    prompt = page.evaluate(PROMPT)
    page.get_by_role("button", name="Fit this workflow to my PC").click()
    dialog = page.locator(".weightpress-dialog")
    dialog.get_by_role("button", name="Start").wait_for()
    return dialog, prompt


def changing(page, action):
    with page.expect_response("**/fit/plan"):
        action()


def name_gpu(page, dialog):
    dialog.get_by_label("GPU").fill("RTX 3060")
    changing(page, lambda: page.keyboard.press("Enter"))


def start(page, dialog, calibrates=True):
    if calibrates and not dialog.get_by_role("checkbox", name="Calibrate").is_checked():
        changing(page, dialog.get_by_role("checkbox", name="Calibrate").check)
    with page.expect_request("**/fit/start"):
        dialog.get_by_role("button", name="Start").click()


def outcome(dialog):
    dialog.get_by_role("button", name="Cancel").wait_for(state="detached")
    dialog.locator("button.main").wait_for()
    return dialog.locator(".body").inner_text()


def command(host, file, *flags):
    return [sys.executable, "-m", "weightpress", "fit", file, "--comfyui", host.base, *flags]


def servers_of(host):
    processes = psutil.process_iter(["cwd", "cmdline"])
    return [p for p in processes if p.info["cwd"] == str(host.base) and p.pid != host.pid]


@pytest.mark.parametrize("name", [pytest.param(WAN, marks=pytest.mark.ci), FLUX, ALL_IN_ONE])
def test_a_template_goes_to_a_proved_result_and_headless_to_the_same(host, page, name, tmp_path):
    dialog, before = open_fit(page, shrunk(name), name)
    if name == WAN:  # Its experts are FP8, and are kept unless the GPU gains by INT8.
        name_gpu(page, dialog)
    look(page, f"{name} plan")
    start(page, dialog)
    look(page, f"{name} running")
    assert "Done. The new workflow is open" in outcome(dialog)
    look(page, f"{name} result")
    assert dialog.locator("img").count() == 2 and "PSNR is" in outcome(dialog)
    assert [path.name for path in (host.base / "output").iterdir()] == ["weightpress"]
    after, written = page.evaluate(PROMPT), new_models(host)
    changed = {
        before[id]["class_type"] for id in before if before[id]["inputs"] != after[id]["inputs"]
    }
    assert after.keys() == before.keys() and all("Loader" in kind for kind in changed)
    assert len(written) == {WAN: 3, FLUX: 2, ALL_IN_ONE: 1}[name]
    assert all(b"weightpress_calibrated" in content[:100_000] for content in written.values())
    assert host.wait(host.call("/prompt", {"prompt": after})["prompt_id"])

    forget(host)
    (file := tmp_path / "api.json").write_text(json.dumps(before))
    options = {"comfyui": host.base, "calibrate": True, "gpu": "RTX 3060" if name == WAN else None}
    report = wp.fit(file, report=tmp_path / "card.md", **options).to_dict()
    assert new_models(host) == written and not servers_of(host)
    assert 20 < report["proof"]["psnr"] < 80 and (tmp_path / "card_after.jpg").exists()
    assert host.base.name not in (tmp_path / "card.md").read_text()
    switched = json.loads((tmp_path / "api_fit.json").read_text())
    assert {id: node["inputs"] for id, node in switched.items()} == {
        id: node["inputs"] for id, node in after.items()
    }
    stamps, said = contents(host), []
    again = wp.fit(file, announce=said.append, **options).to_dict()
    assert contents(host) == stamps and again["proof"] == report["proof"]
    assert all(text.startswith("Checking") for text in said)


@pytest.mark.ci
def test_cancel_in_each_phase_loses_nothing(host, page):
    dialog, _ = open_fit(page, shrunk(FLUX))
    start(page, dialog)
    outcome(dialog)
    whole = new_models(host)
    forget(host)
    dialog.get_by_role("button", name="Close").last.click()
    dialog, _ = open_fit(page, shrunk(FLUX))
    for phase in ("prompt 3 of", "(2 of 2)", "Sampling the original"):
        dialog.locator(".window").evaluate(CANCEL_AT, phase)
        start(page, dialog)
        assert "It was cancelled" in outcome(dialog)
        assert new_models(host).items() <= whole.items()
        loader = "UNETLoader", {"unet_name": "flux1-dev.safetensors", "weight_dtype": "default"}
        probe = "ProbeHooks", {"model": ["loader", 0], "nonce": phase}
        assert not any(host.run(loader=loader, probe=probe)["probe"]["hooks"])
    start(page, dialog)
    assert "Done." in outcome(dialog) and new_models(host) == whole


@pytest.mark.skipif(sys.platform == "win32", reason="it looks for servers by their folder")
def test_a_kill_in_each_phase_loses_nothing(host, page, tmp_path):
    _, prompt = open_fit(page, shrunk(ALL_IN_ONE))
    (file := tmp_path / "api.json").write_text(json.dumps(prompt))
    wp.fit(file, tmp_path / "whole.json", comfyui=host.base, calibrate=True)
    whole = new_models(host)
    forget(host)
    for phase in ("prompt 3 of", "Writing", "Sampling the original"):
        process = subprocess.Popen(
            command(host, file, "--calibrate"), stderr=subprocess.PIPE, text=True
        )
        said = []
        while phase not in "".join(said):
            said.append(process.stderr.readline())
            assert said[-1], said
        process.kill()
        process.communicate()
        until(lambda: not servers_of(host))
        assert "prompt 1 of" not in "".join(said) or phase == "prompt 3 of"
        assert not (tmp_path / "api_fit.json").exists()
    subprocess.run(command(host, file, "--calibrate"), check=True)
    assert new_models(host) == whole
    assert (tmp_path / "api_fit.json").read_text() == (tmp_path / "whole.json").read_text()
    assert [
        path.suffix for path in sorted((host.base / "output").rglob("*.*"), key=lambda p: p.suffix)
    ] == [".json", ".safetensors"]


def test_a_baked_lora_gives_what_its_node_gave(host, page):
    workflow = shrunk(WAN)
    (subgraph,) = workflow["definitions"]["subgraphs"]
    next(n for n in subgraph["nodes"] if n["type"] == "PrimitiveBoolean")["widgets_values"] = [True]
    dialog, _ = open_fit(page, workflow)
    for expert in EXPERTS:
        choice = dialog.get_by_label(f"Format of {expert}")
        changing(page, lambda choice=choice: choice.select_option("int8-convrot"))
    ticks = dialog.get_by_role("checkbox", name="Bake 1 LoRA")
    assert not any(tick.is_checked() for tick in ticks.all())  # They lie behind a switch.
    for number in range(2):
        changing(page, ticks.nth(number).check)
    changing(page, dialog.get_by_role("checkbox", name="Prove").check)
    look(page, "baking")
    start(page, dialog, calibrates=False)
    assert float(outcome(dialog).split("PSNR is ")[1].split()[0]) > 35
    assert not any("Lora" in node["class_type"] for node in page.evaluate(PROMPT).values())


@pytest.mark.ci
def test_a_workflow_that_fails_or_gives_nothing_is_not_switched(host, page):
    workflow = shrunk(ALL_IN_ONE)
    sampler = next(node for node in workflow["nodes"] if node["type"] == "KSampler")
    sampler["widgets_values"][4] = "<b>no such sampler"
    dialog, _ = open_fit(page, workflow)
    start(page, dialog)
    assert "The workflow failed while" in outcome(dialog) and "<b>no such" in outcome(dialog)
    look(page, "failure")
    assert not new_models(host)
    dialog.get_by_role("button", name="Close").click()
    sampler["widgets_values"][4] = "euler"
    vae = {"class_type": "ProbeNanLatent", "inputs": {}}
    dialog, prompt = open_fit(page, workflow)
    decoder = next(node for node in prompt.values() if node["class_type"] == "VAEDecode")
    prompt["spoil"] = vae | {"inputs": {"samples": decoder["inputs"]["samples"]}}
    decoder["inputs"]["samples"] = ["spoil", 0]
    request = {"workflow": prompt, "prompt": prompt, "proves": True}
    step = host.call("/weightpress/fit/start", request)
    while "prompt" in step:
        outputs = host.wait(host.call("/prompt", {"prompt": step["prompt"]})["prompt_id"])
        step = host.call("/weightpress/fit/advance", {"fit": step["fit"], "outputs": outputs})
    assert step["workflow"] is None and "is NaN" in step["report"]["proof"]["failure"]
    prompt["spoil"]["class_type"] = "ProbePaid"
    assert "paid API node" in host.call("/weightpress/fit/start", request)["error"]


def test_a_workflow_with_a_missing_node_can_be_fitted_but_not_sampled(host, page):
    workflow = shrunk(ALL_IN_ONE)
    next(node for node in workflow["nodes"] if node["type"] == "SaveImage")["type"] = "Elsewhere"
    dialog, _ = open_fit(page, workflow)
    assert dialog.get_by_role("checkbox", name="Calibrate").is_disabled()
    start(page, dialog, calibrates=False)
    assert "Done." in outcome(dialog)


def test_headless_refuses_a_paid_node_and_names_an_invalid_one(host, page, tmp_path):
    _, prompt = open_fit(page, shrunk(ALL_IN_ONE))
    sampler = next(node for node in prompt.values() if node["class_type"] == "KSampler")["inputs"]
    prompt["paid"] = {"class_type": "ProbePaid", "inputs": {"samples": sampler["latent_image"]}}
    for changes, words in (
        ({"scheduler": "none"}, "not in list"),
        ({"latent_image": ["paid", 0]}, "paid"),
    ):
        sampler |= changes
        (file := tmp_path / "api.json").write_text(json.dumps(prompt))
        with pytest.raises(wp.WeightpressError, match=words):
            wp.fit(file, comfyui=host.base, calibrate=True)
    assert not new_models(host) and not servers_of(host)
