"""A ComfyUI of our own on loopback, which runs the prompts of a fit from the command line."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..base.errors import WeightpressError, explained
from ..workflows.folders import ModelFolders
from ..workflows.graph import Document
from .steps import STEP_NODE, Answers, PromptFailed, answers_in

_PACKAGE = Path(__file__).parents[2]
_START_SECONDS = 600
_POLL_SECONDS = 0.1
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_HAS_GPU = "import sys, torch; sys.exit(0 if torch.accelerator.is_available() else 3)"
_MAIN = """
import os, runpy, shutil, sys, threading, psutil
parent, work = psutil.Process(int(sys.argv.pop(1))), sys.argv.pop(1)
def end_with_parent():
    parent.wait()
    shutil.rmtree(work, ignore_errors=True)
    os._exit(1)
threading.Thread(target=end_with_parent, daemon=True).start()
sys.path.insert(0, os.getcwd())
runpy.run_path(os.path.abspath("main.py"), run_name="__main__")
"""
"""This starts ComfyUI so that it ends with us, even if we are killed."""
_PYTHON = "Give {comfyui_python} the Python that this ComfyUI runs with."


class Server:
    """It starts when the first prompt comes, and again if a prompt has crashed it."""

    def __init__(self, root: Path, python: str, folders: ModelFolders, stack: ExitStack) -> None:
        self._root, self._python, self._folders, self._stack = root, python, folders, stack
        self._process: subprocess.Popen[bytes] | None = None
        self._url, self._log = "", Path()

    def run(self, prompt: Document) -> Answers:
        if self._process is None or self._process.poll() is not None:
            self._stack.close()
            self._start()
        try:
            self._refuse_paid_nodes(prompt)
            queued = self._call("/prompt", {"prompt": prompt})
            id = queued["prompt_id"]
            while not (entry := self._call(f"/history/{id}").get(id)):
                time.sleep(_POLL_SECONDS)
        except urllib.error.HTTPError as refusal:
            raise PromptFailed(_why_refused(refusal)) from None
        except OSError:
            raise PromptFailed(
                f"ComfyUI ended, perhaps for lack of memory. {self._last_line()}"
            ) from None
        # ComfyUI runs the valid part of a prompt, which here may be only a step of ours.
        if invalid := _first_invalid(queued):
            raise PromptFailed(invalid)
        for kind, details in entry["status"]["messages"]:
            if kind == "execution_error":
                raise PromptFailed(
                    f"{details['node_type']}: {details['exception_message'].strip()}"
                )
        return answers_in(entry["outputs"])

    def _refuse_paid_nodes(self, prompt: Document) -> None:
        """ComfyUI's own are switched off, but a node pack may have some too."""
        for type in {node["class_type"] for node in prompt.values()}:
            if self._call(f"/object_info/{quote(type, safe='')}").get(type, {}).get("api_node"):
                cause = f"Running the workflow would call {type}, which is a paid API node."
                raise WeightpressError(cause, "Leave {calibrate} out.")

    def _call(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with _HTTP.open(self._url + route, data) as response:
            return json.load(response)

    def _start(self) -> None:
        if not (self._root / "main.py").is_file():
            remedy = "Give {comfyui} the folder that holds ComfyUI's main.py."
            raise WeightpressError("it is not a ComfyUI that can be started.", remedy, self._root)
        if (python := shutil.which(self._python)) is None:
            raise WeightpressError("there is no such program.", _PYTHON, self._python)
        work = Path(
            self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", work / "log.txt"
        command = [os.path.abspath(python), "-u", "-c", _MAIN, str(os.getpid()), str(work)]
        command += ["--listen", "127.0.0.1", "--port", str(port), "--disable-auto-launch"]
        command += ["--disable-api-nodes", "--database-url", "sqlite:///:memory:"]
        command += [
            "--temp-directory",
            str(work),
            "--extra-model-paths-config",
            str(self._paths(work)),
        ]
        with explained("read", python), self._log.open("wb") as log:
            if (
                subprocess.run(
                    [python, "-c", _HAS_GPU], capture_output=True, check=False
                ).returncode
                == 3
            ):
                command.append("--cpu")
            self._process = subprocess.Popen(
                command, cwd=self._root, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._stack.callback(self._process.wait)
        self._stack.callback(self._process.kill)
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self._call(f"/object_info/{STEP_NODE}"):
                    return
                cause = "weightpress's nodes do not load in this ComfyUI."
                remedy = "Install weightpress's requirements.txt with its Python."
                raise WeightpressError(cause, remedy, self._root)
            time.sleep(_POLL_SECONDS)
        raise WeightpressError(
            f"this ComfyUI does not start. {self._last_line()}", _PYTHON, self._root
        )

    def _paths(self, work: Path) -> Path:
        """A config that gives ComfyUI our model folders, and a copy of this pack's nodes."""
        pack = work / "custom_nodes" / "weightpress_fit"
        for name in ("core", "kernels", "nodes"):
            shutil.copytree(_PACKAGE / name, pack / name, ignore=shutil.ignore_patterns("*.nb?"))
        shutil.copy(_PACKAGE / "__init__.py", pack)
        # Each line of a default section goes to the front, so they are listed backwards.
        folders = {
            kind: "\n".join(map(str, reversed(roots)))
            for kind, roots in self._folders.roots.items()
        }
        config = {
            "models": folders | {"is_default": True},
            "nodes": {"custom_nodes": str(pack.parent)},
        }
        (path := work / "paths.yaml").write_text(json.dumps(config, ensure_ascii=False), "utf-8")
        return path

    def _last_line(self) -> str:
        lines = self._log.read_text("utf-8", "replace").strip().splitlines()
        return f"Its last words were: {lines[-1][:300]}" if lines else "It said nothing."


@contextmanager
def own_server(root: Path, python: str, folders: ModelFolders) -> Iterator[Server]:
    with ExitStack() as stack:
        yield Server(root, python, folders, stack)


def _why_refused(refusal: urllib.error.HTTPError) -> str:
    try:
        answer = json.load(refusal)
    except ValueError:
        return f"ComfyUI answered with the status {refusal.code}."
    missing = f"{answer['error']['message']} (Paid API nodes are off while calibrating.)"
    return _first_invalid(answer) or missing


def _first_invalid(answer: dict[str, Any]) -> str | None:
    for node in (answer.get("node_errors") or {}).values():
        for error in node["errors"]:
            return f"{node['class_type']}: {error['message']}: {error['details'][:200]}."
    return None
