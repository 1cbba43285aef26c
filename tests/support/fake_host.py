"""ComfyUI's real frontend with no ComfyUI behind it: Playwright answers in the server's place."""

import json
import sys
import uuid
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
from browser import SETTINGS, wait_for_frontend

import weightpress

ROOT = Path(__file__).parents[2]
ORIGIN = "http://127.0.0.1:8188"


def node_definitions():
    """As ``/object_info`` gives them, with no files in any folder."""
    host = mock.MagicMock(models_dir="models")
    host.get_output_directory.return_value = "output"
    host.get_folder_paths.side_effect = lambda kind: [f"models/{kind}"]
    host.recursive_search.return_value = [], {}
    host.model_management.get_torch_device.return_value.type = "cpu"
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
                "search_aliases": list(getattr(node, "SEARCH_ALIASES", ())),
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


class FakeHost:
    """Opens the frontend in ``page``. It runs nothing: a test says what each prompt gives."""

    def __init__(self, page, frontend, checkpoints):
        self.page, self.frontend = page, frontend
        self.prompts = {}
        self.pending, self.history = [], {}
        self.advise = lambda request: {}
        self._socket = self._reply = None
        definitions = node_definitions()
        definitions["LoadCheckpointFP8"]["input"]["required"]["ckpt_name"][0] = checkpoints
        self.model_files = []
        inputs = {"required": {"unet_name": [self.model_files, {}]}}
        loader = {"name": "UNETLoader", "display_name": "Load Diffusion Model", "input": inputs}
        definitions["UNETLoader"] = definitions["LoadCheckpointFP8"] | loader
        web = ROOT / "web"
        system = {"os": "posix", "comfyui_version": "0.33.0", "argv": []}
        self._answers = {
            "object_info": definitions,
            "extensions": [
                f"/extensions/weightpress/{path.relative_to(web).as_posix()}"
                for path in web.rglob("*.js")
            ],
            "settings": SETTINGS,
            "users": {"storage": "server", "migrated": True},
            "system_stats": {"system": system, "devices": []},
            "userdata": [],
            "jobs": {
                "jobs": [],
                "pagination": {"offset": 0, "limit": 0, "total": 0, "has_more": False},
            },
            "experiment/models": [],
        }
        page.route(f"{ORIGIN}/**", self._answer)
        page.route_web_socket(lambda url: True, lambda socket: setattr(self, "_socket", socket))
        page.goto(ORIGIN)
        wait_for_frontend(page)

    def _answer(self, route):
        path = unquote(urlsplit(route.request.url).path)
        name = path.removeprefix("/api/")
        if name == "prompt" and route.request.method == "POST":
            self._reply = route
        elif name == "weightpress/advice":
            route.fulfill(json=self.advise(route.request.post_data_json))
        elif name == "queue":
            pending = [[0, prompt] for prompt in self.pending]
            route.fulfill(json={"queue_running": [], "queue_pending": pending})
        elif name.startswith("history/"):
            route.fulfill(json=self.history)
        elif path.startswith(("/api/", "/internal/")):
            route.fulfill(json=self._answers.get(name, {}))
        else:
            ours = path.removeprefix("/extensions/weightpress/")
            theirs = self.frontend / (path[1:] or "index.html")
            file = ROOT / "web" / ours if ours != path else theirs
            route.fulfill(path=file) if file.is_file() else route.fulfill(status=404)

    def submit(self, targets=None):
        """Presses Run, and gives the prompt's id. The frontend is left waiting for the reply."""
        self._reply = None
        with self.page.expect_request(lambda r: r.method == "POST" and r.url.endswith("/prompt")):
            run = "targets => { window.queueing = app.queuePrompt(0, 1, targets ?? undefined) }"
            self.page.evaluate(run, targets)
        while self._reply is None:
            self.page.wait_for_timeout(10)
        prompt = str(uuid.uuid4())
        self.prompts[prompt] = self._reply.request.post_data_json
        return prompt

    def accept(self, prompt):
        self.pending.append(prompt)
        self._reply.fulfill(json={"prompt_id": prompt, "number": 0, "node_errors": {}})
        self.page.evaluate("window.queueing")

    def refuse(self):
        error = {"type": "prompt_outputs_failed_validation", "message": "Invalid", "details": ""}
        self._reply.fulfill(status=400, json={"error": error, "node_errors": {}})
        self.page.evaluate("window.queueing")

    def queue(self, targets=None):
        prompt = self.submit(targets)
        self.accept(prompt)
        return prompt

    def send(self, kind, **data):
        self._socket.send(json.dumps({"type": kind, "data": data}))

    def finish(self, prompt, outputs, cached=()):
        """Sends the messages of a run that gives ``outputs``, by node id."""
        self.send("execution_start", prompt_id=prompt)
        self.send("execution_cached", prompt_id=prompt, nodes=list(map(str, cached)))
        for node, output in outputs.items():
            ids = {"node": str(node), "display_node": str(node)}
            self.send("executed", prompt_id=prompt, output=output, **ids)
        self.send("execution_success", prompt_id=prompt)

    def finish_unheard(self, prompt, outputs):
        """Ends a run whose messages did not reach the page, so that only the history has it."""
        request = self.prompts[prompt]
        self.history[prompt] = {
            "prompt": [0, prompt, request["prompt"], request["extra_data"]],
            "outputs": outputs,
            "status": {"status_str": "success"},
        }
        self.empty_queue()

    def empty_queue(self):
        self.pending.clear()
        self.send("status", status={"exec_info": {"queue_remaining": 0}})
