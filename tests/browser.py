"""The system's Chromium, which may load nothing but files and the test's own server."""

import contextlib
import os
import shutil

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")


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


@contextlib.contextmanager
def watched_page(browser, origin="file:", **options):
    """A page whose ``errors`` are its console's, and whose ``outside`` are the requests refused."""
    context = browser.new_context(**{"viewport": {"width": 1700, "height": 1050}} | options)
    page = context.new_page()
    page.errors, page.outside = [], []

    def refuse(route):
        page.outside.append(route.request.url)
        route.abort()

    def log(message):
        if message.type == "error":
            page.errors.append(f"{message.text} {message.location['url']}")

    context.route(lambda url: not url.startswith((origin, "blob:", "data:")), refuse)
    page.on("console", log)
    page.on("pageerror", lambda error: page.errors.append(error.stack or str(error)))
    yield page
    context.close()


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
