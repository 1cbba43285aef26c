"""A workflow as the nodes that would run, with the place where each value is stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

Document = dict[str, Any]
"""A workflow's JSON: as the frontend saves it, or in the API format."""
SWITCH = "ComfySwitchNode"
PRIMITIVES = frozenset(
    f"Primitive{kind}" for kind in ("String", "StringMultiline", "Int", "Float", "Boolean")
)


class Link(NamedTuple):
    """The output that feeds an input."""

    node: str
    slot: int


class Cell(NamedTuple):
    """A place in the document: a list and an index, or a dict and a key."""

    holder: Any
    key: int | str

    @property
    def value(self) -> Any:
        return self.holder[self.key]


@dataclass(frozen=True)
class Value:
    cells: Sequence[Cell]
    """The first one counts. The others are those that it overrides, such as a promoted widget."""

    @property
    def value(self) -> Any:
        return self.cells[0].value


@dataclass(eq=False)
class Node:
    id: str
    """Its id in the API format. That of a node in a subgraph is like ``129:96``."""
    type: str
    inputs: dict[str, Link | Value]
    stored: dict[str, Any] = field(repr=False)
    """Its own entry in the document."""
    owner: Document = field(repr=False)
    """The document or the subgraph that has that entry."""

    @property
    def links(self) -> dict[str, Link]:
        return {name: given for name, given in self.inputs.items() if isinstance(given, Link)}


class Graph:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        """Raises ``ValueError`` if the links form a loop. Links to absent nodes are dropped."""
        for node in nodes.values():
            for name in [name for name, link in node.links.items() if link.node not in nodes]:
                del node.inputs[name]
        sources = {id: [link.node for link in nodes[id].links.values()] for id in sorted(nodes)}
        self.nodes = {id: nodes[id] for id in TopologicalSorter(sources).static_order()}
        """Each node comes after those that feed it."""

    def consumers(self, output: Link) -> Sequence[tuple[Node, str]]:
        """The nodes that an output feeds, each with the name of its input."""
        return self._consumers.get(output, ())

    @cached_property
    def _consumers(self) -> dict[Link, list[tuple[Node, str]]]:
        found = defaultdict(list)
        for node in self.nodes.values():
            for name, link in node.links.items():
                found[link].append((node, name))
        return found

    def value(self, node: Node, name: str) -> Value | None:
        """An input's value, also from a primitive node. It is None if a node must compute it."""
        given = node.inputs.get(name)
        while isinstance(given, Link) and self.nodes[given.node].type in PRIMITIVES:
            given = self.nodes[given.node].inputs.get("value")
        return given if isinstance(given, Value) else None

    def literal(self, node: Node, name: str) -> Any:
        return value.value if (value := self.value(node, name)) else None

    def is_switched_off(self, node: Node, name: str) -> bool:
        """Whether the input is the branch that a switch is known not to take."""
        state = self.literal(node, "switch") if node.type == SWITCH else None
        return isinstance(state, bool) and name == ("on_false" if state else "on_true")

    def upstream(self, starts: Sequence[Node], without: str | None = None) -> list[Node]:
        """These nodes and all that they need, in order.

        Inputs whose names contain ``without`` are not followed, nor are branches that are off.
        """
        found, waiting = set(), list(starts)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += [
                    self.nodes[link.node]
                    for name, link in node.links.items()
                    if not (without and without in name) and not self.is_switched_off(node, name)
                ]
        return [node for node in self.nodes.values() if node in found]


def is_saved_form(document: Document) -> bool:
    return isinstance(document.get("nodes"), list)


def is_api_form(document: Document) -> bool:
    nodes = document.values()
    return bool(nodes) and all(isinstance(node, dict) and "class_type" in node for node in nodes)


def is_api_link(given: object) -> bool:
    return isinstance(given, list) and len(given) == 2 and type(given[1]) is int


def api_nodes(document: Document) -> Iterator[Node]:
    for id, node in document.items():
        stored = node.get("inputs", {})
        inputs: dict[str, Link | Value] = {
            name: Link(str(given[0]), given[1])
            if is_api_link(given)
            else Value([Cell(stored, name)])
            for name, given in stored.items()
        }
        yield Node(id, str(node["class_type"]), inputs, node, document)
