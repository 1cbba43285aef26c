"""The system's Chromium, which may load nothing but files and the test's own server."""

import contextlib
import os
import shutil
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
FRONTEND = "comfyui-frontend-package"


@contextlib.contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not program:
        pytest.skip("put Chromium on the PATH, or name it in CHROMIUM, to run the browser tests")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser
        browser.close()


def is_frontend_service(url):
    """Whether the frontend calls this address by itself, at a moment that no test controls.

    It calls its makers' services, and asks Hugging Face for the sizes of the models that its
    default workflow lacks.
    """
    return (urlsplit(url).hostname or "").endswith((".comfy.org", ".sentry.io", "huggingface.co"))


@contextlib.contextmanager
def watched_page(browser, origin="file:", open_details=True, **options):
    """A page whose ``errors`` are its console's, and whose ``outside`` are the requests refused.

    The frontend's own calls are refused too, but are not counted.
    """
    context = browser.new_context(**{"viewport": {"width": 1700, "height": 1050}} | options)
    if open_details:
        context.add_init_script("sessionStorage.setItem('weightpress.details', true)")
    page = context.new_page()
    page.errors, page.outside = [], []

    def refuse(route):
        if not is_frontend_service(route.request.url):
            page.outside.append(route.request.url)
        route.abort()

    def log(message):
        if message.type == "error" and not is_frontend_service(message.location["url"]):
            page.errors.append(f"{message.text} {message.location['url']}")

    context.route(lambda url: not url.startswith((origin, "blob:", "data:")), refuse)
    page.on("console", log)
    page.on("pageerror", lambda error: page.errors.append(error.stack or str(error)))
    yield page
    context.close()


def frontends():
    """A pytest parameter for each of two releases of ComfyUI's frontend: its folder of files.

    One is the installed package. The other is in the folder that ``SECOND_FRONTEND`` names, as
    ``pip install --target`` leaves it.
    """
    second = os.environ.get("SECOND_FRONTEND")
    searches = [
        ("installed", sys.path, f"{FRONTEND} is not installed"),
        (
            "second",
            [second] if second else [],
            f"set SECOND_FRONTEND to a folder with another release of {FRONTEND} to test it too",
        ),
    ]
    for name, path, reason in searches:
        package = next(iter(metadata.distributions(name=FRONTEND, path=path)), None)
        if package:
            static = Path(package.locate_file("comfyui_frontend_package/static")).resolve()
            yield pytest.param(static, id=package.version)
        else:
            yield pytest.param(None, id=name, marks=pytest.mark.skip(reason=reason))


SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Workflow.ConfirmClose": False,
    "Comfy.Notification.ShowVersionUpdates": False,
    "Comfy.VersionCompatibility.DisableWarnings": True,
}


def wait_for_frontend(page):
    ready = "window.app?.extensionManager?.workflow.activeWorkflow && !app.extensionManager.spinner"
    page.wait_for_function(f"() => {ready}", timeout=120_000)


def set_widget(page, node, name, value):
    script = """([id, name, value]) => {
      app.graph.getNodeById(id).widgets.find(widget => widget.name === name).value = value;
    }"""
    page.evaluate(script, [node, name, value])
