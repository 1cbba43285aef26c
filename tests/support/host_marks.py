"""A pytest plugin for the host tests: the mark ``needs_comfyui`` and the flag ``--every-node``."""

import os
import runpy
from collections import Counter
from pathlib import Path

import pytest

import weightpress as wp

NODE_RUNS = Counter()
"""How often each node has run to its end, in the real servers that have been stopped so far."""


def comfyui_release():
    """The release in ``COMFYUI_ROOT``, such as "0.33.0", or None if that is not set."""
    root = os.environ.get("COMFYUI_ROOT")
    return runpy.run_path(str(Path(root, "comfyui_version.py")))["__version__"] if root else None


def is_older_than(release):
    found = comfyui_release()
    return found is not None and _numbers(found) < _numbers(release)


def _numbers(release):
    return tuple(map(int, release.split(".")))


def pytest_addoption(parser):
    parser.addoption(
        "--every-node",
        action="store_true",
        help="fail if a test is skipped, or if a node never runs in a real ComfyUI (not with -n)",
    )


def pytest_configure(config):
    if config.getoption("--every-node"):
        config.pluginmanager.register(EveryNode())


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("needs_comfyui"):
            release, feature = mark.args
            if is_older_than(release):
                reason = f"needs ComfyUI {release} for {feature}, and this is {comfyui_release()}"
                item.add_marker(pytest.mark.skip(reason=reason))


class EveryNode:
    def __init__(self):
        self.skipped = []

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self.skipped.append(report.nodeid)

    def pytest_sessionfinish(self, session):
        has_gaps = self.skipped or not all(NODE_RUNS[name] for name in wp.NODE_CLASS_MAPPINGS)
        if has_gaps and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section(f"nodes in ComfyUI {comfyui_release() or '(none is set)'}")
        for name in wp.NODE_CLASS_MAPPINGS:
            runs = NODE_RUNS[name]
            outcome = f"completed runs: {runs}" if runs else "FAILED: it never ran"
            terminalreporter.line(f"{name:28}{outcome}", red=not runs)
        for test in self.skipped:
            terminalreporter.line(f"FAILED: {test} was skipped", red=True)
