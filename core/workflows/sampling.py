"""Cutting a workflow in the API format down to the part that samples, and varying that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy

from .documents import graph_of
from .graph import SWITCH, Document, Graph, Link, Node, is_api_link

_TEXTS = "text", "prompt", "t5xxl", "clip_l", "clip_g", "text_g", "text_l", "llama", "user_prompt"
_SAVED_DATA = "images", "image", "samples", "latent", "video", "audio"
"""A node that saves one of these inputs hands it on to its first output, if it has one."""
_SEEDS = "seed", "noise_seed"
_VIDEO_LATENTS = (
    "EmptyHunyuanLatentVideo", "EmptyHunyuanVideo15Latent", "HunyuanVideo15ImageToVideo",
    "WanImageToVideo", "Wan22ImageToVideoLatent", "WanFirstLastFrameToVideo",
)  # fmt: skip
"""These nodes are known to take any length that is one more than a multiple of four."""
MOST_FRAMES = 33


def samplers_of(graph: Graph) -> list[Node]:
    """The samplers whose results are used, in order."""
    fed = {link.node for node in graph.nodes.values() for link in node.links.values()}
    ends = [node for node in graph.nodes.values() if node.id not in fed]
    running = graph.upstream(ends)
    return [node for node in running if "latent_image" in node.links and node.id in fed]


def result_of(graph: Graph) -> Link | None:
    """The last pictures that are decoded from a sampler, or else the last sampler's latent."""
    samplers = samplers_of(graph)
    for node in reversed(graph.nodes.values()):
        is_decoder = node.type in ("VAEDecode", "VAEDecodeTiled")
        if is_decoder and samplers and samplers[-1] in graph.upstream([node]):
            return Link(node.id, 0)
    return Link(samplers[-1].id, 0) if samplers else None


def positive_encoders(graph: Graph) -> list[Node]:
    """The nodes that encode the text of what the samplers should make."""
    nodes = graph.upstream(samplers_of(graph), without="negative")
    return [
        node
        for node in nodes
        if "clip" in node.links
        and any(name in node.inputs for name in _TEXTS)
        and not node.type.startswith("TextGenerate")  # These write the text, and encode nothing.
    ]


def varied(prompt: Document, text: str, seed: int) -> Document:
    """The workflow with another text and seed, for one picture or one short video."""
    result = deepcopy(prompt)
    graph = graph_of(result)
    for node in positive_encoders(graph):
        node.stored["inputs"] |= {name: text for name in _TEXTS if name in node.inputs}
    for node in graph.nodes.values():
        changes = {name: seed for name in _SEEDS if name in node.inputs}
        if "batch_size" in node.inputs:
            changes["batch_size"] = 1
        if node.type in _VIDEO_LATENTS:
            changes["length"] = min(_number(graph, node, "length") or MOST_FRAMES, MOST_FRAMES)
        node.stored.setdefault("inputs", {}).update(changes)
    return result


def share_of_work(graph: Graph, most_steps: int) -> float:
    """About how long a varied run with so many steps takes, as a share of the whole workflow."""
    nodes = graph.upstream(samplers := samplers_of(graph))
    steps = max((_number(graph, node, "steps") or 0 for node in nodes), default=0)
    videos = (node for node in nodes if node.type in _VIDEO_LATENTS)
    frames = max((_number(graph, node, "length") or 0 for node in videos), default=0)
    of_steps = min(1, most_steps * len(samplers) / steps) if steps else 1
    return of_steps * (min(1, MOST_FRAMES / frames) if frames else 1)


def _number(graph: Graph, node: Node, name: str) -> int | None:
    link = node.links.get(name)
    if link and (switch := graph.nodes[link.node]).type == SWITCH:
        is_on = graph.is_switched_off(switch, "on_false")
        node, name = switch, "on_true" if is_on else "on_false"
    value = graph.literal(node, name)
    return value if isinstance(value, int) and value > 0 else None


def rerouted(prompt: Document, old: Link, new: Link, only: Sequence[str] | None = None) -> None:
    """Feed the inputs that took ``old`` from ``new``, in all nodes or in those that are named."""
    for id, node in prompt.items():
        if id != new.node and (only is None or id in only):
            for given in filter(is_api_link, node.get("inputs", {}).values()):
                if Link(str(given[0]), given[1]) == old:
                    given[:] = new


def needed_for(prompt: Document, ends: Mapping[str, Document]) -> Document:
    """A prompt of the nodes ``ends``, and of what they need. It has no node that saves a file."""
    result = deepcopy({**prompt, **ends})
    for node in graph_of(result).nodes.values():
        saved = [name for name in _SAVED_DATA if name in node.links]
        if "save" in node.type.lower() and saved:
            source, slot = node.stored["inputs"][saved[0]]
            rerouted(result, Link(node.id, 0), Link(str(source), slot))
    graph = graph_of(result)
    for node in graph.nodes.values():  # A switch must have both its inputs, but needs only one.
        for off, on in ("on_true", "on_false"), ("on_false", "on_true"):
            if graph.is_switched_off(node, off) and {off, on} <= node.inputs.keys():
                node.stored["inputs"][off] = node.stored["inputs"][on]
    return {node.id: node.stored for node in graph.upstream([graph.nodes[id] for id in ends])}
