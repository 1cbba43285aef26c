"""Calling the functions of a script in ``tests/host`` inside ComfyUI's Python."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "host"


@contextmanager
def script_in_comfyui(name, needs=()):
    """Gives a function that makes one call. Any warning but those in ``complaints`` fails it."""
    if not (root := os.environ.get("COMFYUI_ROOT")):
        pytest.skip("set COMFYUI_ROOT to run the host tests")
    python = os.environ.get("COMFYUI_PYTHON", sys.executable)
    finds = f"import importlib.util as u; exit(not all(map(u.find_spec, {list(needs)})))"
    if subprocess.call([python, "-c", finds]):
        pytest.skip(f"ComfyUI's Python lacks one of {needs}")
    command = [python, FOLDER / "request_loop.py", FOLDER / name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=root, **pipes) as process:

        def ask(*request, complaints=()):
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            reply = json.loads(next(line for line in process.stdout if line[:5] == "REPLY")[5:])
            unexpected = [text for text in reply[1] if not text.startswith(complaints)]
            assert not unexpected, "\n".join(unexpected)
            return reply[0]

        yield ask
