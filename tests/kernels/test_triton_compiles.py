import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_kernels_compile_for_every_gpu_with_ieee_division():
    pytest.importorskip("triton", reason="Triton is not installed")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).parents[1] / "support" / "compile_triton.py"
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    nvidia = {sm: ["div.rn.f32"] for sm in ("75", "86", "89", "90", "120")}
    assert json.loads(output.splitlines()[-1]) == nvidia | {"gfx1100": ["v_div_fixup_f32"]}
