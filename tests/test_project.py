import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import weightpress

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"kernels": set(), "core": {"kernels"}, "cli": {"core", "kernels"}}
MAY_IMPORT["nodes"] = MAY_IMPORT["cli"]
HOST = {"comfy", "folder_paths", "nodes", "server"}


def imports_of(path):
    """Each import as (whether it is relative, the top-level name)."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((False, alias.name.split(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield bool(node.level), (*base, *(node.module or node.names[0].name).split("."))[0]


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    for path in (ROOT / layer).rglob("*.py"):
        for relative, name in imports_of(path):
            if relative:
                assert name in {layer, "__version__", *MAY_IMPORT[layer]}, path
            else:
                assert name != "weightpress" and (layer == "nodes" or name not in HOST), path


def test_packaging_is_in_step():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    assert project["project"]["dependencies"] == (ROOT / "requirements.txt").read_text().split()
    assert not any(re.match(r"torch\b", name) for name in project["project"]["dependencies"])
    assert project["project"]["version"] == weightpress.__version__
    folders = {path.parent for layer in MAY_IMPORT for path in (ROOT / layer).rglob("*.py")}
    packages = {".".join(["weightpress", *folder.relative_to(ROOT).parts]) for folder in folders}
    assert set(project["tool"]["setuptools"]["packages"]) == packages | {"weightpress"}


def test_loading_the_nodes_imports_nothing_heavy(tmp_path):
    code = "import sys, weightpress; weightpress.NODE_CLASS_MAPPINGS; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).split()
    assert "weightpress.nodes" in modules
    assert not {"torch", "numba", "triton", "comfy", "weightpress.core"} & set(modules)


def test_every_public_name_resolves():
    assert all(callable(getattr(weightpress, name)) for name in weightpress.__all__)
