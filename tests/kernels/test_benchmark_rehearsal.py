"""The benchmark for a GPU seldom meets one, so its rehearsal keeps it in working order."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import STOCK_FORMATS


def test_the_rehearsal_runs_every_part():
    pytest.importorskip("triton", reason="Triton is not installed")
    pytest.importorskip("comfy_kitchen", reason="needs comfy-kitchen")
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    done = subprocess.run([sys.executable, script, "--rehearse"], capture_output=True, text=True)
    log = done.stdout + done.stderr
    for text in ("mean nothing", "1 passed", "| nvfp4 | agrees", "w4a8 search", "w4a8 with GPTQ"):
        assert text in done.stdout, log
    assert all(f"| {format}, calibrated |" in done.stdout for format in STOCK_FORMATS), log
    assert not re.search(r"\| (FAILED|failed)|^FAILED|^- (?!formats).*: FAILED", log, re.M), log
    assert done.returncode == 0, log
