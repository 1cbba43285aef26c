"""The route that lists all models in ComfyUI's folders, for the command Inspect all models."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..core.analysis.listing import Listed, listing_of
from ..core.opening import LoadOptions
from .comfy import folders, this_comfyui

ROUTE = "/weightpress/models"
_THREAD = ThreadPoolExecutor(1, "weightpress-models")
"""Confirming a copy reads it whole, so this has a thread apart from that of the advice."""
_HOW = {
    "cast": "Set dtype on Save Model.",
    "drop_unused": "Turn on drop_unused on Save Model.",
    "cast_and_drop_unused": "Set dtype and drop_unused on Save Model.",
    "quantize": "Use Quantize (weightpress).",
}


def listing() -> dict[str, Any]:
    """Files are named as Load Checkpoint names them, so the answer holds no full path."""
    roots = folders.model_roots()
    sources = [(root, LoadOptions()) for root in roots]
    found = listing_of(sources, this_comfyui.unasked(), are_trees=True)

    def name_of(model: Listed) -> str:
        root = max(filter(model.path.is_relative_to, roots), key=lambda root: len(root.parts))
        return f"{roots[root]}/{model.path.relative_to(root).as_posix()}"

    def row(model: Listed) -> dict[str, Any]:
        name, saving = name_of(model), next(iter(model.savings), None)
        if saving and saving.kind == "copy":
            saving = saving._replace(how=f"as it is a copy of {name_of(model.copies[0])}")
        return {
            "name": name,
            "bytes": model.size if model.files else None,
            "what": model.what,
            "problems": model.problems_in_words("graph"),
            "can_repair": model.repair[:1] == ("convert",) and _is_loadable(model, name),
            "saving": saving and str(saving),
            "saving_bytes": saving.bytes if saving else 0,
            "saving_how": saving and _HOW.get(saving.kind),
        }

    return {"summary": found.summary(), "models": [row(model) for model in found.models]}


def _is_loadable(model: Listed, name: str) -> bool:
    """Whether Load Checkpoint opens this very file under the name, with no other input set."""
    return "--source-layout" not in model.repair and folders.is_listed_as(model.path, name)


async def serve(request: Any) -> Any:
    from aiohttp import web

    return web.json_response(await asyncio.get_running_loop().run_in_executor(_THREAD, listing))
