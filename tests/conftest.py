import errno
import io
import os

import pytest
import torch
from browser import chromium, frontends
from comfy_server import serve
from helpers import block_model, write
from hypothesis import settings

from weightpress.cli import main
from weightpress.core.disk import page_cache
from weightpress.kernels import choose_backend

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def installed(name):
    if name == "triton":
        pytest.importorskip("triton", reason="Triton is not installed")
    return name


@pytest.fixture(scope="session", params=["torch", "numba", "triton"])
def backend_name(request):
    return installed(request.param)


@pytest.fixture(scope="session", params=["numba", "triton"])
def fast_backend_name(request):
    """For tests that compare a backend with the torch reference."""
    return installed(request.param)


@pytest.fixture(scope="session")
def backend(backend_name):
    return choose_backend(backend_name)[0]


@pytest.fixture(scope="session")
def fast_backend(fast_backend_name):
    return choose_backend(fast_backend_name)[0]


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small layers span many chunks, shared among several threads."""
    from weightpress.kernels.backend import Backend

    monkeypatch.setattr(Backend, "chunk_elements", 5000)


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model_a.safetensors", block_model(), {"config": "{}"})


@pytest.fixture
def run(capsys):
    """Run the command line: gives its exit code, stdout and stderr."""

    def run(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def refused(run, tmp_path):
    """Run a command that must fail with one line and change no file: gives that line."""

    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def refused(*arguments):
        before = snapshot()
        code, _, error = run(*arguments)
        assert code == 1, error
        assert error.startswith("weightpress: error: ") and error.count("\n") == 1
        assert snapshot() == before
        return error

    return refused


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module", params=list(frontends()))
def frontend(request):
    return request.param


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    with serve("COMFYUI_ROOT", tmp_path_factory.mktemp("comfy")) as server:
        yield server


@pytest.fixture(scope="session")
def old_comfy(tmp_path_factory):
    with serve("COMFYUI_OLD_ROOT", tmp_path_factory.mktemp("old_comfy")) as server:
        yield server


@pytest.fixture(params=["uncached", "refuses to open", "refuses to readinto", "refuses to write"])
def drive(request, monkeypatch):
    """Each way in which a drive can answer a request to bypass the system's cache."""

    def refuse(handle, data):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    if (refused := request.param.split()[-1]) == "open":
        monkeypatch.setattr(page_cache, "open_uncached", lambda path, mode: None)
    elif refused != "uncached":
        monkeypatch.setattr(page_cache, "open_uncached", type("F", (io.FileIO,), {refused: refuse}))
