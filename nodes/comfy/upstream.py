"""Reading the part of the running workflow that lies before a node."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ...core.containers.kinds import kind_of

GRAPH_INPUTS = {"graph": "DYNPROMPT", "unique_id": "UNIQUE_ID"}
"""The hidden inputs through which ComfyUI gives a node the workflow and its own id."""

GraphNode = Mapping[str, Any]
"""A node as ComfyUI's API has it, with its ``class_type`` and its ``inputs``."""


def nodes_before(
    graph: Any, node_id: str | None, ignored_inputs: Collection[str] = ()
) -> dict[str, GraphNode]:
    """The node and all that it depends on, by id. Links into ``ignored_inputs`` are not followed.

    The result is empty if there is no graph, as when another pack calls the node directly.
    """
    found: dict[str, GraphNode] = {}
    waiting = [] if graph is None or node_id is None else [node_id]
    while waiting:
        current = waiting.pop()
        if current in found or not graph.has_node(current):
            continue
        found[current] = graph.get_node(current)
        for name, value in found[current]["inputs"].items():
            if _is_link(value) and name not in ignored_inputs:
                waiting.append(value[0])
    return found


def files_named(nodes: Iterable[GraphNode], kinds: Collection[str]) -> list[Path]:
    """The model files that these nodes' inputs name, in model folders of these kinds."""
    import folder_paths

    names = (name for node in nodes for name in _texts(node["inputs"]) if kind_of(name))
    paths = (folder_paths.get_full_path(kind, name) for name in names for kind in kinds)
    return list(dict.fromkeys(Path(path) for path in paths if path))


def _is_link(value: object) -> bool:
    return isinstance(value, list) and [type(item) for item in value] == [str, int]


def _texts(inputs: Mapping[str, Any]) -> Iterable[str]:
    """Nodes that stack LoRAs keep each one's name in a dictionary of its own."""
    for value in inputs.values():
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping):
            yield from _texts(value)
