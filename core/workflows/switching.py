"""Making a workflow load other files, and changing nothing else in it."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from ..base.errors import WeightpressError
from .documents import graph_of
from .graph import PRIMITIVES, Document, Graph, Link, Node, Value, is_api_link, is_saved_form
from .loaders import LOADERS
from .saved_form import BYPASSED, SUBGRAPH_INPUTS, Definition, link_id, origin_of, passed_input
from .uses import FileKey, Use, loras_on, uses_in

Outline = dict[str, dict[str, Any]]
"""What would run: each node's inputs by name, and its type under the empty name."""


class Replacement(NamedTuple):
    name: str
    is_gguf: bool
    baked: int = 0
    """How many of the model's common LoRAs the new file holds."""


def switched(document: Document, replacements: Mapping[FileKey, Replacement]) -> Document:
    """A copy of the workflow that loads the new files.

    Raises an error if that would change anything else, as when the widget that names a file also
    feeds another pack's node.
    """
    result = deepcopy(document)
    graph = graph_of(result)
    wanted, baked = _outline(graph), []
    uses = [use for use in uses_in(graph) if use.key in replacements]
    for use in uses:
        count = replacements[use.key].baked
        baked += [node for nodes in loras_on(use, graph).nodes for node in nodes[:count]]
    for use in uses:
        _load(use, replacements[use.key], graph, wanted, is_saved_form(result))
    for node in dict.fromkeys(baked):
        _leave_out(node.id, wanted)
        if is_saved_form(result):
            _take_out_saved(node, _proxied_nodes(result))
        else:
            _take_out_api(node)
    if _outline(graph_of(result)) != wanted:
        raise WeightpressError("Switching its loader would change other nodes too.")
    return result


def _outline(graph: Graph) -> Outline:
    def given(node: Node, name: str) -> Any:
        value = graph.value(node, name)
        return deepcopy(value.value) if value else node.inputs[name]

    return {
        id: {"": node.type} | {name: given(node, name) for name in node.inputs}
        for id, node in graph.nodes.items()
        if node.type not in PRIMITIVES
    }


def _load(use: Use, new: Replacement, graph: Graph, wanted: Outline, is_saved: bool) -> None:
    for node, input in use.inputs:
        _set(graph.value(node, input), new.name)
        wanted[node.id][input] = new.name
        # This widget would cast the new file's other tensors to FP8 with no scale.
        if node.type == "UNETLoader" and "weight_dtype" in node.inputs:
            _set(graph.value(node, "weight_dtype"), "default")
            wanted[node.id]["weight_dtype"] = "default"
        if LOADERS[node.type].is_gguf != new.is_gguf:
            _become_twin(node, wanted[node.id], is_saved)
    for owner in {id(node.owner): node.owner for node, _ in use.inputs if is_saved}.values():
        for stored in owner["nodes"]:
            _forget_download(stored, use)


def _set(value: Value | None, new: str) -> None:
    """Overridden cells change too if they had the same value, so that they do not mislead."""
    cells = value.cells if value else []
    for holder, key in [cell for cell in cells if cell.value == cells[0].value]:
        holder[key] = new


def _forget_download(stored: dict[str, Any], use: Use) -> None:
    """The frontend would offer to download the old file."""
    properties = stored.get("properties") or {}
    names = use.name, use.key[1].rpartition("/")[2]
    if isinstance(listed := properties.get("models"), list):
        others = [e for e in listed if not (isinstance(e, dict) and e.get("name") in names)]
        if others:
            properties["models"] = others
        elif listed:
            del properties["models"]


