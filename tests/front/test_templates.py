"""The templates and the help pages, against the nodes' own inputs."""

import itertools
import json
import re

import pytest
from fake_host import ROOT, node_definitions

TEMPLATES = sorted((ROOT / "example_workflows").glob("*.json"))
NODES = node_definitions()
VALUES = {"STRING": str, "BOOLEAN": bool, "INT": int, "FLOAT": int | float}


def size_of(node):
    return (200, 0) if node["flags"].get("collapsed") else node["size"]


def inputs_of(name):
    return NODES[name]["input"]["required"] | NODES[name]["input"].get("optional", {})


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_template_fits_the_nodes(path):
    text = path.read_text("utf-8")
    workflow = json.loads(text)
    assert path.with_suffix(".jpg").exists() and not re.search(r'"(/|\w:\\)', text)
    assert "id" not in workflow  # Else every copy would show the last one's report.
    assert "MarkdownNote" in [node["type"] for node in workflow["nodes"]]
    ours = [node for node in workflow["nodes"] if node["type"] in NODES]
    assert any(NODES[node["type"]]["output_node"] for node in ours)
    for node in ours:
        inputs = inputs_of(node["type"])
        widgets = [k for k, _ in inputs.values() if isinstance(k, list) or k in VALUES]
        values = node.get("widgets_values", [])  # Later inputs may be left at their defaults.
        assert len(values) <= len(widgets)
        for kind, value in zip(widgets, values, strict=False):
            listed = isinstance(kind, list)
            assert (
                (value in kind or value.startswith("choose "))
                if listed
                else isinstance(value, VALUES[kind])
            )
        links = {slot["name"]: slot["link"] for slot in node["inputs"] if "widget" not in slot}
        assert links.keys() <= inputs.keys()
        assert all(links[name] for name in links.keys() & NODES[node["type"]]["input"]["required"])


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_no_node_of_a_template_covers_another(path):
    for pair in itertools.permutations(json.loads(path.read_text("utf-8"))["nodes"], 2):
        ends_before = (
            a["pos"][axis] + size_of(a)[axis] <= b["pos"][axis]
            for a, b in (pair, pair[::-1])
            for axis in (0, 1)
        )
        assert any(ends_before), [node["type"] for node in pair]


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_no_wire_of_a_template_runs_behind_a_node(path):
    workflow = json.loads(path.read_text("utf-8"))
    nodes = {node["id"]: node for node in workflow["nodes"]}
    for _, origin, output, target, input, _ in workflow["links"]:
        (left, top), (right, bottom) = nodes[origin]["pos"], nodes[target]["pos"]
        start = complex(left + nodes[origin]["size"][0], top + 14 + 20 * output)
        end = complex(right, bottom + 14 + 20 * input)
        for node in (node for id, node in nodes.items() if id not in (origin, target)):
            (x, y), (width, height) = node["pos"], node["size"]
            points = (start + (end - start) * step / 50 for step in range(51))
            assert not any(x < p.real < x + width and y - 30 < p.imag < y + height for p in points)


@pytest.mark.parametrize("name", NODES)
def test_node_explains_everything(name):
    node, inputs = NODES[name], inputs_of(name)
    assert node["description"] and len(node["output_tooltips"]) == len(node["output"])
    assert all(options["tooltip"] for _, options in inputs.values())
    page = (ROOT / "web" / "docs" / f"{name}.md").read_text("utf-8")
    assert page.startswith(f"# {node['display_name']}\n")
    assert all(f"`{key}`" in page for key in inputs.keys() - {"checkpoint"})
