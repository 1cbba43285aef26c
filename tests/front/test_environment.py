"""The command in a process whose surroundings are broken."""

import os
import subprocess
import sys

import pytest
from helpers import read

COMMAND = [sys.executable, "-m", "weightpress"]


def quantize(model, **variables):
    command = [*COMMAND, "quantize", model, "--overwrite"]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=model.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_numba_is_switched_off(model):
    done = quantize(model, NUMBA_DISABLE_JIT="1")
    assert "backend torch" in done.stdout and "NUMBA_DISABLE_JIT" in done.stderr


def test_a_damaged_kernel_cache_is_made_again(model, tmp_path):
    cache = tmp_path / "cache"
    quantize(model, NUMBA_CACHE_DIR=str(cache))
    for pattern in ("*.nbi", "*.nbc"):
        paths = list(cache.rglob(pattern))
        for path in paths:
            path.write_bytes(b"")
        assert "backend numba" in quantize(model, NUMBA_CACHE_DIR=str(cache)).stdout
        assert paths and all(path.stat().st_size for path in paths)


def with_streams(state, folder, *arguments):
    """The exit code, with stdout and stderr closed, full, or a pipe that nobody reads."""
    if sys.platform != "linux":
        pytest.skip("this needs a POSIX shell and /dev/full")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    reading, writing = os.pipe()
    os.close(reading)
    redirection = {"closed": ">&- 2>&-", "full": ">/dev/full 2>&1", "pipe": "2>&1"}[state]
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *arguments]
    with open(writing, "wb") as pipe:
        return subprocess.run(command, stdout=pipe, env=environment, cwd=folder).returncode


@pytest.mark.parametrize("state", ["closed", "full", "pipe"])
def test_the_exit_code_is_true_whatever_the_streams_do(model, tmp_path, state):
    arguments = "quantize", model, "--fp8-matmul", "-o", "out.safetensors"
    assert with_streams(state, tmp_path, *arguments) == 0
    assert "blocks.0.attn.weight_scale" in read(tmp_path / "out.safetensors")
    assert with_streams(state, tmp_path, *arguments) == 1
    assert with_streams(state, tmp_path, "inspect", model) == (1 if state == "full" else 0)
