"""Finding the nodes that would run in a workflow as the frontend saves it.

The frontend does the same when it queues a workflow. It opens subgraphs, follows links through
reroutes and bypassed nodes, and lets a promoted widget override the widget inside.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from ..containers.kinds import kind_of
from .graph import Cell, Document, Link, Node, Value
from .loaders import WIDGETS

MUTED, BYPASSED = 2, 4
SUBGRAPH_INPUTS = "-10"
"""The id that stands for a subgraph's inputs at the start of a link."""
UNNAMED = "widgets_values"
"""The input that holds all values of a node whose widgets we do not know."""
_PASSING = "Reroute", "SetNode"
_NEVER_RUN = {*_PASSING, "GetNode", "PrimitiveNode", "Note", "MarkdownNote"}

Stored = dict[str, Any]
Found = Link | Value | None


def saved_nodes(document: Document) -> Iterator[Node]:
    subgraphs = (document.get("definitions") or {}).get("subgraphs") or []
    definitions = {subgraph["id"]: Definition(subgraph) for subgraph in subgraphs}
    return _Instance(Definition(document), definitions).nodes()


def link_id(link: Any) -> Any:
    """The main graph stores each link as a list, and a subgraph as a dict."""
    return link["id"] if isinstance(link, dict) else link[0]


def origin_of(link: Any) -> tuple[Cell, Cell]:
    """The cells of the node and of the slot that a link starts at."""
    node, slot = ("origin_id", "origin_slot") if isinstance(link, dict) else (1, 2)
    return Cell(link, node), Cell(link, slot)


class Definition:
    """The main graph or a subgraph, indexed."""

    def __init__(self, stored: Document) -> None:
        self.stored = stored
        self.nodes = {str(node["id"]): node for node in stored["nodes"]}
        self.links = {link_id(link): link for link in stored.get("links") or [] if link}

    @cached_property
    def targets(self) -> dict[Any, tuple[Stored, Stored]]:
        """For each link, the node and the input that it ends at."""
        inputs = ((node, slot) for node in self.nodes.values() for slot in node.get("inputs") or [])
        return {slot["link"]: (node, slot) for node, slot in inputs if slot.get("link") is not None}

    @cached_property
    def setters(self) -> dict[str, Stored]:
        """The Set nodes of the pack KJNodes, by the name under which its Get nodes find them."""
        nodes = (node for node in self.nodes.values() if node["type"] == "SetNode")
        return {str(node.get("widgets_values")): node for node in nodes}

    @cached_property
    def widget_inputs(self) -> dict[str, tuple[str, str]]:
        """The subgraph's inputs that show as widgets, each with its inner node and widget."""
        found: dict[str, tuple[str, str]] = {}
        for given in self.stored["inputs"]:
            for node, slot in filter(None, map(self.targets.get, given.get("linkIds") or [])):
                if slot.get("widget"):
                    found.setdefault(given["name"], (str(node["id"]), slot["name"]))
        return found