def _become_twin(node: Node, wanted: dict[str, Any], is_saved: bool) -> None:
    old, type = LOADERS[node.type], LOADERS[node.type].twin
    if type is None:
        raise WeightpressError(f"{node.type} cannot open the other kind of file.")
    new, stored = LOADERS[type], node.stored
    dropped = [name for name in old.settings if name not in new.settings]
    added = {name: value for name, value in new.settings.items() if name not in old.settings}
    if wanted.get("device", "default") != "default":
        raise WeightpressError(f"{type} cannot keep its model on the CPU.")
    if is_saved and not isinstance(stored.get("widgets_values"), list):
        raise WeightpressError("Its widgets are not stored as the frontend stores them.")
    named = stored.get("widgets_values_named" if is_saved else "inputs") or {}
    for values in (wanted, named):
        for name in dropped:
            values.pop(name, None)
        values.update(added)
    wanted[""] = stored["type" if is_saved else "class_type"] = type
    if not is_saved:
        stored.pop("_meta", None)
        return
    # The widgets that only one twin has come last.
    stored["widgets_values"][len(old.widgets) - len(dropped) :] = added.values()
    inputs = stored.get("inputs") or []
    inputs[:] = [s for s in inputs if s["name"] not in dropped or s.get("link") is not None]
    properties = stored["properties"] = stored.get("properties") or {}
    for name in ("cnr_id", "aux_id", "ver"):  # These name the pack that the node comes from.
        properties.pop(name, None)
    properties["Node name for S&R"] = type


def _leave_out(id: str, wanted: Outline) -> None:
    inputs = wanted.pop(id)
    passed = {Link(id, 0): inputs.get("model"), Link(id, 1): inputs.get("clip")}
    for node in wanted.values():
        for name, given in node.items():
            if isinstance(given, Link):
                node[name] = passed.get(given, given)


def _take_out_api(node: Node) -> None:
    inputs = node.owner.pop(node.id)["inputs"]
    for other in node.owner.values():
        for given in filter(is_api_link, other.get("inputs", {}).values()):
            if str(given[0]) == node.id:
                given[:] = inputs.get("clip" if given[1] else "model", given)


def _proxied_nodes(document: Document) -> set[tuple[str, str]]:
    """The subgraph and the id of each node whose widget an older frontend shows outside."""
    graphs = [document, *((document.get("definitions") or {}).get("subgraphs") or [])]
    return {
        (host["type"], str(proxy[0]))
        for graph in graphs
        for host in graph["nodes"]
        for proxy in (host.get("properties") or {}).get("proxyWidgets") or []
    }


def _take_out_saved(node: Node, proxied: set[tuple[str, str]]) -> None:
    """Remove a LoRA node and join its wires.

    One with a linked or promoted widget is bypassed instead. Removing it would move the other
    values on the subgraph's node.
    """
    stored, owner = node.stored, node.owner
    graph, slots = Definition(owner), stored.get("inputs") or []
    if str(stored["id"]) not in graph.nodes:  # Another use of its subgraph has removed it.
        return
    has_widget_link = any(slot.get("widget") and slot.get("link") is not None for slot in slots)
    if has_widget_link or (owner.get("id"), str(stored["id"])) in proxied:
        stored.update(mode=BYPASSED, title="Baked into the model")
        return
    for link in graph.links.values():
        origin, slot = origin_of(link)
        if str(origin.value) == str(stored["id"]):
            source = graph.links.get((passed_input(stored, slot.value, None) or {}).get("link"))
            if source:
                _links_from(graph, source).append(link_id(link))
                link[origin.key], link[slot.key] = (cell.value for cell in origin_of(source))
    incoming = [slot["link"] for slot in slots if slot.get("link") in graph.links]
    for id in incoming:
        listed = _links_from(graph, graph.links[id])
        listed[:] = [other for other in listed if other != id]
    owner["links"][:] = [link for id, link in graph.links.items() if id not in incoming]
    owner["nodes"][:] = [other for other in owner["nodes"] if other is not stored]


def _links_from(graph: Definition, link: Any) -> list[Any]:
    """The list of link ids that the output at the start of a link keeps."""
    origin, slot = (cell.value for cell in origin_of(link))
    if str(origin) == SUBGRAPH_INPUTS:
        output, key = graph.stored["inputs"][slot], "linkIds"
    else:
        output, key = graph.nodes[str(origin)]["outputs"][slot], "links"
    listed: list[Any] = output.get(key) or []
    output[key] = listed
    return listed
