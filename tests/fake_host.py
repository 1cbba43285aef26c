"""ComfyUI's real frontend with no ComfyUI behind it: Playwright answers in the server's place."""

import json
import sys
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
from browser import SETTINGS, wait_for_frontend

import weightpress

ROOT = Path(__file__).parents[1]
ORIGIN = "http://127.0.0.1:8188"


def node_definitions():
    """As ``/object_info`` gives them, with no files in any folder."""
    host = mock.MagicMock(models_dir="models")
    host.get_output_directory.return_value = "output"
    host.get_folder_paths.side_effect = lambda kind: [f"models/{kind}"]
    host.recursive_search.return_value = [], {}
    names = ("folder_paths", "comfy", "comfy.model_management", "comfy.sd")
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, name, host)
        return {
            name: {
                "name": name,
                "display_name": weightpress.NODE_DISPLAY_NAME_MAPPINGS[name],
                "description": node.DESCRIPTION,
                "category": node.CATEGORY,
                "python_module": "custom_nodes.weightpress",
                "input": json.loads(json.dumps(node.INPUT_TYPES())),
                "output": list(node.RETURN_TYPES),
                "output_name": list(node.RETURN_NAMES),
                "output_tooltips": list(node.OUTPUT_TOOLTIPS),
                "output_is_list": [False] * len(node.RETURN_TYPES),
                "output_node": getattr(node, "OUTPUT_NODE", False),
            }
            for name, node in weightpress.NODE_CLASS_MAPPINGS.items()
        }


def open_frontend(page, **settings):
    """Gives a function that sends a node's result, as the server does."""
    package = pytest.importorskip(
        "comfyui_frontend_package", reason="the frontend is not installed"
    )
    static, sockets = Path(package.__file__).parent / "static", []
    system = {"os": "posix", "comfyui_version": "0.33.0", "argv": []}
    answers = {
        "object_info": node_definitions(),
        "extensions": ["/extensions/weightpress/weightpress.js"],
        "settings": SETTINGS | settings,
        "users": {"storage": "server", "migrated": True},
        "system_stats": {"system": system, "devices": []},
        "userdata": [],
        "jobs": {
            "jobs": [],
            "pagination": {"offset": 0, "limit": 0, "total": 0, "has_more": False},
        },
        "experiment/models": [],
    }

    def answer(route):
        path = unquote(urlsplit(route.request.url).path)
        ours = path.removeprefix("/extensions/weightpress/")
        file = ROOT / "web" / ours if ours != path else static / (path[1:] or "index.html")
        if path.startswith(("/api/", "/internal/")):
            route.fulfill(json=answers.get(path.removeprefix("/api/"), {}))
        else:
            route.fulfill(path=file) if file.is_file() else route.fulfill(status=404)

    def send(node, output):
        data = {"node": str(node), "display_node": str(node), "output": output, "prompt_id": "p"}
        sockets[-1].send(json.dumps({"type": "executed", "data": data}))

    page.route(f"{ORIGIN}/**", answer)
    page.route_web_socket(lambda url: True, lambda socket: sockets.append(socket))
    page.goto(ORIGIN)
    wait_for_frontend(page)
    return send
