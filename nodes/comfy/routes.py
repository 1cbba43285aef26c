"""Adding the pack's routes, and serving its files whatever its folder is called.

ComfyUI's own routes return 404 if the folder's name has a space. Its frontend also cuts the name at
the first dot when it looks for help pages.
"""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...core.base.errors import WeightpressError

_THREAD = ThreadPoolExecutor(1, "weightpress")
"""The routes work here, one request at a time, so that the server goes on answering."""
_ROOT = Path(__file__).absolute().parents[2]
_ROUTES = {"/extensions": "web", "/api/workflow_templates": "example_workflows"}


def json_route(answer: Callable[[Any], dict[str, Any]]) -> Any:
    """A handler that takes and gives JSON. A ``WeightpressError`` becomes its key ``error``."""

    async def serve(request: Any) -> Any:
        from aiohttp import web

        try:
            asked = await request.json()
            result = await asyncio.get_running_loop().run_in_executor(_THREAD, answer, asked)
        except WeightpressError as error:
            result = {"error": error.message.without_folder().text("graph")}
        except (ValueError, LookupError, TypeError, AttributeError):
            logging.debug("weightpress: a request could not be answered.", exc_info=True)
            raise web.HTTPBadRequest(
                text="The request does not hold what this route needs."
            ) from None
        return web.json_response(result)

    return serve


def add_routes(posts: Mapping[str, Any]) -> None:
    """``posts`` has the handler for each of the pack's own routes."""
    try:
        from server import PromptServer

        server = PromptServer.instance
    except (ImportError, AttributeError):  # The nodes were imported without a running ComfyUI.
        return
    for route, handler in posts.items():
        server.routes.post(route)(handler)
    if re.fullmatch(r"[\w-]+", _ROOT.name, re.ASCII):
        return
    stem = _ROOT.name.partition(".")[0]
    names = {_ROOT.name} if (_ROOT.parent / stem).exists() else {_ROOT.name, stem}
    spellings = "|".join(re.escape(form) for name in names for form in (name, quote(name)))
    for route, folder in _ROUTES.items():
        pattern = f"{route}/{{pack:{spellings}}}/{{file:.+}}"
        server.app.router.add_get(pattern, _handler(_ROOT / folder))


def _handler(folder: Path) -> Any:
    from aiohttp import web

    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")}

    async def serve(request: Any) -> Any:
        if request.match_info["file"] not in files:
            raise web.HTTPNotFound
        return web.FileResponse(files[request.match_info["file"]])

    return serve
