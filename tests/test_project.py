import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import weightpress

ROOT = Path(__file__).parents[1]
ORDER = """
    kernels, core.probe < core.base < core.disk < core.containers, core.formats < core.weights,
    core.workflows < core.renaming, core.architectures, core.hardware < core.loaders
    < core.conventions < core.lora, core.calibration < core.output < core.checkpoint
    < core.opening < core.planning, core.saving, core.diagnosis < core.reports < core.job
    < core.batch, core.analysis, core.torch_api < core.measuring, core.fitting < cli, nodes
"""
"""A package imports only those before it. Two that a comma joins do not import each other."""
LEVELS = {
    package.strip(): level
    for level, packages in enumerate(ORDER.split("<"))
    for package in packages.split(",")
}
FOLDERS = ("kernels", "core", "cli", "nodes")
HOST = {"comfy", "folder_paths", "nodes", "server"}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): path for name in FOLDERS for path in (ROOT / name).rglob("*.py")}


def package_of(module):
    return next(name for name in LEVELS if f"{module}.".startswith(f"{name}."))


def imports_of(module):
    """Our own modules and the outside packages that a module imports, anywhere in its text."""
    ours, outside, folder = set(), set(), MODULES[module].relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            outside |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            outside.add(node.module.split(".")[0])
        elif isinstance(node, ast.ImportFrom):
            base = ".".join([*folder[: len(folder) - node.level + 1], *filter(None, [node.module])])
            names = (f"{base}.{alias.name}" for alias in node.names)
            ours |= {name if name in MODULES else base for name in names}
    return ours - {""}, outside


def test_packages_import_only_those_before_them():
    for module in MODULES.keys() - {"core"}:
        ours, outside = imports_of(module)
        package = package_of(module)
        for other in set(map(package_of, ours)) - {package}:
            assert LEVELS[other] < LEVELS[package], f"{module} imports {other}"
        assert "weightpress" not in outside, module
        assert package in ("nodes", "core.probe") or not outside & HOST, module
        assert module.startswith("kernels.cpu.dsl") or not outside & {"numba", "llvmlite"}, module


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: imports_of(module)[0] for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_packaging_is_in_step():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    assert project["project"]["dependencies"] == (ROOT / "requirements.txt").read_text().split()
    assert not any(re.match(r"torch\b", name) for name in project["project"]["dependencies"])
    assert project["project"]["version"] == weightpress.__version__
    folders = {path.parent for path in MODULES.values()}
    packages = {".".join(["weightpress", *folder.relative_to(ROOT).parts]) for folder in folders}
    assert set(project["tool"]["setuptools"]["packages"]) == packages | {"weightpress"}


def test_loading_the_nodes_imports_nothing_heavy(tmp_path):
    code = "import sys, weightpress; weightpress.NODE_CLASS_MAPPINGS; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).split()
    assert "weightpress.nodes" in modules
    assert not {"torch", "numba", "triton", "comfy"} & set(modules)


def test_every_public_name_resolves():
    assert all(callable(getattr(weightpress, name)) for name in weightpress.__all__)
