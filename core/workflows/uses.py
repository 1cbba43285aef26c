"""The files that a workflow names, and the LoRAs that it puts on each model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple

from ..containers.kinds import kind_of
from .graph import SWITCH, Graph, Link, Node, Value
from .loaders import ENCODERS, LOADERS, LORA_LOADERS

_MODEL_INPUTS = "model", "on_true", "on_false"
FileKey = tuple[str | None, str]
"""The kind of a file's model folder, if that is known, and its name there with forward slashes."""


@dataclass(eq=False)
class Use:
    """One file, with every input that names it."""

    kind: str | None
    """None if only nodes that we do not know name it."""
    name: str
    """As the workflow first spells it."""
    inputs: list[tuple[Node, str]] = field(default_factory=list)

    @property
    def key(self) -> FileKey:
        return key_of(self.kind, self.name)

    @property
    def role(self) -> Literal["model", "clip"] | None:
        """Whether it is loaded as a diffusion model, as a text encoder, or as something else."""
        return "clip" if self.kind == ENCODERS else "model" if self.outputs else None

    @property
    def outputs(self) -> list[Link]:
        """The outputs that carry it as a diffusion model or as a text encoder."""
        nodes = (node for node, _ in self.inputs if self.kind)
        return [
            Link(n.id, 0) for n in nodes if self.kind == ENCODERS or LOADERS[n.type].gives_model
        ]


def key_of(kind: str | None, name: str) -> FileKey:
    return kind, name.replace("\\", "/")


def uses_in(graph: Graph) -> list[Use]:
    """The files of the loaders that we know, and then those that other nodes name."""
    uses: dict[FileKey, Use] = {}
    carriers = set()

    def add(kind: str | None, name: str, node: Node, input: str) -> None:
        uses.setdefault(key_of(kind, name), Use(kind, name)).inputs.append((node, input))

    for node in graph.nodes.values():
        for input, kind in (LOADERS[node.type].files if node.type in LOADERS else {}).items():
            # Load VAE also takes names that are no files, such as taesd.
            if (value := graph.value(node, input)) and _is_file_name(value.value):
                add(kind, value.value, node, input)
                carriers.add(id(value))
    for node in graph.nodes.values():
        for input, given in node.inputs.items():
            if isinstance(given, Value) and id(given) not in carriers:
                for name in _file_names(given.value):
                    add(None, name, node, input)
    return list(uses.values())


def _is_file_name(value: object) -> bool:
    return isinstance(value, str) and "\n" not in value and bool(kind_of(value))


def _file_names(stored: object) -> Iterator[str]:
    """Nodes that stack LoRAs keep each name in a dict of its own."""
    waiting = [stored]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list | dict):
            waiting += reversed(list(value.values()) if isinstance(value, dict) else value)
        elif _is_file_name(value):
            yield str(value)


class AppliedLora(NamedTuple):
    name: str | None
    strength: float | None
    """Either is None if a node computes it."""


class Loras(NamedTuple):
    """The LoRAs on one diffusion model, over all its loaders."""

    nodes: Sequence[Sequence[Node]]
    """For each loader, the LoRA nodes that the model passes wherever it is used, in order."""
    common: Sequence[AppliedLora]
    """Those that are the same for every loader, up to the first that is not."""
    always: int
    """How many of the common ones, counted from the first, no switch can turn off."""
    possible: int
    """The number of LoRA nodes that the model can pass at all, with those of other packs."""


class _Routes(NamedTuple):
    """The LoRA nodes that a model meets from one output on."""

    always: tuple[Node, ...] | None
    """Those on every route to a node that uses the model. None if there is no such route."""
    now: tuple[Node, ...] | None
    """The same for the routes that the switches leave open."""
    possible: frozenset[Node]


def loras_on(use: Use, graph: Graph) -> Loras:
    routes = _routes(graph, use.outputs)
    starts = [routes[output] for output in use.outputs if routes[output].always is not None]
    own = _carrying_only(graph, use.outputs)
    chains = [list(takewhile(own.__contains__, start.now or ())) for start in starts]
    common: list[AppliedLora] = []
    always = 0
    for nodes in zip(*chains, strict=False):
        applied = {_applied(graph, node) for node in nodes}
        if len(applied) > 1:
            break
        is_fixed = all(node in (s.always or ()) for node, s in zip(nodes, starts, strict=True))
        always += is_fixed and always == len(common)
        common.append(applied.pop())
    return Loras(chains, common, always, max((len(start.possible) for start in starts), default=0))


def _carrying_only(graph: Graph, outputs: Sequence[Link]) -> set[Node]:
    """The nodes that carry this model, and no other one in any position of the switches."""
    found = set(outputs)
    for output in carriers_of(graph, outputs):
        links = graph.nodes[output.node].links
        if all(links[name] in found for name in _MODEL_INPUTS if name in links):
            found.add(output)
    return {graph.nodes[output.node] for output in found}


def _applied(graph: Graph, node: Node) -> AppliedLora:
    name, strength = graph.literal(node, "lora_name"), graph.literal(node, "strength_model")
    return AppliedLora(
        key_of(None, name)[1] if isinstance(name, str) else None,
        strength if isinstance(strength, int | float) else None,
    )


def carries_model(graph: Graph, node: Node, input: str) -> bool:
    """Whether the node hands the model at this input on to its first output."""
    if node.type == SWITCH or node.type in LORA_LOADERS:
        return input in _MODEL_INPUTS
    # A guider or a sampler takes a model too, but what it gives goes into no input of that name.
    waiting = [node] if input == "model" else []
    seen = set(waiting)
    while waiting:
        for consumer, name in graph.consumers(Link(waiting.pop().id, 0)):
            if name.startswith("model"):
                return True
            if consumer.type == SWITCH and consumer not in seen:
                seen.add(consumer)
                waiting.append(consumer)
    return False


def carriers_of(graph: Graph, outputs: Sequence[Link]) -> list[Link]:
    """These outputs of a model, and all later ones that carry it, in order."""
    found = dict.fromkeys(outputs)
    for node in graph.nodes.values():
        fed = (name for name, link in node.links.items() if link in found)
        if any(carries_model(graph, node, name) for name in fed):
            found[Link(node.id, 0)] = None
    return list(found)


def _routes(graph: Graph, outputs: Sequence[Link]) -> dict[Link, _Routes]:
    routes: dict[Link, _Routes] = {}
    for output in reversed(carriers_of(graph, outputs)):
        always, now, possible = [], [], set()
        for node, name in graph.consumers(output):
            if node.type.endswith("Scheduler"):  # It reads only the model's range of noise.
                continue
            later = routes.get(Link(node.id, 0)) if carries_model(graph, node, name) else None
            later = later or _Routes((), (), frozenset())
            own = (node,) if node.type in LORA_LOADERS else ()
            if "lora" in node.type.lower():
                possible.add(node)
            possible |= later.possible
            if later.always is not None:
                always.append((*own, *later.always))
            if later.now is not None and not graph.is_switched_off(node, name):
                now.append((*own, *later.now))
        routes[output] = _Routes(_in_all(always), _in_all(now), frozenset(possible))
    # A node that reads a LoRA's metadata from the model needs that LoRA to be loaded.
    if any(n.type == "GetICLoRAParameters" for o in routes for n, _ in graph.consumers(o)):
        return {output: found._replace(now=()) for output, found in routes.items()}
    return routes


def _in_all(routes: Sequence[tuple[Node, ...]]) -> tuple[Node, ...] | None:
    if not routes:
        return None
    shared = set(routes[0]).intersection(*routes[1:])
    return tuple(node for node in routes[0] if node in shared)
