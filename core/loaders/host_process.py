"""A ComfyUI in a folder, asked through a process of its own so that ours imports no torch."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..base.errors import WeightpressError, explained
from ..probe.messages import Abilities, Header, Outcome
from .host import CheckFailed, Host

_START = """
import sys
comfyui, core = sys.argv[1:]
sys.path[:0] = [comfyui, core]
from probe.serve import serve
sys.path.remove(core)
serve()
"""


@contextmanager
def host_in(folder: Path, python: str | None, optional: bool = False) -> Iterator[Host]:
    """Yield the ComfyUI in ``folder``, and end its process afterwards.

    An ``optional`` host is started only if the table has no answer, and may fail to start.
    """
    if not is_comfyui(folder):
        remedy = "Give {comfyui} the folder that holds ComfyUI's main.py."
        raise WeightpressError("it is not a ComfyUI: it has no comfy/sd.py.", remedy, folder)
    with ExitStack() as stack:

        def start() -> _Process:
            stack.close()
            return stack.enter_context(_started(folder, python or sys.executable))

        process = None if optional else start()

        def running() -> _Process:
            """The process, which is started again if a model has crashed it."""
            nonlocal process
            if process is None or process.has_ended:
                try:
                    process = start()
                except WeightpressError as error:
                    raise CheckFailed(error.message.cause) from None
            return process

        yield Host(running, only_if_unknown=optional)


def is_comfyui(folder: Path) -> bool:
    with explained("read", folder):
        return (folder / "comfy" / "sd.py").is_file()


class _Process:
    def __init__(self, process: subprocess.Popen[str], log: IO[bytes]) -> None:
        self._process = process
        self._log = log
        self.has_ended = False

    def abilities(self) -> Abilities:
        return self._call("abilities")

    def identify(self, header: Header, folder: str | None) -> Outcome | None:
        return self._call("identify", header, folder)

    def load(self, header: Header, route: str) -> Outcome:
        return self._call("load", header, route)

    def _call(self, *request: object) -> Any:
        with suppress(OSError):  # If the process has ended, reading the reply finds out why.
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self.reply()

    def reply(self) -> Any:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith('{"result"'):
                return json.loads(line)["result"]
            if line.startswith('{"error"'):
                raise CheckFailed(json.loads(line)["error"])
        self.has_ended = True
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        raise CheckFailed("".join(last_lines) or "its process ended with no message")


@contextmanager
def _started(folder: Path, python: str) -> Iterator[_Process]:
    remedy = "Give {comfyui_python} the Python that this ComfyUI runs with."
    if (program := shutil.which(python)) is None:
        raise WeightpressError("there is no such program.", remedy, python)
    # Without -u, what ComfyUI has printed would follow an error in the log, and be taken for it.
    command = [program, "-u", "-c", _START, str(folder), str(Path(__file__).parents[1])]
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="ascii",
                errors="replace",
            )
        except OSError as error:
            raise WeightpressError(
                f"it cannot be run: {error.strerror}.", remedy, program
            ) from None
        try:
            probe = _Process(process, log)
            try:
                probe.reply()
            except CheckFailed as failure:
                cause = f"this ComfyUI does not import with {program}: {failure}."
                raise WeightpressError(cause, remedy, folder) from None
            yield probe
        finally:
            process.kill()
            process.communicate()
