"""Opening a workflow from JSON, or from a PNG that ComfyUI saved."""

from __future__ import annotations

from graphlib import CycleError
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..base import limits
from ..base.errors import PathLike, WeightpressError, explained
from ..disk.documents import parse_json, read_json
from .graph import Document, Graph, api_nodes, is_api_form, is_saved_form
from .saved_form import saved_nodes

_SAVE_AGAIN = "Open the workflow in ComfyUI, and export it again."


class Workflow(NamedTuple):
    document: Document
    prompt: Document | None
    """The same workflow in the API format, which alone can be run, if that is at hand."""
    path: Path | None = None


def read_workflow(path: Path) -> Workflow:
    if path.suffix.lower() == ".png":
        return _in_png(path)
    document = read_json(path, "the workflow")
    if isinstance(document.get("prompt"), dict):  # This is the body of a request to the server.
        document = document["prompt"]
    return Workflow(document, document if is_api_form(document) else None, path)


def _in_png(path: Path) -> Workflow:
    from PIL import Image

    with explained("read", path), path.open("rb") as file:
        try:
            texts = Image.open(file, formats=["PNG"]).info
        except (OSError, ValueError, Image.DecompressionBombError):
            raise WeightpressError("it is not a PNG that can be read.", _SAVE_AGAIN, path) from None
    saved, prompt = (
        parse_json(texts[key], f"its {key}", path) if key in texts else None
        for key in ("workflow", "prompt")
    )
    if (document := saved or prompt) is None:
        remedy = "Give the PNG as ComfyUI saved it, since editors and websites remove the workflow."
        raise WeightpressError("it holds no workflow.", remedy, path)
    return Workflow(document, prompt, path)


def graph_of(document: Document, path: PathLike | None = None) -> Graph:
    """Raises an error if the document is no workflow, or a damaged one."""
    if not (is_saved_form(document) or is_api_form(document)):
        remedy = "Give a workflow that ComfyUI saved or exported."
        raise WeightpressError("it is not a ComfyUI workflow.", remedy, path)
    try:
        found = saved_nodes(document) if is_saved_form(document) else api_nodes(document)
        nodes = list(islice(found, limits.WORKFLOW_NODES + 1))
        limits.check(len(nodes), limits.WORKFLOW_NODES, "nodes", path)
        return Graph({node.id: node for node in nodes})
    except (CycleError, RecursionError):
        cause = "its links or subgraphs form a loop, or a chain of hundreds."
    except (LookupError, TypeError, AttributeError, ValueError):
        cause = "its nodes or links are damaged."
    raise WeightpressError(cause, _SAVE_AGAIN, path)