class _Instance:
    """One use of a definition. A subgraph may be used several times, with other values in each."""

    def __init__(
        self,
        definition: Definition,
        definitions: Mapping[str, Definition],
        parent: _Instance | None = None,
        host: Stored | None = None,
    ) -> None:
        self._own, self._definitions = definition, definitions
        self._parent, self._host = parent, host or {}
        self._prefix: str = f"{parent._prefix}{self._host['id']}:" if parent else ""

    def nodes(self) -> Iterator[Node]:
        for id, node in self._own.nodes.items():
            if node.get("mode") in (MUTED, BYPASSED) or node["type"] in _NEVER_RUN:
                continue
            if node["type"] in self._definitions:
                yield from self._inside(node).nodes()
            else:
                yield Node(
                    self._prefix + id, node["type"], self._inputs(node), node, self._own.stored
                )

    def _inside(self, host: Stored) -> _Instance:
        return _Instance(self._definitions[host["type"]], self._definitions, self, host)

    def _inputs(self, node: Stored) -> dict[str, Link | Value]:
        inputs: dict[str, Link | Value] = {}
        for index, name in enumerate(WIDGETS.get(node["type"], ())):
            if cells := _widget_cells(node, index, name):
                inputs[name] = Value(cells)
        for slot in node.get("inputs") or []:
            if found := _over(
                self._source(slot.get("link"), slot.get("type")), inputs.get(slot["name"])
            ):
                inputs[slot["name"]] = found
        # A name that is given from outside overrides one of the unnamed values.
        given = (found.value for found in inputs.values() if isinstance(found, Value))
        is_overridden = any(isinstance(value, str) and kind_of(value) for value in given)
        if node["type"] not in WIDGETS and UNNAMED in node and not is_overridden:
            inputs[UNNAMED] = Value([Cell(node, UNNAMED)])
        return inputs

    def _source(self, link: Any, type: Any) -> Found:
        if link not in self._own.links:
            return None
        origin, slot = (cell.value for cell in origin_of(self._own.links[link]))
        if str(origin) == SUBGRAPH_INPUTS and self._parent:
            return self._from_outside(self._parent, self._own.stored["inputs"][slot]["name"], type)
        node = self._own.nodes.get(str(origin))
        if node is None or node.get("mode") == MUTED:
            return None
        inputs = node.get("inputs") or []
        if node.get("mode") == BYPASSED:
            passed = passed_input(node, slot, type)
            return self._source(passed.get("link"), passed.get("type")) if passed else None
        if node["type"] == "GetNode":
            inputs = self._own.setters.get(str(node.get("widgets_values")), {}).get("inputs", [])
        if node["type"] in (*_PASSING, "GetNode"):
            return self._source(inputs[0].get("link"), type) if inputs else None
        if node["type"] == "PrimitiveNode":
            return Value(cells) if (cells := _widget_cells(node, 0, "value")) else None
        if node["type"] in self._definitions:
            inside = self._inside(node)
            links = inside._own.stored["outputs"][slot].get("linkIds") or []
            return next(filter(None, (inside._source(link, type) for link in links)), None)
        return Link(f"{self._prefix}{origin}", slot)

    def _from_outside(self, parent: _Instance, name: str, type: Any) -> Found:
        """What the subgraph's node gives one of its inputs: by a link, or in its own widget."""
        links = (
            slot.get("link") for slot in self._host.get("inputs") or [] if slot["name"] == name
        )
        linked = parent._source(next(links, None), type)
        if name not in self._own.widget_inputs:
            return linked
        order: list[Any] = list(self._own.widget_inputs)
        # Older frontends list the widgets by node and name, where -1 is the subgraph's own input.
        if proxies := (self._host.get("properties") or {}).get("proxyWidgets"):
            same = ("-1", name), self._own.widget_inputs[name]
            order = [name if (str(proxy[0]), proxy[1]) in same else None for proxy in proxies]
        cells = _widget_cells(self._host, order.index(name), name) if name in order else []
        return _over(linked, Value(cells) if cells else None)


def passed_input(node: Stored, output: int, type: Any) -> Stored | None:
    """The input that a bypassed node hands on to one of its outputs."""
    inputs: list[Stored] = node.get("inputs") or []
    wanted = node["outputs"][output].get("type") if type in ("*", "", None) else type
    same_place = inputs[output : output + 1]
    fitting = [slot for slot in same_place if wanted == "*" or slot.get("type") in (wanted, "*")]
    fitting += [slot for slot in inputs if slot.get("type") == wanted]
    fitting += [slot for slot in inputs if slot.get("type") == "*"]
    return fitting[0] if fitting else None


def _widget_cells(node: Stored, index: int, name: str) -> list[Cell]:
    """Where a value is stored by name and by position, today's frontend goes by the name."""
    values = node.get("widgets_values")
    tables = node.get("widgets_values_named"), values
    cells = [Cell(named, name) for named in tables if isinstance(named, dict) and name in named]
    if isinstance(values, list) and index < len(values) and values[index] is not None:
        cells.append(Cell(values, index))
    return cells


def _over(outer: Found, inner: Found) -> Found:
    if isinstance(outer, Value) and isinstance(inner, Value):
        return Value([*outer.cells, *inner.cells])
    return outer or inner
